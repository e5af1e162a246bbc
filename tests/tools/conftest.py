import json
import socket

import pytest

from hames.definitions.loading.project import load_project
from hames.definitions.settings import load_settings
from hames.journal.secrets import Secrets
from hames.runs.caller import Caller
from hames.tools.gate import Gate
from hames.tools.hooks import Hook
from hames.tools.hub import ToolHub
from support.site import Site


class Desk:
    """A gate over real tool files, on a real store and worker."""

    def __init__(self, rig, folder):
        self.rig, self.folder, self.hubs = rig, folder, []

    def write(self, path, text):
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / path).write_text(text)

    async def open(self, *tools, settings=""):
        """Each of `tools` is a tool's file as a dict, a Python tool or a hook."""
        self.write("hames.toml", settings)
        for index, tool in enumerate(tool for tool in tools if isinstance(tool, dict)):
            self.write(f"tools/{index}.yaml", json.dumps(tool))
        self.python = [tool for tool in tools if not isinstance(tool, dict | Hook)]
        self.hooks = [tool for tool in tools if isinstance(tool, Hook)]
        self.hub, self.gate = await self.another_process()

    async def another_process(self):
        settings = load_settings(self.folder)
        project = load_project(self.folder, settings)
        self.rig.secrets = Secrets(project.secrets)
        hub = ToolHub(self.rig.host, settings, self.folder)
        self.hubs.append(hub)
        return hub, Gate.of(hub, project, self.python, self.hooks, await hub.discover(project))

    def calling(self, ref, args=None, **options):
        async def body(scope):
            result = await self.gate.call(scope, "call", ref, {} if args is None else args, **options)
            return {"output": result.output, "display": result.display, "degraded": result.degraded}

        return body

    async def call(self, ref, args=None, caller=None, **options):
        return await self.rig.run(self.calling(ref, args, **options), caller=caller or Caller())

    async def output(self, ref, args=None, **options):
        run = await self.call(ref, args, **options)
        assert run["status"] == "succeeded", (run["error"], run["waits"])
        return run["output"]["output"]

    async def error(self, ref, args=None, **options):
        run = await self.call(ref, args, **options)
        assert run["status"] == "failed", run
        return run["error"]

    async def get(self, url, **options):
        return await self.rig.run(lambda scope: self.gate.http_get(scope, "get", url, **options))


@pytest.fixture
async def desk(rig, tmp_path):
    desk = Desk(rig, tmp_path)
    yield desk
    for hub in desk.hubs:
        await hub.close()


@pytest.fixture
async def other_site():
    async with Site() as opened:
        yield opened


@pytest.fixture
def closed_port():
    """Bound and not listening, so it is ours and refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]
