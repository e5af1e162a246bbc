CREATE TABLE runs (
    uid TEXT PRIMARY KEY,               -- sorts by time of creation
    tenant TEXT NOT NULL,
    id TEXT NOT NULL,
    name TEXT NOT NULL,
    kind TEXT NOT NULL,
    version TEXT,
    username TEXT NOT NULL,
    snapshot TEXT NOT NULL,             -- the blob that holds its definitions
    request_digest TEXT NOT NULL,
    created_at DOUBLE PRECISION NOT NULL,
    thread TEXT,
    turn BIGINT,
    held BOOLEAN NOT NULL,              -- an earlier turn of its thread has not ended
    format BIGINT NOT NULL,
    status TEXT NOT NULL,
    owner TEXT,
    epoch BIGINT NOT NULL,
    next_seq BIGINT NOT NULL,
    wake_at DOUBLE PRECISION,
    crashes BIGINT NOT NULL,            -- owners that died since it last finished a step
    mail_posted BIGINT NOT NULL,
    mail_read BIGINT NOT NULL,
    ended_at DOUBLE PRECISION,
    summary BYTEA
);
CREATE UNIQUE INDEX runs_by_id ON runs (id, tenant);
-- Lists filter by the trailing columns without reading the rows that they pass over.
CREATE INDEX runs_by_tenant ON runs (tenant, uid, created_at);
CREATE INDEX runs_by_status ON runs (tenant, status, uid, name, username);
CREATE INDEX runs_by_name ON runs (tenant, name, uid);
CREATE INDEX runs_by_user ON runs (tenant, username, uid, name);
CREATE INDEX runs_by_thread ON runs (tenant, thread, turn) WHERE thread IS NOT NULL;
CREATE INDEX runs_by_wake ON runs (wake_at) WHERE wake_at IS NOT NULL;
CREATE INDEX runs_by_owner ON runs (owner) WHERE owner IS NOT NULL;

CREATE TABLE events (
    run TEXT NOT NULL,
    seq BIGINT NOT NULL,
    kind TEXT NOT NULL,
    path TEXT NOT NULL,
    at DOUBLE PRECISION NOT NULL,
    data BYTEA NOT NULL,
    PRIMARY KEY (run, seq)
);

CREATE TABLE inbox (
    run TEXT NOT NULL,
    number BIGINT NOT NULL,
    id TEXT NOT NULL,
    nonce TEXT NOT NULL,                -- tells a repeated commit from a second sender
    kind TEXT NOT NULL,
    data BYTEA NOT NULL,
    PRIMARY KEY (run, number),
    UNIQUE (run, id)
);

CREATE TABLE threads (
    tenant TEXT NOT NULL,
    id TEXT NOT NULL,
    username TEXT NOT NULL,
    turns BIGINT NOT NULL,
    PRIMARY KEY (tenant, id)
);

CREATE TABLE blobs (
    tenant TEXT NOT NULL,
    digest TEXT NOT NULL,
    content_type TEXT NOT NULL,
    size BIGINT NOT NULL,
    data BYTEA NOT NULL,                -- zlib
    PRIMARY KEY (tenant, digest)
);

CREATE TABLE blob_holders (
    holder TEXT NOT NULL,               -- a run's uid, or a name with a prefix such as user:
    tenant TEXT NOT NULL,
    digest TEXT NOT NULL,
    PRIMARY KEY (holder, tenant, digest)
);
CREATE INDEX blob_holders_by_blob ON blob_holders (tenant, digest);

CREATE TABLE effect_keys (
    tenant TEXT NOT NULL,
    key TEXT NOT NULL,
    run TEXT NOT NULL,
    path TEXT NOT NULL,
    sent BOOLEAN NOT NULL,
    outcome BYTEA,
    PRIMARY KEY (tenant, key)
);

CREATE TABLE shared_values (
    key TEXT PRIMARY KEY,
    value BYTEA NOT NULL,
    expires_at DOUBLE PRECISION NOT NULL
);
CREATE INDEX shared_values_by_expiry ON shared_values (expires_at);
