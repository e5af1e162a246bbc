"""The API that an application embeds, through public names alone."""

import asyncio
import contextlib
import functools
from urllib.parse import quote

import pytest
import uvicorn
from fastapi import FastAPI

import hames
from hames.server.supervisor import listen

ROLES = """
    [roles.customer]
    permissions = ["run:*", "tools:call"]
    [roles.reader]
    permissions = ["runs:read"]
"""


@pytest.fixture
def open_runtime(project, store_url):
    project.write({"hames.toml": f'    store = "{store_url}"' + ROLES})
    return functools.partial(hames.Runtime, project.folder)


@pytest.fixture
def new_key(project):
    def new_key(user, role):
        return project.cli("keys", "create", "--user", user, "--role", role, check=True).stdout.strip()

    return new_key


@pytest.fixture
def serving(until):
    """Serves an application that has the runtime mounted under a prefix, and gives the URL of that prefix."""

    @contextlib.asynccontextmanager
    async def serving(runtime, prefix="/my app/hames"):
        app, listener = FastAPI(), listen("127.0.0.1", 0)
        app.mount(prefix, runtime.asgi())
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none"))
        url, task = (
            f"http://127.0.0.1:{listener.getsockname()[1]}{quote(prefix)}",
            asyncio.create_task(server.serve([listener])),
        )
        await until(lambda: server.started)
        try:
            yield url
        finally:
            server.should_exit = server.force_exit = True
            await task

    return serving


@pytest.fixture(params=["embedded", "client"])
async def sessions(request, open_runtime, serving):
    """`await sessions(*objects)` opens a runtime, and gives a function from a user and roles to their `Session`."""
    async with contextlib.AsyncExitStack() as opened:

        async def sessions(*objects, **options):
            runtime = await opened.enter_async_context(open_runtime(include=objects, **options))
            if request.param == "embedded":
                return runtime.acting_as
            url = await opened.enter_async_context(serving(runtime))
            key = await runtime._engine.store.keys.create("default", "app", ["admin"])
            return (await opened.enter_async_context(hames.Client(url, key))).acting_as

        yield sessions
