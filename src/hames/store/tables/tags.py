"""The index of runs by tag."""

from collections.abc import Iterable

from hames.store.drivers.database import Transaction
from hames.store.records import RunRecord


async def index_tags(transaction: Transaction, runs: Iterable[RunRecord]) -> None:
    rows = [
        (run.tenant, f"{key}:{value}", run.uid) for run in runs if run.tags for key, value in run.tag_values.items()
    ]
    if rows:
        await transaction.execute_many("INSERT INTO run_tags VALUES ($1, $2, $3) ON CONFLICT DO NOTHING", rows)
