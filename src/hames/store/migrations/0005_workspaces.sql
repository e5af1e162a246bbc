-- The files that users have put into a thread's workspace, or deleted from it. Only a path's latest change is kept.
CREATE TABLE thread_uploads (
    tenant TEXT NOT NULL,
    thread TEXT NOT NULL,
    path TEXT NOT NULL,
    number BIGINT NOT NULL,             -- counts a thread's uploads, so that a run can take those that are new to it
    digest TEXT,                        -- NULL for a deletion
    size BIGINT NOT NULL,
    data BYTEA NOT NULL,
    PRIMARY KEY (tenant, thread, path)
);
