"""Counting failures across runs."""

from collections import Counter

from hames.journal.events import Kind
from hames.journal.values import decode
from hames.store.database import Database


async def count_failed_steps(database: Database, uids: list[str], code: str) -> Counter[str]:
    """For each of these runs, its steps that failed with this code. Archived events are passed over."""
    rows = await database.scan(
        "SELECT run, data FROM events WHERE run = ANY($1) AND kind = $2", uids, str(Kind.STEP_FAILED)
    )
    return Counter(uid for uid, data in rows if decode(data)["error"]["code"] == code)
