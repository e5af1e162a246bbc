"""Threads for blocking functions. A step reserves a thread before it starts, so it never queues once started."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from hames.slots import FairSlots


class ThreadResult(NamedTuple):
    """Carries an exception as a value, because an asyncio future cannot carry some, such as StopIteration."""

    value: object = None
    error: BaseException | None = None


class ThreadPool:
    def __init__(self, size: int, name: str) -> None:
        self.executor = ThreadPoolExecutor(size, name)
        self.slots = FairSlots(size)

    async def reserve(self, tenant: str) -> "ReservedThread":
        await self.slots.acquire(tenant)
        return ReservedThread(self, tenant)

    def close(self) -> None:
        self.executor.shutdown(wait=False, cancel_futures=True)


class ReservedThread:
    def __init__(self, pool: ThreadPool, tenant: str) -> None:
        self._pool = pool
        self._tenant = tenant
        self._job: asyncio.Future[ThreadResult] | None = None

    def start(self, function: Callable[[], object]) -> asyncio.Future[ThreadResult]:
        """Await the result under `asyncio.shield`: a thread cannot be stopped, so its future must not be cancelled."""
        self._job = asyncio.wrap_future(self._pool.executor.submit(contextvars.copy_context().run, _capture, function))
        return self._job

    def release(self) -> None:
        """A function that outlives its step keeps the thread until it returns."""
        if self._job is None or self._job.done():
            self._pool.slots.release(self._tenant)
        else:
            self._job.add_done_callback(lambda _: self._pool.slots.release(self._tenant))


def _capture(function: Callable[[], object]) -> ThreadResult:
    try:
        return ThreadResult(function())
    except BaseException as error:
        return ThreadResult(error=error)
