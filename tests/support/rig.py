"""Runs bare programs, async functions of a Scope, on a real store and worker."""

import random

from hames.dispatch.control import Control
from hames.dispatch.programs import Caller, NewRun, Program
from hames.dispatch.worker import Worker
from hames.journal.secrets import Secrets
from hames.kernel.host import Host
from hames.kernel.steps import Step
from hames.store.store import open_store
from hames.testing import MovableClock
from support.settling import settle

ME = Caller()


class Rig:
    def __init__(self, folder, url="sqlite:///hames.db", clock=None, settings=None):
        self.folder, self.url, self.settings = folder, url, settings
        self.clock = clock or MovableClock()
        self.bodies = {}
        self.secrets = Secrets()

    async def __aenter__(self):
        self.store = await open_store(self.url, self.folder, self.clock)
        self.host = Host(self.store, self.clock, random.Random())
        self.worker = Worker(self.host, self, self.settings)
        self.control = Control(self.host, self.worker, self)
        await self.worker.start()
        return self

    async def __aexit__(self, *_):
        await self.worker.stop(grace_s=0)
        await self.store.close()
        self.host.close()

    async def restart(self):
        await self.__aexit__()
        await self.__aenter__()

    async def load(self, run):
        return Program(self.bodies[run.name], self.secrets)

    def python_names(self):
        return list(self.bodies)

    async def secrets_of(self, run):
        return self.secrets

    async def output_schema(self, run, tool):
        return None

    async def start(self, body, *, name=None, params=None, **fields):
        name = name or f"program{len(self.bodies)}"
        self.bodies[name] = body
        return await self.control.start(NewRun(name, "python", "", {"params": params or {}}, **fields))

    async def run(self, body, **fields):
        """Start a program, and give the run once it has ended or parked."""
        return await self.settle((await self.start(body, **fields)).id)

    async def record(self, run):
        """`run` is an id, or a run as `settle` gives it."""
        return await self.control.find(ME.tenant, run if isinstance(run, str) else run["id"])

    async def settle(self, run):
        return await settle(self.control, self.worker, self.clock, await self.record(run))

    async def events(self, run, kind=None):
        return [event for event in await self.control.events(await self.record(run)) if kind in (None, event.kind)]

    async def signal(self, run, name, data=None):
        await self.control.signal(await self.record(run), name, data, ME)
        return await self.settle(run)

    async def approve(self, run, wait=None, approved=True):
        await self.control.approve(await self.record(run), wait, approved, ME)
        return await self.settle(run)

    async def resolve(self, run, resolution, output=None, wait=None):
        await self.control.resolve(await self.record(run), wait, resolution, ME, output)
        return await self.settle(run)

    async def cancel(self, run, force=False):
        await self.control.cancel(await self.record(run), ME, force=force)
        return await self.settle(run)

    async def retry(self, run):
        await self.control.retry(await self.record(run), ME)
        return await self.settle(run)


def call(function, *args, **fields):
    """A step that calls a function, sync or async."""
    return Step("function", {"args": list(args)}, lambda attempt: attempt.call(function, *args), **fields)
