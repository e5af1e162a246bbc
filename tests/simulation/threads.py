"""A thread pool on the virtual clock. A job takes virtual time, and its function is called when that is over."""

import asyncio
from collections import deque
from concurrent.futures import Future

from simulation.target import TIMEOUT_S

THREADS = 2


class SimulatedPool:
    def __init__(self, process, size):
        self._process = process
        self._free = size
        self._queue = deque()

    def submit(self, function, *args):
        self._queue.append((Future(), function, args))
        job = self._queue[-1][0]
        self._start_next()
        return job

    def shutdown(self, **_):
        pass

    def _start_next(self):
        while self._free and self._queue:
            job, function, args = self._queue.popleft()
            if job.set_running_or_notify_cancel():
                self._free -= 1
                self._process.world.background(self._run(job, function, args))

    async def _run(self, job, function, args):
        world = self._process.world
        world.target.threads[self._process] += 1
        freezes = self._process.freezes if self._process.is_running else None
        await asyncio.sleep(world.chance.uniform(2, 4) * TIMEOUT_S if world.strikes("slow thread") else 0.05)
        # A sender that thaws after its timeout is a stated limit of `reconcile`, so a frozen one dies here.
        if not self._process.is_running or self._process.freezes != freezes:
            if not self._process.is_dead:
                self._process.kill()
            return
        world.target.threads[self._process] -= 1
        try:
            job.set_result(function(*args))
        except Exception as error:
            job.set_exception(error)
        self._free += 1
        self._start_next()
