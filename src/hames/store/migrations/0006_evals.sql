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
