"""Simulated processes. Each is a real engine, which reaches the shared disk through a layer that injects faults.

A frozen process stops at its next contact with the outside. A killed one is frozen for good.
"""

import asyncio
from random import Random
from unittest.mock import patch

from hames.dispatch.worker import WorkerSettings
from hames.errors import StoreUnavailable
from hames.runtime.engine import Engine
from hames.store.store import Store
from simulation.threads import THREADS, SimulatedPool

SETTINGS = WorkerSettings(poll_s=1.0, lease_s=3.0)


class Process:
    def __init__(self, world):
        self.world = world
        self.engine = None
        self.is_dead = False
        self.frozen_at = None
        self.freezes = 0
        self._running = asyncio.Event()
        self._running.set()

    async def boot(self):
        world = self.world
        store = Store(FaultyDatabase(self), Presence(world), world.clock)

        async def open_store(*_):
            return store

        options = {"clock": world.clock, "worker_settings": SETTINGS, "random": Random(world.chance.random())}
        engine = Engine(world.folder, **options, **world.plan.engine_options())
        with (
            patch("hames.runtime.engine.open_store", open_store),
            patch("hames.dispatch.worker.Heartbeat", NoHeartbeat),
            patch("hames.kernel.threads.ThreadPoolExecutor", lambda size, _: SimulatedPool(self, size)),
            patch("hames.kernel.host.IO_THREADS", THREADS),
        ):
            await engine.__aenter__()
        engine.worker.take_all_runs()
        engine.host.observers.append(world.promises.acknowledge_events)
        self.marker, self.engine = world.plan.marker, engine
        await engine.catalog()

    @property
    def is_running(self):
        return self._running.is_set()

    async def contact(self):
        await self._running.wait()

    def kill(self):
        self.is_dead = True
        self._running.clear()
        self.world.replace(self)

    def freeze(self, duration_s):
        self.frozen_at = self.world.clock.now()
        self.freezes += 1
        self._running.clear()
        self.world.clock.call_later(duration_s, self._thaw)

    async def shut_down(self):
        await self.engine.worker.stop(grace_s=self.world.chance.choice([0, 5]))
        if not self.is_dead:
            self.kill()

    async def suffer(self):
        """A point at which the process may be killed or frozen."""
        world = self.world
        if self.is_running and world.strikes("kill"):
            self.kill()
        elif self.is_running and world.strikes("freeze"):
            self.freeze(world.chance.uniform(0.5, 4 * SETTINGS.lease_s))
        await self.contact()

    def _thaw(self):
        if not self.is_dead:
            self.frozen_at = None
            self._running.set()


class FaultyDatabase:
    dialect = "sqlite"

    def __init__(self, process):
        self.process, self._world = process, process.world

    async def read(self, sql, *args):
        await self.process.contact()
        return await self._world.disk.read(sql, *args)

    scan = read

    async def transact(self, work):
        process, world = self.process, self._world
        await asyncio.sleep(world.chance.choice([0, 0.001, 0.02]))
        await process.suffer()
        if world.strikes("full disk"):
            world.disk_full_until = world.clock.now() + world.chance.uniform(0, 3)
        if world.clock.now() < world.disk_full_until:
            raise StoreUnavailable("the disk is full")
        with world.promises.only_owners_append(process.engine.worker.id):
            result = await world.disk.transact(work)
        await asyncio.sleep(world.chance.choice([0, 0.001, 0.02]))
        await process.suffer()
        if world.strikes("lost reply"):
            raise StoreUnavailable("the commit's reply was lost")
        return result


class Presence:
    def __init__(self, world):
        self._world = world

    async def is_alive(self, worker, lease_s):
        process = next(each for each in self._world.processes if each.engine.worker.id == worker)
        lapsed = process.frozen_at is not None and self._world.clock.now() - process.frozen_at > lease_s
        return not (process.is_dead or lapsed)

    async def may_go_on(self, worker):
        """As on PostgreSQL, where a frozen worker looks dead."""
        return await self.is_alive(worker, SETTINGS.lease_s)


class NoHeartbeat:
    """The real one is a thread on the real clock. Here `Presence` knows whose lease has lapsed."""

    def __init__(self, *_):
        pass

    def tick(self):
        pass

    async def start(self):
        pass

    stop = start
