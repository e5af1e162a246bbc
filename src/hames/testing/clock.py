"""A clock for tests."""

import asyncio
import heapq
import itertools
import time
from collections.abc import Callable
from datetime import timedelta

from hames.clock import Clock, Timer
from hames.definitions.base import seconds


class MovableClock(Clock):
    """A clock that a test can move ahead. It also runs in real time, so short pauses end by themselves."""

    def __init__(self, start: float | None = None) -> None:
        self._offset_s = 0.0 if start is None else start - time.time()
        self._alarms: list[tuple[float, int, _Alarm]] = []
        self._order = itertools.count()

    def now(self) -> float:
        return time.time() + self._offset_s

    def call_later(self, delay_s: float, callback: Callable[[], object]) -> Timer:
        alarm = _Alarm(callback)
        alarm.set(delay_s)
        heapq.heappush(self._alarms, (self.now() + delay_s, next(self._order), alarm))
        while self._alarms[0][2].done and len(self._alarms) > 1:
            heapq.heappop(self._alarms)
        return alarm

    def advance(self, duration: float | str | timedelta) -> None:
        """Move ahead by seconds, or by text such as "3d". Timers that come due fire in order."""
        self._offset_s += seconds(duration)
        self._alarms = sorted(entry for entry in self._alarms if not entry[2].done)
        for due_at, _, alarm in self._alarms:
            alarm.set(due_at - self.now())


class _Alarm:
    def __init__(self, callback: Callable[[], object]) -> None:
        self.done = False
        self._callback = callback
        self._handle: asyncio.Handle | None = None

    def set(self, delay_s: float) -> None:
        if self._handle:
            self._handle.cancel()
        loop = asyncio.get_running_loop()
        self._handle = loop.call_later(delay_s, self._ring) if delay_s > 0 else loop.call_soon(self._ring)

    def cancel(self) -> None:
        self.done = True
        if self._handle:
            self._handle.cancel()

    def _ring(self) -> None:
        self.done = True
        self._callback()
