"""The outbox of an external dispatcher. It is the due runs, with marks for those that the dispatcher was told about.

A mark only avoids a repeated message. Once it expires, a run that is still due is sent again.
"""

from typing import NamedTuple

from hames.store.drivers.database import Transaction
from hames.store.store import Store

_DUE = "wake_at <= $1 AND owner IS NULL"
_UNSENT = f"{_DUE} AND crashes = 0 AND (offered_wake_at IS DISTINCT FROM wake_at OR offer_again_at <= $1)"


class OutboxEntry(NamedTuple):
    uid: str
    name: str
    wake_at: float


async def take_unsent(store: Store, now: float, again_at: float, limit: int) -> list[OutboxEntry]:
    """Take due runs to send, and mark them so that no other process sends them before `again_at`."""

    async def work(transaction: Transaction) -> list[OutboxEntry]:
        rows = await transaction.execute(
            f"SELECT uid, name, wake_at FROM runs WHERE {_UNSENT} ORDER BY wake_at LIMIT $2 FOR UPDATE SKIP LOCKED",
            *(now, limit),
        )
        entries = [OutboxEntry(*row) for row in rows]
        await _mark_all(transaction, [(entry, again_at) for entry in entries])
        return entries

    if not await store.database.read(f"SELECT 1 FROM runs WHERE {_UNSENT} LIMIT 1", now):
        return []
    return await store.commits.write(work, patient=True)


async def mark_sent(store: Store, entry: OutboxEntry, again_at: float) -> None:
    await store.commits.write_in_bulk(_mark_all, (entry, again_at), patient=True)


async def orphans(store: Store, due_since: float) -> list[OutboxEntry]:
    """Runs that were taken from a dead worker before this time, and still have no new one."""
    rows = await store.database.read(f"SELECT uid, name, wake_at FROM runs WHERE {_DUE} AND crashes > 0", due_since)
    return [OutboxEntry(*row) for row in rows]


async def _mark_all(transaction: Transaction, marks: list[tuple[OutboxEntry, float]]) -> list[None]:
    # A locked run is being claimed or woken, so its mark is not worth waiting for.
    await transaction.execute_many(
        "UPDATE runs SET offered_wake_at = $2, offer_again_at = $3 "
        "WHERE uid = (SELECT uid FROM runs WHERE uid = $1 AND wake_at = $2 FOR UPDATE SKIP LOCKED)",
        [(entry.uid, entry.wake_at, again_at) for entry, again_at in marks],
    )
    return [None] * len(marks)
