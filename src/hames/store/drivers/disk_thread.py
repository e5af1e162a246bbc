"""The thread on which SQLite waits for the disk.

Every step of a lone run waits for a commit. An executor's locks and its two futures for each job would cost more CPU
than the rest of that commit.
"""

import asyncio
import contextlib
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import TypeAlias

_Job: TypeAlias = tuple[Callable[[], object], asyncio.Future[None]]


class DiskThread:
    def __init__(self) -> None:
        self._jobs: SimpleQueue[_Job | threading.Event | None] = SimpleQueue()
        # A process that exits during a commit is one that crashed then, which the store survives.
        self._thread = threading.Thread(target=_work, args=[self._jobs], name="hames-commit", daemon=True)
        self._thread.start()
        self._stop = weakref.finalize(self, self._jobs.put, None)

    def run(self, job: Callable[[], object]) -> asyncio.Future[None]:
        """Cancelling the future does not stop the job."""
        if not self._stop.alive:
            raise RuntimeError("the store is closed")
        done = asyncio.get_running_loop().create_future()
        self._jobs.put((job, done))
        return done

    def block_until_idle(self) -> None:
        self._jobs.put(reached := threading.Event())
        reached.wait()

    def close(self) -> None:
        self._stop()
        self._thread.join()


def _work(jobs: "SimpleQueue[_Job | threading.Event | None]") -> None:
    while job := jobs.get():
        if isinstance(job, threading.Event):
            job.set()
        else:
            _perform(*job)
        del job  # It refers to the database, which could otherwise never be collected.


def _perform(job: Callable[[], object], done: asyncio.Future[None]) -> None:
    failure = None
    try:
        job()
    except Exception as error:
        failure = error
    with contextlib.suppress(RuntimeError):  # The loop has been closed, so nobody waits.
        done.get_loop().call_soon_threadsafe(_settle, done, failure)


def _settle(done: asyncio.Future[None], failure: Exception | None) -> None:
    if done.cancelled():
        return
    if failure:
        done.set_exception(failure)
    else:
        done.set_result(None)
