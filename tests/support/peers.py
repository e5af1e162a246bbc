"""A project for other agents to call, and a web server for any ASGI application."""

import asyncio
import contextlib
import socket

import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount

from hames.runs.recordings import replay_tree
from hames.server.mount import Mounted
from hames.testing import ScriptedModel
from support.project import TestProject

ROLES = """
[roles.member]
permissions = ["run:*"]
[roles.approver]
permissions = ["run:*", "runs:approve"]
[roles.app]
permissions = ["run:*", "users:act"]
[roles.greeter]
permissions = ["run:greet"]
"""


def billing_files(site):
    """Each refund is a request to the site."""
    site.routes["/refund"] = {"refunded": True}
    return {
        "hames.toml": ROLES,
        "tools/refund.yaml": f"{{name: refund, endpoint: '{site.url}/refund', effect: once, approval: true}}",
        "agents/billing.yaml": """
            agent: {name: billing, description: Refunds, instructions: Help., tools: [refund], builtins: [ask_user]}
        """,
        "workflows/greet.yaml": """
            dag:
              name: greet
              params: {type: object, required: [who], properties: {who: {type: string}, times: {type: integer}}}
              output: {text: "Hello {{ params.who }}", times: "{{ params.times | default(1) }}", by: "{{ run.user }}"}
            tasks: [{name: nothing, type: value, value: 1}]
        """,
        "workflows/copy.yaml": """
            dag: {name: copy, output: "{{ params.file }}"}
            tasks: [{name: nothing, type: value, value: 1}]
        """,
        "workflows/parcels.yaml": """
            dag: {name: parcels, output: ["{{ first }}", "{{ second }}"]}
            tasks:
              - {name: first, type: wait, signal: parcel}
              - {name: second, type: wait, signal: parcel, depends_on: [first]}
        """,
    }


def next_move(messages):
    """Text, or a tool's name and arguments."""
    last = messages[-1]
    prompt = [each["content"] for each in messages if each["role"] == "user"][-1]
    if last["role"] == "tool":
        return ("ask_user", {"question": "Which one?"}) if last["content"] == "another" else f"Done: {last['content']}"
    if prompt.startswith("refund "):
        return "refund", {"order": prompt.removeprefix("refund ")}
    if prompt == "ask":
        return "ask_user", {"question": "Which order?"}
    return f"You said: {' | '.join(each['content'] for each in messages if each['role'] == 'user')}"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class _Server(uvicorn.Server):
    capture_signals = contextlib.nullcontext


@contextlib.asynccontextmanager
async def serve(app, port=0, lifespan="off"):
    """Gives the URL."""
    server = _Server(uvicorn.Config(app, "127.0.0.1", port, lifespan=lifespan, log_config=None, access_log=False))
    task = asyncio.create_task(server.serve())
    while not (server.started or task.done()):
        await asyncio.sleep(0.005)
    try:
        yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    finally:
        server.should_exit = True
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        await task


class Billing:
    """The project, mounted under a prefix in an application. It can go away and come back at the same address."""

    def __init__(self, folder, site):
        self.project, self.site, self._port = TestProject(folder), site, free_port()
        self.project.write(billing_files(site))
        self.project.models["default"] = ScriptedModel(self._reply)
        self.url = f"http://127.0.0.1:{self._port}/hames"
        self._opened = contextlib.AsyncExitStack()

    async def __aenter__(self):
        self.engine = await self.project.engine()
        self.engine.worker.take_all_runs()
        self._opened.push_async_callback(self.project.restart)
        self.mounted = Mounted(lambda: self.engine)
        app = Starlette(routes=[Mount("/hames", self.mounted)])
        await self._opened.enter_async_context(serve(app, self._port))
        self._opened.callback(self.mounted.close)
        return self

    async def __aexit__(self, *_):
        await self._opened.aclose()

    async def key(self, user, *roles, tenant="default"):
        return await self.engine.store.keys.create(tenant, user, roles)

    async def tasks(self):
        return await (await self.project.runs()).newest(100)

    @property
    def refunds(self):
        return [request.json["order"] for request in self.site.at("/refund")]

    @staticmethod
    def _reply(request):
        move = next_move(request.messages)
        return move if isinstance(move, str) else ScriptedModel.call(move[0], **move[1])


async def replayed(project, run):
    [replay] = await replay_tree(await project.engine(), await project.record(run))
    return replay
