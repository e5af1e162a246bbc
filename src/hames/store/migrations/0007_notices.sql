-- Notifications that a `[[notify]]` URL has not acknowledged yet. Their content is read from the run's journal.
CREATE TABLE notices (
    run TEXT NOT NULL,
    seq BIGINT NOT NULL,                -- the event that caused it
    target TEXT NOT NULL,               -- a digest of the URL, which may be a secret
    created_at DOUBLE PRECISION NOT NULL,
    attempts BIGINT NOT NULL,
    due_at DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (run, seq, target)
);
CREATE INDEX notices_by_due ON notices (target, due_at);
