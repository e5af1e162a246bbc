-- On a central server: the user whose key sent the run. Such a run is a record, and takes no mail.
ALTER TABLE runs ADD COLUMN synced_by TEXT;

-- On a device: how much of each run a server has acknowledged.
CREATE TABLE synced_runs (
    run TEXT NOT NULL,
    target TEXT NOT NULL,               -- a digest of the server's URL and the tenant there
    event_count BIGINT NOT NULL,
    PRIMARY KEY (run, target)
);

-- Runs to wake when a host can be reached again. Only a hint: each has a timer too.
CREATE TABLE awaited_hosts (
    run TEXT NOT NULL,
    host TEXT NOT NULL,
    port BIGINT NOT NULL,
    PRIMARY KEY (run, host, port)
);
