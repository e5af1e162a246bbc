"""A thread is a chain of runs, one per turn. A turn is held until all earlier turns have ended with no doubt left."""

import asyncio
import zlib

from hames.errors import Conflict, NotFound
from hames.journal.values import JsonObject, decode, encode
from hames.store.drivers.database import Transaction
from hames.store.records import RunRecord
from hames.store.tables.base import Table

# An effect in doubt also holds the next turn, because a model that was told "interrupted" would repeat the effect.
UNFINISHED = "(ended_at IS NULL OR needs_answer)"


class ThreadTable(Table):
    async def page(self, tenant: str, user: str | None, after: str, limit: int) -> list[tuple[str, str]]:
        """The ids and owners of threads, in the order of their ids."""
        of_user, args = ("", []) if user is None else (" AND username = $4", [user])
        sql = f"SELECT id, username FROM threads WHERE tenant = $1 AND id > $2{of_user} ORDER BY id LIMIT $3"
        return [(id, owner) for id, owner in await self._database.read(sql, tenant, after, limit, *args)]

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
