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
