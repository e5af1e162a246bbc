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

CREATE INDEX runs_by_tenant_wake ON runs (tenant, wake_at) WHERE wake_at IS NOT NULL;

-- The run has an open wait other than a timer, whatever its status.
ALTER TABLE runs ADD COLUMN needs_answer BOOLEAN NOT NULL DEFAULT FALSE;
CREATE INDEX runs_needing_answers ON runs (tenant, uid) WHERE needs_answer;
