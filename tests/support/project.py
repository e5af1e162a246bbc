"""A project folder, used as its author would: through files, the command line and an engine."""

import json
import os
import subprocess
import sys
import textwrap

from hames.definitions.settings import load_settings
from hames.dispatch.worker import WorkerSettings
from hames.runs.caller import LOCAL, local_caller
from hames.runs.service import RunService
from hames.runs.views import whole_events
from hames.runtime.engine import Engine
from hames.testing import MovableClock
from support.settling import until_parked


class TestProject:
    """The engine opens on first use. Set `models` (entry name to ScriptedModel) and `objects` before that."""

    __test__ = False

    def __init__(self, folder):
        self.folder = folder
        self.clock = MovableClock()
        self.models = {}
        self.objects = []
        self._engine = None

    def write(self, files):
        for path, text in files.items():
            file = self.folder / path
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())

    async def engine(self):
        if self._engine is None:
            limits = (settings := load_settings(self.folder)).server
            worker = WorkerSettings(limits.max_runs, limits.max_runs_per_tenant, shutdown_grace_s=0)
            given = {"clock": self.clock, "models": self.models, "objects": self.objects}
            engine = Engine(self.folder, settings=settings, worker_settings=worker, **given)
            self._engine = await engine.__aenter__()
        return self._engine

    async def restart(self):
        """Close the engine. The next use opens another, on the files as they are by then."""
        if engine := self._engine:
            self._engine = None
            await engine.__aexit__()

    async def caller(self, user, roles=None):
        return local_caller((await self.engine()).settings, user, roles)

    async def runs(self, caller=LOCAL):
        return RunService(await self.engine(), caller)

    async def start(self, name, params=None, caller=LOCAL, **options):
        """Returns the run's id."""
        return (await (await self.runs(caller)).start(name, params, **options)).id

    async def run(self, name, params=None, **options):
        """The run, once it has ended or parked."""
        return await self.settle(await self.start(name, params, **options))

    async def record(self, run):
        """`run` is an id, or a run as `settle` gives it."""
        return await (await self.engine()).store.runs.get(LOCAL.tenant, run if isinstance(run, str) else run["id"])

    async def settle(self, run):
        return await until_parked(await self.engine(), await self.record(run))

    async def events(self, run, kind=None):
        events = await whole_events((await self.engine()).store, await self.record(run))
        return [event for event in events if kind in (None, event.kind)]

    async def signal(self, run, name, data=None):
        return await self._steer(run, "signal", name, data)

    async def approve(self, run, wait=None, approved=True):
        return await self._steer(run, "approve", wait, approved)

    async def resolve(self, run, resolution, output=None, wait=None):
        return await self._steer(run, "resolve", wait, resolution, output)

    async def cancel(self, run, force=False):
        return await self._steer(run, "cancel", force=force)

    async def retry(self, run):
        return await self._steer(run, "retry")

    def command(self, *args):
        return [sys.executable, "-m", "hames", *map(str, args)]

    def cli(self, *args, env=None, **options):
        """Run `hames` in a process of its own. With --json, the result has `.json` too."""
        options = {"cwd": self.folder, "capture_output": True, "text": True, "timeout": 100} | options
        done = subprocess.run(self.command(*args), env=os.environ | (env or {}), **options)
        if "--json" in args and done.stdout:
            done.json = json.loads(done.stdout)
        return done

    async def _steer(self, run, action, *args, **options):
        await getattr(await self.runs(), action)((await self.record(run)).id, *args, **options)
        return await self.settle(run)
