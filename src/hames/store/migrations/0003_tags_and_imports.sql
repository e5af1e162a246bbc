-- A run's tags as a JSON object, or NULL if it has none. `run_tags` indexes them.
ALTER TABLE runs ADD COLUMN tags TEXT;
-- The run was started by a process with a dependencies function, so only such a process may advance it.
ALTER TABLE runs ADD COLUMN needs_deps BOOLEAN NOT NULL DEFAULT FALSE;

CREATE TABLE run_tags (
    tenant TEXT NOT NULL,
    tag TEXT NOT NULL,                  -- KEY:VALUE
    run TEXT NOT NULL,
    PRIMARY KEY (tenant, tag, run)
);
CREATE INDEX run_tags_by_run ON run_tags (run);

-- Messages that were added to a thread from outside. Each batch takes a turn's number, which orders it among the runs.
CREATE TABLE thread_imports (
    tenant TEXT NOT NULL,
    thread TEXT NOT NULL,
    turn BIGINT NOT NULL,
    nonce TEXT NOT NULL,                -- makes a commit safe to repeat
    blocks BYTEA NOT NULL,              -- a list of the blocks of `thread_blocks`, as zlib over JSON
    PRIMARY KEY (tenant, thread, turn)
);
CREATE INDEX threads_by_user ON threads (tenant, username, id);
