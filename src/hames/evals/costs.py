"""Reads from the store what runs have spent."""

from hames.journal.spending import NOTHING_SPENT, Spending
from hames.journal.state import RunState
from hames.journal.values import Usage, decode
from hames.kernel.together.children import MAX_CHILDREN
from hames.store.records import RunRecord
from hames.store.store import Store


def last_known_spending(run: RunRecord) -> Spending:
    """It is out of date while the run is running."""
    return Spending.of(decode(run.summary)) if run.summary else NOTHING_SPENT


async def spending_of(store: Store, run: RunRecord) -> Spending:
    return RunState(await store.journals.current(run)).spent if run.status == "running" else last_known_spending(run)


async def usage_below(store: Store, run: RunRecord) -> Usage:
    """What the run's descendants have spent so far. A run's own usage leaves that out."""
    usage = Usage()
    for child in await store.runs.children(run, MAX_CHILDREN):
        usage += (await spending_of(store, child)).total + await usage_below(store, child)
    return usage
