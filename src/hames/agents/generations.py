"""Reads a journal one generation at a time, so that a run that often continues as new need not read it all."""

from collections.abc import AsyncIterator

from hames.journal.events import Event, Kind
from hames.store.store import Store

EVENTS_PER_READ = 500


async def generations_before(store: Store, run_uid: str, end_seq: int) -> AsyncIterator[list[Event]]:
    """The events of each generation that lies before `end_seq`, the latest generation first."""
    backwards: list[Event] = []
    while end_seq:
        start_seq = max(end_seq - EVENTS_PER_READ, 0)
        for event in reversed(await store.journals.read(run_uid, start_seq, end_seq - start_seq)):
            backwards.append(event)
            if event.kind in (Kind.RUN_STARTED, Kind.RUN_CONTINUED):
                yield backwards[::-1]
                backwards = []
        end_seq = start_seq
