"""Runs bare programs, async functions of a Scope, on a real store and worker."""

import random

from hames.dispatch.worker import Worker
from hames.journal.secrets import Secrets
from hames.kernel.execution import Program
from hames.kernel.host import Host
from hames.kernel.steps import Step
from hames.runs.caller import Caller
from hames.runs.service import RunService
from hames.runs.starting import NewRun, create_run
from hames.runs.views import whole_events
from hames.store.store import open_store
from hames.testing import MovableClock
from support.settling import until_parked

ME = Caller()


class Rig:
    """It has as much of an `Engine` as the run service needs to steer runs."""

    def __init__(self, folder, url="sqlite:///hames.db", clock=None, settings=None):
        self.folder, self.url, self.settings = folder, url, settings
        self.clock = clock or MovableClock()
        self.bodies = {}
        self.secrets = Secrets()
        self.grants = []
        self.programs = self

    async def __aenter__(self):
        self.store = await open_store(self.url, self.folder, self.clock)
        self.host = Host(self.store, self.clock, random.Random())
        self.worker = Worker(self.host, self, self.settings)
        self.runs = RunService(self, ME)
        await self.worker.start()
        return self

    async def __aexit__(self, *_):
        await self.worker.stop(grace_s=0)
        await self.store.close()
        self.host.close()

    async def restart(self):
        await self.__aexit__()
        await self.__aenter__()

    async def load(self, run, started, bound, *, has_code):
        return Program(self.bodies[run.name] if has_code else None, self.secrets, self.grants)

    def has_deps(self):
        return False

    def python_names(self):
        return list(self.bodies)

    async def secrets_of(self, run):
        return self.secrets

    async def output_schema(self, run, tool):
        return None

    async def start(self, body, *, name=None, params=None, **fields):
        name = name or f"program{len(self.bodies)}"
        self.bodies[name] = body
        return await create_run(self, NewRun(name, "python", "", {"params": params or {}}, **fields))

    async def run(self, body, **fields):
        """Start a program, and give the run once it has ended or parked."""
        return await self.settle((await self.start(body, **fields)).id)

    async def record(self, run):
        """`run` is an id, or a run as `settle` gives it."""
        return await self.store.runs.get(ME.tenant, run if isinstance(run, str) else run["id"])

    async def settle(self, run):
        return await until_parked(self, await self.record(run))

    async def events(self, run, kind=None):
        return [event for event in await whole_events(self.store, await self.record(run)) if kind in (None, event.kind)]

    async def signal(self, run, name, data=None):
        await self.runs.signal((await self.record(run)).id, name, data)
        return await self.settle(run)

    async def approve(self, run, wait=None, approved=True):
        await self.runs.approve((await self.record(run)).id, wait, approved)
        return await self.settle(run)

    async def resolve(self, run, resolution, output=None, wait=None):
        await self.runs.resolve((await self.record(run)).id, wait, resolution, output)
        return await self.settle(run)

    async def cancel(self, run, force=False):
        await self.runs.cancel((await self.record(run)).id, force=force)
        return await self.settle(run)

    async def retry(self, run):
        await self.runs.retry((await self.record(run)).id)
        return await self.settle(run)


def call(function, *args, **fields):
    """A step that calls a function, sync or async."""
    return Step("function", {"args": list(args)}, lambda attempt: attempt.call(function, *args), **fields)
