"""Collections of passages, and every write to them. Each write locks its collection, and is safe to repeat."""

import hashlib
import zlib
from array import array
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self, TypeVar

from hames.journal.values import JsonObject, decode, encode
from hames.store.drivers.database import Transaction
from hames.store.store import Store
from hames.store.tables.base import Table

T = TypeVar("T")

NUMBER_BITS = 28  # The migration's triggers and indexes use the same number.
END = 1 << NUMBER_BITS
PAGE_SIZE = 512
PAGE_ROWS = 9  # A page is a matrix of 64-bit words with a column for each passage: its number, and then its signs.
ROWS_PER_WRITE = 200
_COLUMNS = "id, size, next_number, terms_version, embedder, settled, revision"


@dataclass(frozen=True, slots=True)
class Owner:
    """Names a collection. One with a thread or a user is erased with that thread or user."""

    kind: str
    tenant: str | None = None
    thread: str | None = None
    user: str | None = None
    name: str | None = None

    @property
    def key(self) -> bytes:
        return encode([self.kind, self.tenant, self.thread, self.user, self.name])


class PassageRow(NamedTuple):
    number: int
    digest: str
    speaker: str
    at: float | None
    asks: bool
    terms: str
    data: JsonObject


class Embedding(NamedTuple):
    signs: bytes | None
    vector: bytes


class State(NamedTuple):
    """A row of `collections`, whose columns the migration explains."""

    id: int
    size: int
    next_number: int
    terms_version: str
    embedder: str
    settled: int
    revision: str


class Collection(Table):
    """`state` is as of this object's last read or write. If the collection has been erased, writes do nothing."""

    def __init__(self, store: Store, state: State) -> None:
        super().__init__(store.database, store.commits)
        self.store = store
        self.state = state
        self.id = state.id

    @classmethod
    async def find(cls, store: Store, owner: Owner) -> Self | None:
        rows = await store.database.read(f"SELECT {_COLUMNS} FROM collections WHERE name = $1", owner.key)
        return cls(store, State(*rows[0])) if rows else None

    @classmethod
    async def create(cls, store: Store, owner: Owner, terms_version: str) -> Self | None:
        """Gives None if the owner is a thread that has been erased, whose text must not come back."""

        async def work(transaction: Transaction) -> None:
            thread = "SELECT 1 FROM threads WHERE tenant = $1 AND id = $2 FOR KEY SHARE"
            if owner.thread is not None and not await transaction.execute(thread, owner.tenant, owner.thread):
                return
            # Ids are spread at random, so that an erased collection's id does not pass to the next owner.
            id = int.from_bytes(hashlib.sha256(owner.key).digest()[:4]) << NUMBER_BITS
            while not await transaction.execute("SELECT 1 FROM collections WHERE name = $1", owner.key):
                await transaction.execute(
                    "INSERT INTO collections VALUES ($1, $2, $3, $4, $5, 0, 0, $6, '', 0, '') ON CONFLICT DO NOTHING",
                    *(id, owner.key, owner.tenant, owner.thread, owner.user, terms_version),
                )
                id += END

        await store.commits.write(work)
        return await cls.find(store, owner)

    async def delete_others(self, prefix: str) -> None:
        """Delete the other collections of the project whose names begin with `prefix`."""
        for id, key in await self._database.read("SELECT id, name FROM collections WHERE tenant IS NULL"):
            if id != self.id and (decode(key)[-1] or "").startswith(prefix):
                sql = "DELETE FROM collections WHERE id = $1"
                await self._commits.write(partial(_execute_large, sql, id), patient=True)

    async def read(self, numbers: Iterable[int]) -> dict[int, JsonObject]:
        sql = "SELECT id, data FROM passages WHERE id = ANY($1)"
        rows = await self._database.read(sql, [self.id + number for number in numbers])
        return {id - self.id: _unpack(data) for id, data in rows}

    async def read_from(self, start: int, limit: int) -> dict[int, JsonObject]:
        sql = "SELECT id, data FROM passages WHERE id >= $1 AND id < $2 ORDER BY id LIMIT $3"
        rows = await self._database.read(sql, self.id + start, self.id + END, limit)
        return {id - self.id: _unpack(data) for id, data in rows}

    async def read_latest(self, limit: int) -> list[JsonObject]:
        sql = "SELECT data FROM passages WHERE id >= $1 AND id < $2 ORDER BY id DESC LIMIT $3"
        return list(map(_unpack, await self._read_column(sql, self.id, self.id + END, limit)))

    async def digests(self, start: int, end: int) -> dict[int, str]:
        sql = "SELECT id, digest FROM passages WHERE id >= $1 AND id < $2"
        return {id - self.id: digest for id, digest in await self._database.read(sql, self.id + start, self.id + end)}

    async def put_provisional(self, rows: Sequence[PassageRow], run: str | None) -> None:
        """Write a thread's latest passages, which may still change, and which are erased with `run`."""

        async def work(transaction: Transaction, state: State) -> None:
            await self._replace(transaction, [row for row in rows if row.number >= state.settled], run=run)

        await self._write(work)

    async def finish_provisional(self, end: int, revision: str) -> None:
        """Record that the thread ends at `end`, as of `revision`."""

        async def work(transaction: Transaction, state: State) -> None:
            await self._delete(transaction, end, END)
            sql = "UPDATE collections SET settled = $2, revision = $3 WHERE id = $1"
            await transaction.execute(sql, self.id, min(state.settled, end), revision)

        await self._write(work)

    async def settle(self, changed: Sequence[PassageRow], end: int) -> None:
        """Make a thread's passages final up to `end`."""

        async def work(transaction: Transaction, state: State) -> None:
            if state.settled < end:
                await self._replace(transaction, changed)
                sql = "UPDATE passages SET run = NULL WHERE id >= $1 AND id < $2 AND run IS NOT NULL"
                await transaction.execute(sql, self.id + state.settled, self.id + end)
                await transaction.execute("UPDATE collections SET settled = $2 WHERE id = $1", self.id, end)

        await self._write(work)

    async def sources(self) -> dict[str, JsonObject | None]:
        """The state that each source was written with, oldest first. It is None if the write did not finish."""
        sql = "SELECT name, state FROM sources WHERE collection = $1 ORDER BY first_number"
        return {decode(name): state and decode(state) for name, state in await self._database.read(sql, self.id)}

    async def put_source(
        self, name: str, rows: Sequence[PassageRow], source_state: JsonObject, replacing: Sequence[str] = ()
    ) -> None:
        """Replace a source's passages with `rows`, which count from 0. Unchanged passages keep their vectors.

        A long source takes several commits, so that it does not hold up the writes of runs.
        """
        key, where = (self.id, encode(name)), "collection = $1 AND name = $2"

        async def begin(transaction: Transaction, state: State) -> tuple[int, str, dict[str, Embedding]]:
            kept = await transaction.execute(
                "SELECT digest, signs, vector FROM sources, passages WHERE vector IS NOT NULL AND "
                f"{where} AND id >= collection + first_number AND id < collection + first_number + size",
                *key,
            )
            await self._delete_sources(transaction, [name, *replacing])
            first, embeddings = state.next_number, {row[0]: Embedding(*row[1:]) for row in kept}
            await transaction.execute("INSERT INTO sources VALUES ($1, $2, $3, $4, NULL)", *key, first, len(rows))
            await transaction.execute(
                "UPDATE collections SET next_number = $2 WHERE id = $1", self.id, first + len(rows)
            )
            await add(transaction, first, 0, embeddings)
            return first, state.embedder, embeddings

        async def add(transaction: Transaction, first: int, start: int, embeddings: Mapping[str, Embedding]) -> None:
            if await transaction.execute(f"SELECT 1 FROM sources WHERE {where} AND first_number = $3", *key, first):
                batch = [row._replace(number=first + row.number) for row in rows[start : start + ROWS_PER_WRITE]]
                await self._replace(transaction, batch, embeddings=embeddings)
                if start + ROWS_PER_WRITE >= len(rows):
                    await transaction.execute(
                        f"UPDATE sources SET state = $3 WHERE {where}", *key, encode(source_state)
                    )

        if not (begun := await self._write(begin)):
            return
        first, embedder, embeddings = begun
        for start in range(ROWS_PER_WRITE, len(rows), ROWS_PER_WRITE):

            async def go_on(transaction: Transaction, state: State, start: int = start) -> None:
                await add(transaction, first, start, embeddings if state.embedder == embedder else {})

            await self._write(go_on)

    async def update_source(self, name: str, source_state: JsonObject) -> None:
        sql = "UPDATE sources SET state = $3 WHERE collection = $1 AND name = $2 AND state IS NOT NULL"
        await self._commits.execute(sql, self.id, encode(name), encode(source_state))

    async def delete_sources(self, names: Sequence[str]) -> bool:
        """Gives whether there were any."""
        sql = "SELECT 1 FROM sources WHERE collection = $1 AND name = $2"
        if found := [name for name in names if await self._database.read(sql, self.id, encode(name))]:
            await self._write(lambda transaction, _: self._delete_sources(transaction, found))
        return bool(found)

    async def rewrite(self, rows: Sequence[PassageRow]) -> None:
        """Give new terms to those of these passages that are still there. They keep their vectors."""

        async def work(transaction: Transaction, _: State) -> None:
            sql = "SELECT digest, run, signs, vector FROM passages WHERE id = $1 AND digest = $2"
            for row in rows:
                for digest, run, signs, vector in await transaction.execute(sql, self.id + row.number, row.digest):
                    await transaction.execute("DELETE FROM passages WHERE id = $1", self.id + row.number)
                    await self._insert(transaction, [row], run, {} if vector is None else {digest: (signs, vector)})

        await self._write(work)

    async def set_terms_version(self, version: str) -> None:
        sql = "UPDATE collections SET terms_version = $2 WHERE id = $1"
        await self._write(lambda transaction, _: transaction.execute(sql, self.id, version))

    async def use_embedder(self, embedder: str) -> None:
        """Drop every vector that another model made."""

        async def work(transaction: Transaction, state: State) -> None:
            if state.embedder != embedder:
                ids = self.id, self.id + END
                sql = (
                    "UPDATE passages SET signs = NULL, vector = NULL WHERE id >= $1 AND id < $2 AND vector IS NOT NULL"
                )
                await transaction.execute_large(sql, *ids)
                await transaction.execute("DELETE FROM sign_pages WHERE id >= $1 AND id < $2", *ids)
                await transaction.execute("UPDATE collections SET embedder = $2 WHERE id = $1", self.id, embedder)

        if self.state.embedder != embedder:
            await self._write(work)

    async def still_has(self, embedder: str) -> bool:
        return await self._read_column("SELECT embedder FROM collections WHERE id = $1", self.id) == [embedder]

    async def count_to_embed(self) -> int:
        sql = "SELECT COUNT(*) FROM passages WHERE vector IS NULL AND id >= $1 AND id < $2"
        return int((await self._read_column(sql, self.id, self.id + END))[0])

    async def to_embed(self, limit: int) -> list[tuple[int, str, JsonObject]]:
        """The number, digest and data of passages that lack a vector, latest first."""
        sql = "SELECT id, digest, data FROM passages WHERE vector IS NULL AND id >= $1 AND id < $2 ORDER BY id DESC"
        rows = await self._database.read(f"{sql} LIMIT $3", self.id, self.id + END, limit)
        return [(id - self.id, digest, _unpack(data)) for id, digest, data in rows]

    async def never_embedded(self) -> list[JsonObject]:
        sql = "SELECT data FROM passages WHERE id >= $1 AND id < $2 AND length(vector) = 0"
        return [_unpack(data) for (data,) in await self._database.scan(sql, self.id, self.id + END)]

    async def add_embeddings(self, embedder: str, made: Sequence[tuple[int, str, Embedding]]) -> bool:
        """Each comes with its passage's number and digest. Gives False if the collection has another model by now."""

        async def work(transaction: Transaction, state: State) -> bool:
            if state.embedder == embedder:
                rows = [(self.id + number, digest, *embedding) for number, digest, embedding in made]
                sql = "UPDATE passages SET signs = $3, vector = $4 WHERE id = $1 AND digest = $2"
                await transaction.execute_many(sql, rows)
                await self._pack_pages(transaction, [number for number, _, _ in made])
            return state.embedder == embedder

        return bool(await self._write(work))

    async def _write(self, change: Callable[[Transaction, State], Awaitable[T]]) -> T | None:
        select = f"SELECT {_COLUMNS} FROM collections WHERE id = $1"

        async def work(transaction: Transaction) -> tuple[T | None, State]:
            if not (rows := await transaction.execute(f"{select} FOR UPDATE", self.id)):
                return None, self.state
            result = await change(transaction, State(*rows[0]))
            return result, State(*(await transaction.execute(select, self.id))[0])

        result, self.state = await self._commits.write(work, patient=True)
        return result

    async def _replace(
        self,
        transaction: Transaction,
        rows: Sequence[PassageRow],
        *,
        run: str | None = None,
        embeddings: Mapping[str, Embedding] | None = None,
    ) -> None:
        if rows:
            sql = "DELETE FROM passages WHERE id = ANY($1) RETURNING id"
            gone = await transaction.execute(sql, [self.id + row.number for row in rows])
            await self._insert(transaction, rows, run, embeddings or {})
            await self._resize(transaction, len(rows) - len(gone))
            if gone or embeddings:
                await self._pack_pages(transaction, [row.number for row in rows])

    async def _insert(
        self,
        transaction: Transaction,
        rows: Sequence[PassageRow],
        run: str | None,
        embeddings: Mapping[str, tuple[bytes | None, bytes]],
    ) -> None:
        """One statement takes all the rows, because FTS5 writes a new segment of its index for each statement."""
        values: list[object] = []
        tuples = []
        for number, digest, speaker, at, asks, terms, data in rows:
            signs, vector = embeddings.get(digest, (None, None))
            row = self.id + number, digest, run, speaker, at, asks, signs, vector, terms, zlib.compress(encode(data), 1)
            tuples.append(", ".join(f"${len(values) + place}" for place in range(1, len(row) + 1)))
            values += row
        await transaction.execute_large(f"INSERT INTO passages VALUES ({'), ('.join(tuples)})", *values)

    async def _delete(self, transaction: Transaction, start: int, end: int) -> None:
        where, ids = "id >= $1 AND id < $2", (self.id + start, self.id + end)
        if gone := await transaction.execute(f"SELECT id FROM passages WHERE {where}", *ids):
            await transaction.execute_large(f"DELETE FROM passages WHERE {where}", *ids)
            await self._resize(transaction, -len(gone))
            await self._pack_pages(transaction, [id - self.id for (id,) in gone])

    async def _delete_sources(self, transaction: Transaction, names: Sequence[str]) -> None:
        sql = "DELETE FROM sources WHERE collection = $1 AND name = $2 RETURNING first_number, size"
        for name in names:
            for first, size in await transaction.execute(sql, self.id, encode(name)):
                await self._delete(transaction, first, first + size)

    async def _resize(self, transaction: Transaction, change: int) -> None:
        await transaction.execute("UPDATE collections SET size = size + $2 WHERE id = $1", self.id, change)

    async def _pack_pages(self, transaction: Transaction, numbers: Iterable[int]) -> None:
        """Write the pages of these passages again, from the signs that are stored now."""
        for page in {self.id + number - number % PAGE_SIZE for number in numbers}:
            sql = "SELECT id, signs FROM passages WHERE id >= $1 AND id < $2 AND signs IS NOT NULL"
            rows = await transaction.execute(sql, page, page + PAGE_SIZE)
            words = array("Q", b"".join((id - self.id).to_bytes(8, "little") + signs for id, signs in rows))
            await transaction.execute("DELETE FROM sign_pages WHERE id = $1", page)
            if rows:
                packed = b"".join(words[row::PAGE_ROWS].tobytes() for row in range(PAGE_ROWS))
                await transaction.execute("INSERT INTO sign_pages VALUES ($1, $2)", page, packed)


async def _execute_large(sql: str, id: int, transaction: Transaction) -> None:
    await transaction.execute_large(sql, id)


def _unpack(data: bytes) -> JsonObject:
    unpacked: JsonObject = decode(zlib.decompress(data))
    return unpacked
