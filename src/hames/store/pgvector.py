"""Search by meaning inside PostgreSQL, where the pgvector extension is installed, so that no vector has to travel.

The extension may come at any time, so this is no migration: the first search adds a column that follows `vector`.
"""

from hames.store.commits import GroupCommit
from hames.store.database import Database

_STATE = """
    SELECT to_regtype('vector') IS NOT NULL,
        EXISTS (SELECT 1 FROM pg_attribute WHERE attrelid = to_regclass('thread_blocks') AND attname = 'embedding')
"""
# SQL has no cast from bytes to floats, so the function takes each float32 apart: sign, exponent and mantissa.
_SET_UP = """
    LOCK TABLE thread_blocks;
    CREATE OR REPLACE FUNCTION hames_vector(floats BYTEA) RETURNS vector
    LANGUAGE SQL IMMUTABLE STRICT SET search_path FROM CURRENT AS $$
        SELECT array_agg(
            (1 - 2 * (bits >> 31)) * ((bits & 8388607) + 8388608 * LEAST((bits >> 23) & 255, 1))
                * power(2::float8, GREATEST((bits >> 23) & 255, 1) - 150)
            ORDER BY start
        )::vector
        FROM generate_series(0, length(floats) - 4, 4) AS start, LATERAL (
            SELECT get_byte(floats, start) + (get_byte(floats, start + 1) << 8) + (get_byte(floats, start + 2) << 16)
                + (get_byte(floats, start + 3)::bigint << 24) AS bits
        ) AS word
    $$;
    ALTER TABLE thread_blocks
    ADD COLUMN IF NOT EXISTS embedding vector GENERATED ALWAYS AS (hames_vector(vector)) STORED
"""
NEAREST = """
    SELECT number, -(embedding <#> (SELECT hames_vector($3))) AS similarity FROM (
        SELECT number, embedding FROM thread_blocks
        WHERE tenant = $1 AND thread = $2 AND number < $4 AND embedding IS NOT NULL ORDER BY number DESC LIMIT $5
    ) AS latest ORDER BY similarity DESC, number DESC LIMIT $6
"""


async def is_ready(database: Database, commits: GroupCommit) -> bool:
    if database.dialect != "postgres":
        return False
    [(is_installed, has_column)] = await database.read(_STATE)
    if is_installed and not has_column:
        await commits.write(lambda transaction: transaction.execute_script(_SET_UP), patient=True)
    return bool(is_installed)
