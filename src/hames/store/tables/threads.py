"""A thread is a chain of runs, one per turn. A turn is held until all earlier turns have ended with no doubt left."""

import asyncio
import zlib
from typing import NamedTuple

from hames.errors import Conflict, NotFound
from hames.journal.blobs import Blob
from hames.journal.values import JsonObject, decode, encode
from hames.store.commits import GroupCommit
from hames.store.drivers.database import Database, Transaction
from hames.store.records import RunRecord
from hames.store.tables.base import Table, containing

# An effect in doubt also holds the next turn, because a model that was told "interrupted" would repeat the effect.
UNFINISHED = "(ended_at IS NULL OR needs_answer)"
_OF_THREAD = "tenant = $1 AND thread = $2"


class ThreadTable(Table):
    async def page(
        self, tenant: str, user: str | None, after: str, limit: int, text: str = ""
    ) -> list[tuple[str, str]]:
        """The ids and owners of the threads that hold `text` in either, in the order of their ids."""
        of_user, args = ("", []) if user is None else (" AND username = $5", [user])
        rows = await self._database.scan(
            f"SELECT id, username FROM threads WHERE tenant = $1 AND id > $2{of_user} "
            "AND lower(id || ' ' || username) LIKE lower($4) ESCAPE '!' ORDER BY id LIMIT $3",
            *(tenant, after, limit, containing(text), *args),
        )
        return [(id, owner) for id, owner in rows]

    async def add_import(
        self, tenant: str, thread: str, blocks: list[JsonObject], *, user: str, expected_owner: str | None, nonce: str
    ) -> None:
        """A new thread becomes `user`'s, as it would with a run."""
        packed = await asyncio.to_thread(zlib.compress, encode(blocks))

        async def work(transaction: Transaction) -> None:
            known = "SELECT 1 FROM thread_imports WHERE tenant = $1 AND thread = $2 AND nonce = $3"
            if not await transaction.execute(known, tenant, thread, nonce):
                row = tenant, thread, await _take_turn(transaction, tenant, thread, user, expected_owner), nonce, packed
                await transaction.execute("INSERT INTO thread_imports VALUES ($1, $2, $3, $4, $5)", *row)

        await self._commits.write(work)

    async def imports_between(self, tenant: str, thread: str, after_turn: int, before_turn: int) -> list[JsonObject]:
        where = "tenant = $1 AND thread = $2 AND turn > $3 AND turn < $4"
        sql = f"SELECT blocks FROM thread_imports WHERE {where} ORDER BY turn"
        batches = await self._read_column(sql, tenant, thread, after_turn, before_turn)
        return [block for packed in batches for block in decode(zlib.decompress(packed))]


class Upload(NamedTuple):
    path: str
    number: int
    digest: str | None  # It is None if the user deleted the file.
    size: int


class ThreadUploads(Table):
    """What users put into a thread's workspace. A run copies it into its journal when it next uses the workspace."""

    def __init__(self, database: Database, commits: GroupCommit, tenant: str, thread: str) -> None:
        super().__init__(database, commits)
        self._key = tenant, thread

    async def put(self, path: str, content: Blob | None, *, user: str, expected_owner: str | None) -> None:
        """A new thread becomes `user`'s, as it would with a run. An upload takes no turn of the thread."""

        async def work(transaction: Transaction) -> None:
            # This also locks the thread's row, so that uploads commit in the order of their numbers.
            [(owner,)] = await transaction.execute(
                "INSERT INTO threads VALUES ($1, $2, $3, 0) ON CONFLICT (tenant, id) "
                "DO UPDATE SET turns = threads.turns RETURNING username",
                *(*self._key, user),
            )
            if expected_owner not in (None, owner):
                raise NotFound(f"there is no thread {self._key[1]!r}")
            [(latest,)] = await transaction.execute(
                f"SELECT MAX(number) FROM thread_uploads WHERE {_OF_THREAD}", *self._key
            )
            await transaction.execute(f"DELETE FROM thread_uploads WHERE {_OF_THREAD} AND path = $3", *self._key, path)
            digest, data = (content.digest, content.data) if content else (None, b"")
            row = *self._key, path, (latest or 0) + 1, digest, len(data), data
            await transaction.execute_large("INSERT INTO thread_uploads VALUES ($1, $2, $3, $4, $5, $6, $7)", *row)

        await self._commits.write(work)

    async def after(self, number: int) -> list[Upload]:
        sql = (
            f"SELECT path, number, digest, size FROM thread_uploads WHERE {_OF_THREAD} AND number > $3 ORDER BY number"
        )
        return [Upload(*row) for row in await self._database.read(sql, *self._key, number)]

    async def content(self, path: str) -> bytes | None:
        sql = f"SELECT data FROM thread_uploads WHERE {_OF_THREAD} AND path = $3 AND digest IS NOT NULL"
        return next((bytes(data) for (data,) in await self._database.scan(sql, *self._key, path)), None)


async def join_thread(transaction: Transaction, run: RunRecord, expected_owner: str | None) -> None:
    """Give a new run its turn number. The user of the first run owns the thread, even if two runs start at once."""
    run.turn = await _take_turn(transaction, run.tenant, run.thread or "", run.username, expected_owner)
    if await first_unfinished(transaction, run):
        run.held, run.status, run.owner, run.wake_at = True, "queued", None, None


async def release_next_turn(transaction: Transaction, run: RunRecord, now: float) -> None:
    await _lock_thread(transaction, run)
    if first := await first_unfinished(transaction, run):
        await transaction.execute("UPDATE runs SET held = FALSE, wake_at = $2 WHERE uid = $1 AND held", first, now)


async def require_last_turn(transaction: Transaction, run: RunRecord) -> None:
    if await _lock_thread(transaction, run) != run.turn:
        raise Conflict(f"run {run.id} cannot go on: its thread has a later turn")


async def _lock_thread(transaction: Transaction, run: RunRecord) -> int:
    [(turns,)] = await transaction.execute(
        "SELECT turns FROM threads WHERE tenant = $1 AND id = $2 FOR UPDATE", run.tenant, run.thread
    )
    return int(turns)


async def first_unfinished(transaction: Transaction, run: RunRecord) -> str | None:
    rows = await transaction.execute(
        f"SELECT uid FROM runs WHERE tenant = $1 AND thread = $2 AND {UNFINISHED} ORDER BY turn LIMIT 1",
        *(run.tenant, run.thread),
    )
    return rows[0][0] if rows else None


async def _take_turn(transaction: Transaction, tenant: str, thread: str, user: str, expected_owner: str | None) -> int:
    [(turn, owner)] = await transaction.execute(
        "INSERT INTO threads VALUES ($1, $2, $3, 1) ON CONFLICT (tenant, id) "
        "DO UPDATE SET turns = threads.turns + 1 RETURNING turns, username",
        *(tenant, thread, user),
    )
    if expected_owner not in (None, owner):
        raise NotFound(f"there is no thread {thread!r}")
    return int(turn)
