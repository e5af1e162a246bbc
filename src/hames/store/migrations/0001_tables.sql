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
    summary BYTEA,
    needs_answer BOOLEAN NOT NULL,      -- it has an open wait other than a timer, whatever its status
    synced_by TEXT,                     -- whose key sent it from a device; such a run is a record, and takes no mail
    -- Events before archived_seq are in the archive, and the row stays as the run's tombstone. Only a new owner can
    -- change a run, so while archived_epoch equals its epoch, the archive has all of it.
    archived_seq BIGINT NOT NULL DEFAULT 0,
    archived_epoch BIGINT NOT NULL DEFAULT -1,
    -- The wake time that Temporal was last told of, and when to tell it again if the run is still due.
    offered_wake_at DOUBLE PRECISION,
    offer_again_at DOUBLE PRECISION
);
CREATE UNIQUE INDEX runs_by_id ON runs (id, tenant);
-- Lists filter by the trailing columns without reading the rows that they pass over.
CREATE INDEX runs_by_tenant ON runs (tenant, uid, created_at);
CREATE INDEX runs_by_status ON runs (tenant, status, uid, name, username);
CREATE INDEX runs_by_name ON runs (tenant, name, uid);
CREATE INDEX runs_by_user ON runs (tenant, username, uid, name);
CREATE INDEX runs_by_thread ON runs (tenant, thread, turn) WHERE thread IS NOT NULL;
CREATE INDEX runs_by_wake ON runs (wake_at) WHERE wake_at IS NOT NULL;
CREATE INDEX runs_by_tenant_wake ON runs (tenant, wake_at) WHERE wake_at IS NOT NULL;
CREATE INDEX runs_by_owner ON runs (owner) WHERE owner IS NOT NULL;
CREATE INDEX runs_needing_answers ON runs (tenant, uid) WHERE needs_answer;
CREATE INDEX runs_to_archive ON runs (ended_at, uid) WHERE ended_at IS NOT NULL AND archived_epoch < epoch;
CREATE INDEX runs_by_end ON runs (ended_at, uid) WHERE ended_at IS NOT NULL;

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

CREATE TABLE thread_blocks (
    tenant TEXT NOT NULL,
    thread TEXT NOT NULL,
    number BIGINT NOT NULL,             -- its position in the conversation
    terms TEXT NOT NULL,                -- for search by keywords
    vector BYTEA,                       -- little-endian float32, of length 1; made when first searched by meaning
    block BYTEA NOT NULL,               -- a message and the results of its calls, as zlib over JSON
    PRIMARY KEY (tenant, thread, number)
);

CREATE TABLE blobs (
    tenant TEXT NOT NULL,
    digest TEXT NOT NULL,
    content_type TEXT NOT NULL,
    size BIGINT NOT NULL,
    data BYTEA NOT NULL,                -- zlib; empty once only archived runs hold it
    PRIMARY KEY (tenant, digest)
);

CREATE TABLE blob_holders (
    holder TEXT NOT NULL,               -- a run's uid, or a name with a prefix such as user:
    tenant TEXT NOT NULL,
    digest TEXT NOT NULL,
    PRIMARY KEY (holder, tenant, digest)
);
-- A blob's newest holder is the likeliest to need it here, and not in the archive.
CREATE INDEX blob_holders_by_blob ON blob_holders (tenant, digest, holder);

CREATE TABLE effect_keys (
    tenant TEXT NOT NULL,
    key TEXT NOT NULL,
    run TEXT NOT NULL,
    path TEXT NOT NULL,
    sent BOOLEAN NOT NULL,
    outcome BYTEA,
    PRIMARY KEY (tenant, key)
);
CREATE INDEX effect_keys_by_run ON effect_keys (run);

CREATE TABLE shared_values (
    key TEXT PRIMARY KEY,
    value BYTEA NOT NULL,
    expires_at DOUBLE PRECISION NOT NULL
);
CREATE INDEX shared_values_by_expiry ON shared_values (expires_at);

CREATE TABLE api_keys (
    id TEXT PRIMARY KEY,
    digest TEXT NOT NULL UNIQUE,        -- SHA-256 of the key, which is stored nowhere
    tenant TEXT NOT NULL,
    username TEXT NOT NULL,
    roles TEXT NOT NULL,                -- a JSON list
    created_at DOUBLE PRECISION NOT NULL,
    revoked_at DOUBLE PRECISION
);
CREATE INDEX api_keys_by_user ON api_keys (tenant, username);

-- Erased runs whose objects are still to be deleted from the archive.
CREATE TABLE archive_deletions (
    uid TEXT PRIMARY KEY
);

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

CREATE TABLE evals (
    id TEXT PRIMARY KEY,                -- sorts by time of creation
    tenant TEXT NOT NULL,
    digest TEXT NOT NULL,               -- of all that decides its results, so that the same command resumes it
    plan BYTEA NOT NULL,
    created_at DOUBLE PRECISION NOT NULL,
    ended_at DOUBLE PRECISION
);
CREATE INDEX evals_by_tenant ON evals (tenant, id);

CREATE TABLE eval_results (
    run TEXT PRIMARY KEY,
    eval TEXT NOT NULL,
    result BYTEA NOT NULL
);
CREATE INDEX eval_results_by_eval ON eval_results (eval);

CREATE TABLE rollouts (
    name TEXT PRIMARY KEY,
    state BYTEA NOT NULL
);

CREATE TABLE rollout_runs (
    rollout TEXT NOT NULL,
    run TEXT NOT NULL,
    tenant TEXT NOT NULL,
    version TEXT NOT NULL,
    failed BOOLEAN NOT NULL,
    tokens BIGINT NOT NULL,
    usd DOUBLE PRECISION,
    took_s DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (run, rollout)
);
CREATE INDEX rollout_runs_by_version ON rollout_runs (rollout, version);
