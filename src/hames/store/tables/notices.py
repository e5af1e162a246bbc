"""The outbox of notifications. A row is committed with the event that causes it, and deleted once it is delivered."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from hames.journal.events import BLOCKING_WAITS, Kind
from hames.journal.values import JsonObject, decode
from hames.store.drivers.database import Row, Transaction
from hames.store.records import RunRecord
from hames.store.tables.base import Table

# Given a run and an occasion, it returns the targets to notify.
Subscribers: TypeAlias = Callable[[RunRecord, str], Iterable[str]]

CAUSES = (Kind.WAIT_OPENED, Kind.RUN_ENDED)
_ONE = "run = $1 AND seq = $2 AND target = $3"


class Notice(NamedTuple):
    run: str
    seq: int
    target: str
    created_at: float
    attempts: int


def occasion_of(kind: str, data: JsonObject) -> str:
    """The word for one of the `CAUSES` in the `on` of a `[[notify]]` entry."""
    if kind == Kind.RUN_ENDED:
        return str(data["status"])
    return "" if data.get("hidden") else "blocked" if data["kind"] in BLOCKING_WAITS else str(data["kind"])


async def queue_notices(
    transaction: Transaction, run: RunRecord, events: Sequence[Row], subscribers: Subscribers
) -> None:
    rows = [
        (uid, seq, target, at, 0, at)
        for uid, seq, kind, _, at, data in events
        if kind in CAUSES
        for target in subscribers(run, occasion_of(kind, decode(data)))
    ]
    if rows:
        await transaction.execute_many("INSERT INTO notices VALUES ($1, $2, $3, $4, $5, $6)", rows)


class Notices(Table):
    async def next_due_at(self, target: str) -> float | None:
        first = "SELECT due_at FROM notices WHERE target = $1 ORDER BY due_at LIMIT 1"
        return next(iter(await self._read_column(first, target)), None)

    async def claim(self, target: str, now: float, again_at: float, limit: int) -> list[Notice]:
        """Take due notices to send. If this process dies, they come due for the others at `again_at`."""

        async def work(transaction: Transaction) -> list[Notice]:
            select = "SELECT run, seq, target, created_at, attempts FROM notices WHERE target = $1"
            if ours := await transaction.execute(f"{select} AND due_at = $2", target, again_at):
                return [Notice(*row) for row in ours]  # This claim was committed before, and the reply was lost.
            rows = await transaction.execute(
                f"{select} AND due_at <= $2 ORDER BY due_at LIMIT $3 FOR UPDATE SKIP LOCKED", target, now, limit
            )
            await transaction.execute_many(
                f"UPDATE notices SET attempts = attempts + 1, due_at = $4 WHERE {_ONE}",
                [(*row[:3], again_at) for row in rows],
            )
            return [Notice(*row)._replace(attempts=row[-1] + 1) for row in rows]

        return await self._commits.write(work, patient=True)

    async def postpone(self, notice: Notice, due_at: float) -> None:
        await self._commits.execute(f"UPDATE notices SET due_at = $4 WHERE {_ONE}", *notice[:3], due_at, patient=True)

    async def remove(self, notice: Notice) -> None:
        await self._commits.execute(f"DELETE FROM notices WHERE {_ONE}", *notice[:3], patient=True)
