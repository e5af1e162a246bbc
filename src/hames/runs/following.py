"""Following a run as it goes. A follower holds a flag and a bounded queue, so it can never slow the run."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self, cast

from hames.journal.events import ENDED
from hames.journal.values import Json, JsonObject
from hames.kernel.live import repeat_topic
from hames.runs.interface import NO_WORKER_AFTER_S, LiveEvent, RunEvent, is_at_rest
from hames.runs.views import describe_event, has_children, lacks_worker, open_waits, outside_waits, view
from hames.runtime.engine import Engine
from hames.store.records import RunRecord

POLL_S = 0.5  # Notifications may be lost.
MAX_UNREAD_LIVE = 2000
MAX_UNREAD_PIECES = 500  # Past this, new text is joined to the last piece, so that a slow reader loses none.
EVENTS_PER_READ = 100


class Update(NamedTuple):
    run: RunRecord
    live: list[tuple[int, LiveEvent]]  # What has come since the last update, each with the `seq` that it precedes.
    is_poll: bool  # Nothing was heard for `POLL_S`.


class LiveQueue:
    """Live output that a follower has yet to read. Each draft's text comes out once, in order and without gaps."""

    def __init__(self, ask_to_repeat: Callable[[], None], *, is_resumed: bool) -> None:
        """A reader that `is_resumed` may have some text from before, so a `restart` precedes text that is repeated."""
        self._is_resumed = is_resumed
        self.unread: deque[tuple[int, LiveEvent]] = deque(maxlen=MAX_UNREAD_LIVE)
        self._ask_to_repeat = ask_to_repeat
        self._drafts: dict[
            str, tuple[str, Counter[str]]
        ] = {}  # By path: the draft, and how much of each kind has come.
        self._has_asked = False

    def add(self, sent: JsonObject) -> None:
        path, kind, before_seq = sent["path"], sent["kind"], sent.get("before_seq", 0)
        if "offset" not in sent:
            if kind == "restart":
                self._drafts.pop(path, None)
            self.unread.append((before_seq, cast(LiveEvent, {key: sent[key] for key in sent if key != "before_seq"})))
            return
        known = self._drafts.get(path)
        has_new_draft = known is not None and known[0] != sent["draft"]  # Its worker died, or the step was retried.
        if has_new_draft or (self._is_resumed and sent["is_repeat"] and not (known and known[1])):
            self.add({"kind": "restart", "path": path, "before_seq": before_seq})
        lengths = self._drafts.setdefault(path, (sent["draft"], Counter()))[1]
        if sent["offset"] > lengths[kind]:
            if not self._has_asked:
                self._has_asked = True
                self._ask_to_repeat()
        elif text := sent["text"][lengths[kind] - sent["offset"] :]:
            lengths[kind] += len(text)
            self._has_asked = False
            last = self.unread[-1][1] if len(self.unread) >= MAX_UNREAD_PIECES else None
            if last and (last["path"], last["kind"]) == (path, kind):
                last["text"] += text
            else:
                self.unread.append((before_seq, {"kind": kind, "path": path, "text": text}))


class Follower:
    """With `advance`, this process runs the run if no other does. With `live`, updates hold the run's live output."""

    def __init__(
        self, engine: Engine, run: RunRecord, *, advance: bool = True, live: bool = False, after_seq: int = -1
    ) -> None:
        self.run = run
        self._engine = engine
        self._advance = advance
        self._wants_live = live
        self._next_seq = after_seq + 1
        self._ask_to_repeat = partial(engine.store.notifications.publish, repeat_topic(run.uid))
        self._queue = LiveQueue(self._ask_to_repeat, is_resumed=after_seq >= 0)
        self._live = self._queue.unread
        self._woken = asyncio.Event()
        self._is_stale = True
        self._opened = ExitStack()

    def __enter__(self) -> Self:
        if self._advance:
            self._opened.enter_context(self._engine.worker.following(self.run.uid))
        self._opened.enter_context(
            self._engine.store.notifications.listen(self.run.uid, self._hear, live=self._wants_live)
        )
        if self._wants_live:
            self._ask_to_repeat()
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

    async def events(self, update: Update, *, whole: bool) -> AsyncIterator[list[RunEvent]]:
        """The journal's new events and an update's live output, in order and in batches.

        With `whole`, large fields are loaded. Each ends its batch, so that a batch stays small.
        """
        store, run, live = self._engine.store, update.run, deque(update.live)
        while self._next_seq < run.next_seq and (
            page := await store.journals.read(
                run.uid, self._next_seq, min(EVENTS_PER_READ, run.next_seq - self._next_seq)
            )
        ):
            self._next_seq, batch = page[-1].seq + 1, list[RunEvent]()
            for event in page:
                while live and live[0][0] <= event.seq:
                    batch.append(live.popleft()[1])
                data = await store.blobs.restore(run.tenant, event.data) if whole else event.data
                batch.append(describe_event(replace(event, data=data)))
                if data is not event.data or event is page[-1]:
                    yield batch
                    batch = []
        if live:
            yield [event for _, event in live]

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
        if run.status in ENDED and self._advance and await self._is_cancelling_children(run):
            return None
        return {"status": run.status, "waits": [] if run.status in ENDED else await open_waits(engine, run)}

    async def _is_cancelling_children(self, run: RunRecord) -> bool:
        """There may be no other worker to carry out the cancels that the run's end has sent."""
        if not has_children(run):
            return False
        engine = self._engine
        moving = (each for each in await engine.store.runs.under_way_below([run.uid]) if not each.is_settled)
        return any([not (each.detached or await lacks_worker(engine, each, NO_WORKER_AFTER_S)) for each in moving])

    def _hear(self, live: Json) -> None:
        if not live:
            self._is_stale = True
        elif self._wants_live:
            self._queue.add(live)
        else:
            return
        self._woken.set()


async def settle(engine: Engine, run: RunRecord) -> RunRecord:
    """Follow a run until it is at rest, and take it over if need be."""
    with Follower(engine, run) as follower:
        return await follower.until_rest()


async def follow_until(engine: Engine, run: RunRecord, is_done: Callable[[RunRecord], bool]) -> RunRecord:
    with Follower(engine, run) as follower:
        return await follower.until(is_done)
