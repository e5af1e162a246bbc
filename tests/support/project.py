"""A project folder, used as its author would: through files, the command line and an engine."""

import json
import os
import subprocess
import sys
import textwrap

from hames.runtime.engine import LOCAL, Engine
from hames.testing import MovableClock
from support.settling import settle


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
            engine = Engine(self.folder, clock=self.clock, models=self.models, objects=self.objects)
            engine.shutdown_grace_s = 0
            self._engine = await engine.__aenter__()
        return self._engine

    async def restart(self):
        """Close the engine. The next use opens another, on the files as they are by then."""
        if engine := self._engine:
            self._engine = None
            await engine.__aexit__()

    async def start(self, name, params=None, **options):
        """Returns the run's id."""
        return (await (await self.engine()).start(name, params, **options)).id

    async def run(self, name, params=None, **options):
        """The run, once it has ended or parked."""
        return await self.settle(await self.start(name, params, **options))

    async def record(self, run):
        """`run` is an id, or a run as `settle` gives it."""
        return await (await self.engine()).control.find(LOCAL.tenant, run if isinstance(run, str) else run["id"])

    async def settle(self, run):
        engine = await self.engine()
        return await settle(engine.control, engine.worker, self.clock, await self.record(run))

    async def events(self, run, kind=None):
        events = await (await self.engine()).control.events(await self.record(run))
        return [event for event in events if kind in (None, event.kind)]

    async def signal(self, run, name, data=None):
        return await self._steer(run, "signal", name, data, LOCAL)

    async def approve(self, run, wait=None, approved=True):
        return await self._steer(run, "approve", wait, approved, LOCAL)

    async def resolve(self, run, resolution, output=None, wait=None):
        return await self._steer(run, "resolve", wait, resolution, LOCAL, output)

    async def cancel(self, run, force=False):
        return await self._steer(run, "cancel", LOCAL, force=force)

    async def retry(self, run):
        return await self._steer(run, "retry", LOCAL)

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
        await getattr((await self.engine()).control, action)(await self.record(run), *args, **options)
        return await self.settle(run)
