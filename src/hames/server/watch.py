"""Watching a run from a request. A watcher holds a flag and a bounded queue, so no client can slow the run."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack
from typing import NamedTuple

from hames.dispatch.control import OTHERS_CLAIM_WITHIN_S
from hames.journal.events import ENDED
from hames.journal.values import Json, JsonObject
from hames.server.access import Access
from hames.server.node import Node
from hames.store.records import RunRecord

POLL_S = 0.5  # hints may be lost
QUIET_S = 15.0
MAX_WAIT_S = 300
MAX_UNSENT_LIVE = 2000


class Sight(NamedTuple):
    run: RunRecord
    live: list[JsonObject]  # such as tokens, since the last sight
    keep_alive: bool


class Watch:
    """Counts against its tenant's streams until `cleanup` closes."""

    def __init__(self, node: Node, access: Access, cleanup: ExitStack, has_gone: Callable[[], Awaitable[bool]]) -> None:
        cleanup.enter_context(node.pressure.stream(access.caller.tenant))
        self._node = node
        self._access = access
        self._cleanup = cleanup
        self._has_gone = has_gone
        self._live: deque[JsonObject] = deque(maxlen=MAX_UNSENT_LIVE)
        self._woken = asyncio.Event()
        self._stale = True

    def sights(self, run: RunRecord) -> AsyncIterator[Sight]:
        """One at once and one on each change, until the client goes, its key is revoked or the server stops."""
        self._cleanup.enter_context(self._node.engine.store.hints.listen(run.uid, self._on_hint))
        return self._sights(run)

    async def until_rest(self, run: RunRecord, limit_s: float) -> RunRecord:
        """The run once it has ended or needs someone, or as it is after `limit_s`."""
        try:
            async with asyncio.timeout(limit_s):
                async for sight in self.sights(run):
                    if await self.is_at_rest(sight.run):
                        return sight.run
        except TimeoutError:
            pass
        return await self._node.engine.control.refresh(run)

    async def is_at_rest(self, run: RunRecord) -> bool:
        """It has ended, or it or an earlier turn of its thread needs someone."""
        if run.is_settled and (run.status in ENDED or run.needs_answer):
            return True
        return bool(await self.holding_up(run)) or await self._node.engine.control.lacks_worker(
            run, OTHERS_CLAIM_WITHIN_S
        )

    async def holding_up(self, run: RunRecord) -> JsonObject | None:
        """The earlier turn that this run is queued behind, if that needs someone."""
        engine = self._node.engine
        earlier = await engine.store.runs.current_turn(run) if run.held and run.status not in ENDED else None
        return await engine.control.view(earlier) if earlier and earlier.is_settled and earlier.needs_answer else None

    async def _sights(self, run: RunRecord) -> AsyncIterator[Sight]:
        loop = asyncio.get_running_loop()
        checked_at = loop.time()
        while True:
            self._woken.clear()
            closing = self._node.closing
            if self._stale or closing:
                self._stale = False
                run = await self._node.engine.control.refresh(run)
            if keep_alive := loop.time() - checked_at >= QUIET_S:
                checked_at = loop.time()
                if await self._access.is_revoked():
                    return
            live = list(self._live)
            self._live.clear()
            yield Sight(run, live, keep_alive)
            if closing or not await self._await_hint():
                return

    async def _await_hint(self) -> bool:
        """False if the client has gone."""
        try:
            async with asyncio.timeout(POLL_S):
                await self._woken.wait()
        except TimeoutError:
            self._stale = True
            return not await self._has_gone()
        return True

    def _on_hint(self, live: Json) -> None:
        if live:
            self._live.append(live)
        else:
            self._stale = True
        self._woken.set()
