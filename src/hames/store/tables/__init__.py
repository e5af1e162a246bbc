"""Reading and writing the store's tables. The SQL is written once, for both databases."""
