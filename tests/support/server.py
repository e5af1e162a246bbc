"""The HTTP API of a test project on loopback: in this process, or as `hames serve` in one of its own."""

import asyncio
import contextlib
import json
import os
import re
import subprocess

import httpx2

from hames.server.http import serving
from hames.server.state import ServerState
from hames.server.supervisor import listen


class Client(httpx2.AsyncClient):
    """Paths start at the server's root. `key` may be None."""

    def __init__(self, url, key, headers=None):
        authorization = {"Authorization": f"Bearer {key}"} if key else {}
        limits = httpx2.Limits(max_connections=None)
        super().__init__(
            base_url=url,
            headers=authorization | (headers or {}),
            timeout=60,
            limits=limits,
            trust_env=False,
            verify=False,
        )
        self.key = key

    async def ok(self, method, path, body=None, **params):
        response = await self.request(method, path, json=body, params=params)
        assert response.status_code == 200, response.text
        return response.json()

    async def start(self, name, params=None, *, wait=60, **fields):
        return await self.ok("POST", "/v1/runs", {"name": name, "params": params, **fields}, wait=wait)

    async def settle(self, run):
        return await self.ok("GET", f"/v1/runs/{run['id']}", wait=60)

    @contextlib.asynccontextmanager
    async def events(self, run, after=None):
        """Gives an async iterator of {id, event, data}."""
        headers = {} if after is None else {"Last-Event-ID": str(after)}
        async with self.stream("GET", f"/v1/runs/{run['id']}/events", headers=headers) as response:
            assert response.status_code == 200
            async with contextlib.aclosing(_parse_events(response)) as events:
                yield events


async def _parse_events(response):
    fields = {}
    async for line in response.aiter_lines():
        if line:
            name, _, fields[name] = line.partition(": ")
        elif "data" in fields:
            yield {
                "id": int(fields["id"]) if "id" in fields else None,
                "event": fields["event"],
                "data": json.loads(fields["data"]),
            }
            fields = {}


class Served:
    """`async with Served(project) as server`. It advances runs; background tasks are the test's to start."""

    def __init__(self, project, port=0):
        self.project = project
        self._port = port
        self._opened = contextlib.AsyncExitStack()

    async def __aenter__(self):
        self.engine = await self.project.engine()
        self.node = ServerState(self.engine)
        await self.engine.catalog()
        self.engine.store.notifications.always_watched = True
        self.engine.worker.take_all_runs()
        listener = listen("127.0.0.1", self._port)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        await self._opened.enter_async_context(serving(self.node, listener))
        return self

    async def __aexit__(self, *_):
        await self._opened.aclose()

    async def client(self, user="admin", *roles, tenant="default", headers=None):
        """With a new key. The user `admin` has that role."""
        key = await self.engine.store.keys.create(tenant, user, roles or ["admin"] * (user == "admin"))
        return await self.client_with(key, headers)

    async def client_with(self, key, headers=None):
        return await self._opened.enter_async_context(Client(self.url, key, headers))


@contextlib.asynccontextmanager
async def hames_process(project, *args):
    """`hames serve` or `hames worker`, once it is ready. It has `.url` and `.key`, if it printed them."""
    with (project.folder / "process.log").open("ab") as log:
        process = subprocess.Popen(
            project.command(*args), cwd=project.folder, stdout=subprocess.PIPE, stderr=log, start_new_session=True
        )
    try:
        process.banner = await asyncio.to_thread(_banner, process)
        assert process.banner, (project.folder / "process.log").read_text()
        process.url, process.key = (_found(each, process.banner) for each in (r"http://[\d.:]+", r"hames_\w+"))
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, 9)
        process.wait()
        process.stdout.close()


def _banner(process):
    """Unbuffered, print writes its text and the last line break apart."""
    text = b""
    while not text.endswith(b"\n") and (more := os.read(process.stdout.fileno(), 4096)):
        text += more
    return text.decode()


def _found(pattern, text):
    return next(iter(re.findall(pattern, text)), None)
