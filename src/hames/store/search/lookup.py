"""Reads a collection's indexes: FTS5 or PostgreSQL's text search for terms, and packed pages for vectors."""

from collections.abc import AsyncIterator, Iterable, Sequence
from typing import NamedTuple

from hames.store.search.collections import END, NUMBER_BITS, PAGE_SIZE, Collection

PAGES_PER_READ = 32

# This must be the very expression that the migration indexes.
_TERMS = "array_to_tsvector(string_to_array(ltrim(replace(' ' || terms, ' ', ' ' || (id >> 28)::text || 'x')), ' '))"
_POSTINGS = {
    "sqlite": """
        SELECT (SELECT group_concat(rowid - $2) FROM (
            SELECT rowid FROM passage_terms WHERE passage_terms MATCH value ORDER BY rowid DESC LIMIT $3
        )) FROM json_each($1) ORDER BY key
    """,
    "postgres": f"""
        SELECT (SELECT string_agg((id - $2)::text, ',') FROM (
            SELECT id FROM passages WHERE {_TERMS} @@ query::tsquery LIMIT $3
        ) AS found) FROM unnest($1::text[]) WITH ORDINALITY AS queries (query, place) ORDER BY place
    """,
}
_QUOTE_AND_JOINER = {"sqlite": ('"', " AND "), "postgres": ("'", " & ")}


class Candidate(NamedTuple):
    """What ranking reads of a passage."""

    speaker: str
    at: float | None
    asks: bool
    terms: str
    vector: bytes | None


async def postings(collection: Collection, queries: Sequence[Sequence[str]], limit: int) -> list[list[int]]:
    """For each query, the numbers of up to `limit` passages that hold all of its terms. No term holds punctuation."""
    database, prefix = collection.store.database, collection.id >> NUMBER_BITS
    quote, joiner = _QUOTE_AND_JOINER[database.dialect]
    spelled = [joiner.join(f"{quote}{prefix}x{term}{quote}" for term in query) for query in queries]
    rows = await database.read(_POSTINGS[database.dialect], spelled, collection.id, limit) if spelled else []
    return [list(map(int, numbers.split(","))) if numbers else [] for (numbers,) in rows]


async def sample_terms(collection: Collection, count: int) -> list[str]:
    """The terms of up to `count` passages from all over the collection."""
    state = collection.state
    end = state.next_number or state.size
    ids = [collection.id + end * index // count for index in range(count)]
    return [
        terms for (terms,) in await collection.store.database.read("SELECT terms FROM passages WHERE id = ANY($1)", ids)
    ]


async def candidates(collection: Collection, numbers: Iterable[int]) -> dict[int, Candidate]:
    sql = "SELECT id, speaker, at, asks, terms, vector FROM passages WHERE id = ANY($1)"
    ids = [collection.id + number for number in numbers]
    rows = await collection.store.database.read(sql, ids) if ids else []
    return {row[0] - collection.id: Candidate._make(row[1:]) for row in rows}


async def sign_pages(collection: Collection, before: int) -> AsyncIterator[list[bytes]]:
    """The vector index, a few pages at a time, so that a search needs no more memory for a larger collection."""
    sql = "SELECT id, signs FROM sign_pages WHERE id >= $1 AND id < $2 ORDER BY id LIMIT $3"
    start, end = collection.id, collection.id + min(before, END)
    while rows := await collection.store.database.read(sql, start, end, PAGES_PER_READ):
        yield [signs for _, signs in rows]
        if len(rows) < PAGES_PER_READ:
            return
        start = rows[-1][0] + PAGE_SIZE
