CREATE TABLE thread_blocks (
    tenant TEXT NOT NULL,
    thread TEXT NOT NULL,
    number BIGINT NOT NULL,             -- its position in the conversation
    terms TEXT NOT NULL,                -- for search by keywords
    vector BYTEA,                       -- little-endian float32, of length 1; made when first searched by meaning
    block BYTEA NOT NULL,               -- a message and the results of its calls, as zlib over JSON
    PRIMARY KEY (tenant, thread, number)
);
