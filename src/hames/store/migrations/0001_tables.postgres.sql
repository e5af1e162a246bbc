CREATE UNLOGGED TABLE worker_leases (
    worker TEXT PRIMARY KEY,
    renewed_at TIMESTAMPTZ NOT NULL
);

-- Every append updates its run's row. With room on the page, that touches no index.
ALTER TABLE runs SET (fillfactor = 70);
-- Blobs are compressed already.
ALTER TABLE blobs ALTER COLUMN data SET STORAGE EXTERNAL;
