"""Following a run as it goes. A follower holds a flag and a bounded queue, so it can never slow the run."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple, Self

from hames.journal.events import ENDED, JournalEvent
from hames.journal.values import Json, JsonObject
from hames.runs.interface import LiveEvent, is_at_rest
from hames.runs.views import describe_event, open_waits, outside_waits, view
from hames.runtime.engine import Engine
from hames.store.records import RunRecord

POLL_S = 0.5  # Notifications may be lost.
MAX_UNREAD_LIVE = 2000
EVENTS_PER_READ = 100


class Update(NamedTuple):
    run: RunRecord
    live: list[LiveEvent]  # What has come since the last update.
    is_poll: bool  # Nothing was heard for `POLL_S`.


class Follower:
    """Enter it before the first token that it must not miss. With `advance`, this process runs the run if none does."""

    def __init__(self, engine: Engine, run: RunRecord, *, advance: bool = True, after_seq: int = -1) -> None:
        self.run = run
        self._engine = engine
        self._advance = advance
        self._next_seq = after_seq + 1
        self._live: deque[LiveEvent] = deque(maxlen=MAX_UNREAD_LIVE)
        self._woken = asyncio.Event()
        self._is_stale = True
        self._opened = ExitStack()

    def __enter__(self) -> Self:
        if self._advance:
            self._opened.enter_context(self._engine.worker.following(self.run.uid))
        self._opened.enter_context(self._engine.store.notifications.listen(self.run.uid, self._hear))
        return self

    def __exit__(self, *_: object) -> None:
        self._opened.close()

    async def next_update(self) -> Update:
        """The first comes at once, and each later one when the run may have changed."""
        if not (self._is_stale or self._live):
            self._woken.clear()
            poll = asyncio.get_running_loop().call_later(POLL_S, self._woken.set)
            try:
                await self._woken.wait()
            finally:
                poll.cancel()
        is_poll = not (self._is_stale or self._live)
        if self._is_stale or is_poll:
            await self.refresh()
        live = list(self._live)
        self._live.clear()
        return Update(self.run, live, is_poll)

    async def refresh(self) -> RunRecord:
        self._is_stale = False
        self.run = await self._engine.store.runs.get(self.run.tenant, self.run.id)
        return self.run

    async def new_events(self, *, whole: bool) -> AsyncIterator[list[JournalEvent]]:
        """The journal up to the last update, in batches. With `whole`, large fields are loaded, and end a batch."""
        store, run = self._engine.store, self.run
        while self._next_seq < run.next_seq and (
            page := await store.journals.read(run.uid, self._next_seq, EVENTS_PER_READ)
        ):
            self._next_seq, batch = page[-1].seq + 1, []
            for event in page:
                data = await store.blobs.restore(run.tenant, event.data) if whole else event.data
                batch.append(describe_event(replace(event, data=data)))
                if data is not event.data or event is page[-1]:
                    yield batch
                    batch = []

    async def until(self, is_done: Callable[[RunRecord], bool]) -> RunRecord:
        while not is_done((await self.next_update()).run):
            pass
        return self.run

    async def until_rest(self, on_update: Callable[[Update], Awaitable[None]] | None = None) -> RunRecord:
        while True:
            update = await self.next_update()
            if on_update:
                await on_update(update)
            if await self.is_at_rest():
                return self.run

    async def is_at_rest(self) -> bool:
        if (standing := await self._standing(self.run)) is None:
            return False
        earlier = await self._earlier_turn()
        return is_at_rest(standing, await self._standing(earlier) if earlier else None)

    async def holding_up(self) -> JsonObject | None:
        """The earlier turn that the run is queued behind, if that needs someone."""
        if (earlier := await self._earlier_turn()) and earlier.is_settled and earlier.needs_answer:
            return await view(self._engine, earlier)
        return None

    async def _earlier_turn(self) -> RunRecord | None:
        run = self.run
        return await self._engine.store.runs.current_turn(run) if run.held and run.status not in ENDED else None

    async def _standing(self, run: RunRecord) -> JsonObject | None:
        """As much of the run's JSON as `is_at_rest` reads, or None if a worker is about to change it."""
        engine = self._engine
        if run.status == "queued":
            return {"status": run.status, "waits": await outside_waits(engine, run)}
        is_due = run.status not in ENDED and run.wake_at is not None and run.wake_at <= engine.host.clock.now()
        if is_due or not run.is_settled:
            return None
        return {"status": run.status, "waits": [] if run.status in ENDED else await open_waits(engine, run)}

    def _hear(self, live: Json) -> None:
        if live:
            self._live.append(live)
        else:
            self._is_stale = True
        self._woken.set()


async def settle(engine: Engine, run: RunRecord) -> RunRecord:
    """Follow a run until it is at rest, and take it over if need be."""
    with Follower(engine, run) as follower:
        return await follower.until_rest()


async def follow_until(engine: Engine, run: RunRecord, is_done: Callable[[RunRecord], bool]) -> RunRecord:
    with Follower(engine, run) as follower:
        return await follower.until(is_done)
