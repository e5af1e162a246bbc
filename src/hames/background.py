"""Background tasks for small writes that no caller waits for."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any


class BackgroundTasks:
    """A lost write costs only a statistic or a cached result, so a failure is just logged: "could not `purpose`"."""

    def __init__(self, log: logging.Logger, purpose: str) -> None:
        self._log = log
        self._purpose = purpose
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = asyncio.get_running_loop().create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._end)

    async def finish(self, timeout_s: float | None = None) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout_s)

    def _end(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            self._log.warning("could not %s: %s", self._purpose, task.exception())
