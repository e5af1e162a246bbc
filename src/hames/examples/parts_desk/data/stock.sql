CREATE TABLE parts (part TEXT PRIMARY KEY, name TEXT, quantity INTEGER, aisle INTEGER, dollars INTEGER);
INSERT INTO parts VALUES
  ('BX-4417', 'ball bearing', 37, 6, 12),
  ('BX-4471', 'roller bearing', 8, 6, 19),
  ('DR-2090', 'drive belt', 112, 2, 7),
  ('VP-8853', 'pressure valve', 0, 9, 45);
