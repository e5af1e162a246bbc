"""A thread is a chain of runs, one per turn. A turn is held until all earlier turns have ended with no doubt left."""

from hames.errors import Conflict, NotFound
from hames.store.drivers.database import Transaction
from hames.store.records import RunRecord

# An effect in doubt also holds the next turn, because a model that was told "interrupted" would repeat the effect.
UNFINISHED = "(ended_at IS NULL OR needs_answer)"


async def join_thread(transaction: Transaction, run: RunRecord, expected_owner: str | None) -> None:
    """Give a new run its turn number. The user of the first run owns the thread, even if two runs start at once."""
    [(run.turn, owner)] = await transaction.execute(
        "INSERT INTO threads VALUES ($1, $2, $3, 1) ON CONFLICT (tenant, id) "
        "DO UPDATE SET turns = threads.turns + 1 RETURNING turns, username",
        *(run.tenant, run.thread, run.username),
    )
    if expected_owner not in (None, owner):
        raise NotFound(f"there is no thread {run.thread!r}")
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
