"""The HTTP server of a transcription, speech or embedding model, which has a single route."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from hames.embedded.job import Report
from hames.errors import HamesError

if TYPE_CHECKING:
    from aiohttp import web

HOST = "127.0.0.1"
_MAX_REQUEST_BYTES = 256 * 2**20


def secret_prefix() -> str:
    """Return an unguessable path prefix, because other local users and browser pages can reach the port."""
    return f"/{secrets.token_hex(16)}"


def serve_route(path: str, answer: Callable[["web.Request"], Awaitable["web.Response"]], announce: Report) -> None:
    """Serve until the process ends. `answer` may block, so that requests run one at a time on the CPU."""
    from aiohttp import web

    async def handle(request: web.Request) -> web.Response:
        try:
            return await answer(request)
        except (HamesError, ValueError) as error:
            return web.json_response({"error": {"message": str(error)}}, status=400)

    async def listen() -> None:
        base = f"{secret_prefix()}/v1"
        app = web.Application(client_max_size=_MAX_REQUEST_BYTES)
        app.router.add_post(base + path, handle)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        await runner.setup()
        await web.TCPSite(runner, HOST, 0).start()
        announce(f"http://{HOST}:{runner.addresses[0][1]}{base}")
        await asyncio.Event().wait()

    asyncio.run(listen())
