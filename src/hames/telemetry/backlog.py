"""Work that nobody waits for."""

import asyncio
import contextvars
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from hames.clock import Clock, Timer

T = TypeVar("T")

# A real pause: a loop that only yields never lets the commit's thread have the GIL.
PAUSE_S = 0.001
log = logging.getLogger("hames.telemetry")


class Backlog(Generic[T]):
    """A bounded queue, handled in order by a task that exists only while there is work.

    Items gather for `delay_s`, and `handle` gets all that have gathered.
    """

    def __init__(self, clock: Clock, handle: Callable[[list[T]], Awaitable[None]], limit: int, delay_s: float) -> None:
        self._clock = clock
        self._handle = handle
        self._limit = limit
        self._delay_s = delay_s
        self._items: deque[T] = deque()
        self._timer: Timer | None = None
        self._task: asyncio.Task[None] | None = None
        self._closed = False
        self._until_pause = 0

    def add(self, item: T) -> bool:
        """False if there is no room."""
        if self._closed or len(self._items) >= self._limit:
            return False
        self._items.append(item)
        if self._timer is None and self._task is None:
            self._timer = self._clock.call_later(self._delay_s, self._start)
        return True

    async def pace(self, at_once: int) -> None:
        """For `handle` to call before each item. It pauses for runs, and then outdoes what they added meanwhile."""
        if not self._until_pause:
            waiting = len(self._items)
            await asyncio.sleep(PAUSE_S)
            self._until_pause = at_once + 2 * max(len(self._items) - waiting, 0)
        self._until_pause -= 1

    async def flush(self) -> None:
        """Return once all that was added before is handled."""
        if self._task:
            await asyncio.wait([self._task])
        self._start()
        if self._task:
            await asyncio.wait([self._task])

    async def abandon(self) -> None:
        self._closed = True
        self._items.clear()
        if self._timer:
            self._timer.cancel()
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    def _start(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._items and self._task is None:
            # A fresh context, or its logs would carry the ids of whichever run came first.
            self._task = asyncio.create_task(self._work(), context=contextvars.Context())

    async def _work(self) -> None:
        items = list(self._items)
        self._items.clear()
        try:
            await self._handle(items)
        except Exception:
            log.exception("some telemetry is lost")
        finally:
            self._task = None
        if self._items:
            self._timer = self._clock.call_later(self._delay_s, self._start)
