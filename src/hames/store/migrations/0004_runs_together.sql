-- A child run has its parent's id and uid. The end of its parent cancels it, unless it is detached.
ALTER TABLE runs ADD COLUMN parent TEXT;
ALTER TABLE runs ADD COLUMN parent_uid TEXT;
ALTER TABLE runs ADD COLUMN detached BOOLEAN NOT NULL DEFAULT FALSE;
CREATE INDEX runs_by_parent ON runs (parent_uid, ended_at) WHERE parent_uid IS NOT NULL;

-- The run's current generation begins with this event, and after this many letters of its inbox.
ALTER TABLE runs ADD COLUMN first_seq BIGINT NOT NULL DEFAULT 0;
ALTER TABLE runs ADD COLUMN first_mail BIGINT NOT NULL DEFAULT 0;

-- Flow control, which tables/lanes.py explains.
ALTER TABLE runs ADD COLUMN priority BIGINT NOT NULL DEFAULT 0;
ALTER TABLE runs ADD COLUMN not_before DOUBLE PRECISION;
ALTER TABLE runs ADD COLUMN flow TEXT;
ALTER TABLE runs ADD COLUMN line TEXT;
ALTER TABLE runs ADD COLUMN slot TEXT;
CREATE INDEX runs_in_line ON runs (line, priority DESC, uid) WHERE line IS NOT NULL;
CREATE INDEX runs_by_slot ON runs (slot) WHERE slot IS NOT NULL;
DROP INDEX runs_by_tenant_wake;
CREATE INDEX runs_by_priority ON runs (tenant, priority, wake_at) WHERE wake_at IS NOT NULL;

-- Each start that still counts against a rate.
CREATE TABLE rate_starts (
    lane TEXT NOT NULL,
    expires_at DOUBLE PRECISION NOT NULL
);
CREATE INDEX rate_starts_by_lane ON rate_starts (lane, expires_at);
CREATE INDEX rate_starts_by_expiry ON rate_starts (expires_at);

-- The ids of the starts that a debounce collapsed into a run. Repeating such a start gives that run.
CREATE TABLE run_aliases (
    tenant TEXT NOT NULL,
    id TEXT NOT NULL,
    run TEXT NOT NULL,
    request_digest TEXT NOT NULL,
    PRIMARY KEY (tenant, id)
);
CREATE INDEX run_aliases_by_run ON run_aliases (run);

-- What each run of a tree has drawn on a budget of one of its ancestors, or on its own.
CREATE TABLE budget_shares (
    run TEXT NOT NULL,                  -- the run that set the budget
    budget TEXT NOT NULL,
    member TEXT NOT NULL,
    spent DOUBLE PRECISION NOT NULL,
    reserved DOUBLE PRECISION NOT NULL,
    reserved_until DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (run, budget, member)
);

-- How often a saga has undone the effect. Each time gives the next call a new idempotency key.
ALTER TABLE effect_keys ADD COLUMN undone BIGINT NOT NULL DEFAULT 0;
