import asyncio
import json
import socket
from dataclasses import dataclass

import pytest
from aiohttp import web

from hames.definitions.project import load_project
from hames.definitions.settings import load_settings
from hames.dispatch.programs import Caller
from hames.journal.secrets import Secrets
from hames.tools.hooks import Hook
from hames.tools.hub import ToolHub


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
        return hub, hub.gate(project, self.python, self.hooks, await hub.discover(project))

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


@dataclass
class Received:
    method: str
    target: str
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Site:
    """A loopback server. A route is a JSON value, a status, or a response, or a function that gives one."""

    def __init__(self):
        self.routes, self.received = {}, []

    async def __aenter__(self):
        self._runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.port = self._runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    def at(self, path):
        return [request for request in self.received if request.target.partition("?")[0] == path]

    @staticmethod
    def drop(request):
        request.transport.close()
        return 200

    @staticmethod
    async def hang(_):
        await asyncio.Event().wait()

    @staticmethod
    def in_turn(*replies):
        """The last one repeats."""
        left = list(replies)
        return lambda _: left.pop(0) if len(left) > 1 else left[0]

    async def _handle(self, request):
        self.received.append(Received(request.method, request.raw_path, request.headers, await request.read()))
        reply = self.routes.get(request.path, self.routes.get("*", 404))
        while callable(reply) or asyncio.iscoroutine(reply):
            reply = reply(request) if callable(reply) else await reply
        if isinstance(reply, web.StreamResponse):
            return reply
        return web.Response(status=reply) if isinstance(reply, int) else web.json_response(reply)


@pytest.fixture
async def desk(rig, tmp_path):
    desk = Desk(rig, tmp_path)
    yield desk
    for hub in desk.hubs:
        await hub.close()


@pytest.fixture
async def site():
    async with Site() as opened:
        yield opened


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


@pytest.fixture
def until():
    async def until(condition):
        async with asyncio.timeout(60):
            while not condition():
                await asyncio.sleep(0.005)

    return until
