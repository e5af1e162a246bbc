-- A collection is what one search covers: a thread, a user's memory, or a folder of documents.
-- Its passages and pages have the ids from its own id up to 2^28 more. Triggers delete them with it.
CREATE TABLE collections (
    id BIGINT PRIMARY KEY,
    name BYTEA NOT NULL UNIQUE,         -- its kind and its owner, as JSON
    tenant TEXT,                        -- erasure finds it by these three
    thread TEXT,
    username TEXT,
    size BIGINT NOT NULL,
    next_number BIGINT NOT NULL,
    terms_version TEXT NOT NULL,
    embedder TEXT NOT NULL,             -- the one model that made its vectors
    settled BIGINT NOT NULL,            -- a thread's passages below this number will not change
    revision TEXT NOT NULL              -- the state of the thread when the others were indexed
);
CREATE INDEX collections_by_thread ON collections (tenant, thread);
CREATE INDEX collections_by_user ON collections (tenant, username);

CREATE TABLE passages (
    id BIGINT PRIMARY KEY,
    digest TEXT NOT NULL,
    run TEXT,                           -- until it is settled, a thread's passage is erased with this run
    speaker TEXT NOT NULL,              -- the terms of the speaker's name
    at DOUBLE PRECISION,
    asks BOOLEAN NOT NULL,
    signs BYTEA,                        -- 512 bits that stand for the vector
    vector BYTEA,                       -- NULL until it is embedded, and empty if the model cannot read it
    terms TEXT NOT NULL,
    data BYTEA NOT NULL                 -- its text and what a search returns, as zlib over JSON
);
CREATE INDEX passages_to_embed ON passages (id) WHERE vector IS NULL;
CREATE INDEX passages_by_run ON passages (run) WHERE run IS NOT NULL;

-- The vector index: the numbers and signs of up to 512 neighbouring passages, packed for a fast scan.
CREATE TABLE sign_pages (
    id BIGINT PRIMARY KEY,
    signs BYTEA NOT NULL
);

-- A document or a remembered fact, and the range of passages that it was split into.
CREATE TABLE sources (
    collection BIGINT NOT NULL,
    name BYTEA NOT NULL,
    first_number BIGINT NOT NULL,
    size BIGINT NOT NULL,
    state BYTEA,                        -- JSON; NULL until all of its passages are written
    PRIMARY KEY (collection, name)
);

-- Each turn of a thread looks for the first unfinished one, which must not cost more as the thread grows.
CREATE INDEX runs_unfinished_by_thread ON runs (tenant, thread, turn)
WHERE thread IS NOT NULL AND (ended_at IS NULL OR needs_answer);
