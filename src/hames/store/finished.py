"""Runs that nobody has anything left to do about. Only these are archived, erased or synced."""

from collections.abc import AsyncIterator

from hames.store.records import COLUMNS, RunRecord
from hames.store.store import Store


async def finished_runs(store: Store, before: float, size: int, where: str = "TRUE") -> AsyncIterator[list[RunRecord]]:
    """Pages of the finished runs that ended before this time, oldest first."""
    after: tuple[float | None, str] = (0.0, "")
    while rows := await store.database.scan(
        f"SELECT {COLUMNS} FROM runs WHERE ended_at IS NOT NULL AND {where} AND ended_at < $1 "
        "AND (ended_at, uid) > ($2, $3) ORDER BY ended_at, uid LIMIT $4",
        *(before, *after, size),
    ):
        runs = [RunRecord(*row) for row in rows]
        yield [run for run in runs if is_finished(run)]
        after = (runs[-1].ended_at, runs[-1].uid)


def is_finished(run: RunRecord) -> bool:
    """It has ended, and has no effect in doubt."""
    return run.ended_at is not None and run.owner is None and run.is_settled and not run.needs_answer
