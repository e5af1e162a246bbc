"""A queue for telemetry work that is done in the background."""

import asyncio
import contextvars
import logging
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from hames.clock import Clock, Timer

T = TypeVar("T")

# The pause must be real: a loop that only yields never lets the commit thread take the GIL.
PAUSE_S = 0.001
log = logging.getLogger("hames.telemetry")


class Backlog(Generic[T]):
    """A bounded queue, handled in order by a task that exists only while there is work.

    Items are collected for `delay_s`, and then passed to `handle` as one batch.
    """

    def __init__(self, clock: Clock, handle: Callable[[list[T]], Awaitable[None]], limit: int, delay_s: float) -> None:
        self._clock = clock
        self._handle = handle
        self._limit = limit
        self._delay_s = delay_s
        self._items: list[T] = []
        self._timer: Timer | None = None
        self._task: asyncio.Task[None] | None = None
        self._closed = False
        self._until_pause = 0

    def add(self, item: T) -> bool:
        """Return False if the queue is full or closed."""
        if self._closed or len(self._items) >= self._limit:
            return False
        self._items.append(item)
        if self._timer is None and self._task is None:
            self._timer = self._clock.call_later(self._delay_s, self._start)
        return True

    async def pace(self, at_once: int) -> None:
        """`handle` calls this before each item. It pauses so that runs can proceed, less often if the queue grows."""
        if not self._until_pause:
            waiting = len(self._items)
            await asyncio.sleep(PAUSE_S)
            self._until_pause = at_once + 2 * max(len(self._items) - waiting, 0)
        self._until_pause -= 1

    async def flush(self) -> None:
        """Wait until every item added before this call is handled."""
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
            # Use a fresh context, or the task's logs would carry the ids of whichever run added the first item.
            self._task = asyncio.create_task(self._work(), context=contextvars.Context())

    async def _work(self) -> None:
        items, self._items = self._items, []
        try:
            await self._handle(items)
        except Exception:
            log.exception("some telemetry is lost")
        finally:
            self._task = None
        if self._items:
            self._timer = self._clock.call_later(self._delay_s, self._start)
