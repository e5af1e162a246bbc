"""The messages of a thread's ended turns, stored as numbered blocks with terms and vectors for searching."""

import heapq
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from hames.journal.values import JsonObject, decode, encode
from hames.store.commits import GroupCommit
from hames.store.drivers.database import Database
from hames.store.tables.base import Table
from hames.store.tables.blobs import FASTEST_COMPRESSION

MAX_SEARCHED = 20_000  # A search covers only this many of a thread's latest blocks.
_OF_THREAD = "tenant = $1 AND thread = $2"

# With the pgvector extension, PostgreSQL compares the vectors itself, so none are sent to the client. The extension
# may be installed at any time, so the first search, and not a migration, adds a column generated from `vector`.
_PGVECTOR_STATE = """
    SELECT to_regtype('vector') IS NOT NULL,
        EXISTS (SELECT 1 FROM pg_attribute WHERE attrelid = to_regclass('thread_blocks') AND attname = 'embedding')
"""
# SQL has no cast from bytes to floats, so the function takes each float32 apart: sign, exponent and mantissa.
_PGVECTOR_SET_UP = """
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
_NEAREST = """
    SELECT number, -(embedding <#> (SELECT hames_vector($3))) AS similarity FROM (
        SELECT number, embedding FROM thread_blocks
        WHERE tenant = $1 AND thread = $2 AND number < $4 AND embedding IS NOT NULL ORDER BY number DESC LIMIT $5
    ) AS latest ORDER BY similarity DESC, number DESC LIMIT $6
"""


class ThreadBlocks(Table):
    def __init__(self, database: Database, commits: GroupCommit, tenant: str, thread: str) -> None:
        super().__init__(database, commits)
        self._key = tenant, thread

    async def file(self, start: int, blocks: Sequence[tuple[JsonObject, str]]) -> None:
        """Store (block, terms) pairs from position `start`, replacing any blocks that an erased turn left there."""
        rows = [
            (*self._key, number, terms, zlib.compress(encode(block), FASTEST_COMPRESSION))
            for number, (block, terms) in enumerate(blocks, start)
        ]
        await self._write(
            "INSERT INTO thread_blocks VALUES ($1, $2, $3, $4, NULL, $5) ON CONFLICT (tenant, thread, number) "
            "DO UPDATE SET terms = excluded.terms, vector = NULL, block = excluded.block",
            rows,
        )

    async def read(self, start: int, end: int) -> list[JsonObject]:
        sql = f"SELECT block FROM thread_blocks WHERE {_OF_THREAD} AND number >= $3 AND number < $4 ORDER BY number"
        return [decode(zlib.decompress(block)) for (block,) in await self._database.read(sql, *self._key, start, end)]

    async def terms(self, before: int) -> dict[int, str]:
        return dict(await self._latest("terms", "TRUE", before, MAX_SEARCHED))

    async def without_vectors(self, before: int, limit: int) -> dict[int, JsonObject]:
        rows = await self._latest("block", "vector IS NULL", before, limit)
        return {number: decode(zlib.decompress(block)) for number, block in rows}

    async def add_vectors(self, vectors: Mapping[int, bytes]) -> None:
        rows = [(*self._key, number, vector) for number, vector in vectors.items()]
        await self._write(f"UPDATE thread_blocks SET vector = $4 WHERE {_OF_THREAD} AND number = $3", rows)

    async def nearest(self, wanted: bytes, before: int, limit: int) -> dict[int, float]:
        """The positions of the blocks most like `wanted`, with their cosine similarity."""
        if await self._prepare_pgvector():
            rows = await self._database.scan(_NEAREST, *self._key, wanted, before, MAX_SEARCHED, limit)
            return {row[0]: row[1] for row in rows}
        vectors = dict(await self._latest("vector", "vector IS NOT NULL", before, MAX_SEARCHED))
        found = zip(similarities(wanted, list(vectors.values())), vectors, strict=True)
        return {number: similarity for similarity, number in heapq.nlargest(limit, found)}

    async def _prepare_pgvector(self) -> bool:
        """Return whether pgvector is installed, and add its column if that is missing."""
        if self._database.dialect != "postgres":
            return False
        [(is_installed, has_column)] = await self._database.read(_PGVECTOR_STATE)
        if is_installed and not has_column:
            await self._commits.write(lambda transaction: transaction.execute_script(_PGVECTOR_SET_UP), patient=True)
        return bool(is_installed)

    async def _latest(self, column: str, where: str, before: int, limit: int) -> list[tuple[int, Any]]:
        rows = await self._database.scan(
            f"SELECT number, {column} FROM thread_blocks WHERE {_OF_THREAD} AND number < $3 AND {where} "
            "ORDER BY number DESC LIMIT $4",
            *(*self._key, before, limit),
        )
        return [(number, value) for number, value in rows]

    async def _write(self, sql: str, rows: Sequence[Sequence[object]]) -> None:
        if rows:
            await self._commits.write(lambda transaction: transaction.execute_many(sql, rows), patient=True)


def similarities(wanted: bytes, vectors: Sequence[bytes]) -> list[float]:
    import numpy as np  # It comes with the `memory` extra, which any caller that has vectors has installed.

    query = np.frombuffer(wanted, "<f4")
    found: list[float] = (np.frombuffer(b"".join(vectors), "<f4").reshape(-1, len(query)) @ query).tolist()
    return found
