"""Serves the application with uvicorn on the process's own event loop, and gives each request an id."""

import asyncio
import contextlib
import logging
import re
import secrets
import socket
from collections.abc import AsyncIterator, Callable, Generator

import uvicorn
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hames.server.app import create_app
from hames.server.protocols.ai_sdk import STREAM_HEADER
from hames.server.state import ServerState
from hames.telemetry.logs import current_request_id

# This outlasts the idle timeouts of clients and proxies, so that none posts on a connection that is being closed.
KEEP_ALIVE_S = 75
LAST_RESPONSES_S = 2
# uvloop accepts one connection per socket in each turn of the loop. With one socket, new clients would wait for
# seconds under load, so the listener is duplicated.
ACCEPTS_PER_TURN = 32
REQUEST_ID_HEADER = "x-request-id"
_READ_BY_PAGES = (REQUEST_ID_HEADER, STREAM_HEADER, "retry-after", "content-disposition")
_VALID_REQUEST_ID = re.compile(r"[A-Za-z0-9._:=-]{1,128}")

log = logging.getLogger("hames.server")


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        """Leave signals to the process, because runs must drain before requests are cut off."""
        yield


@contextlib.asynccontextmanager
async def serving(state: ServerState, listener: socket.socket) -> AsyncIterator[Callable[[], None]]:
    """Serve HTTP, and yield a function that stops new requests. Open requests are answered when the block ends."""
    config = uvicorn.Config(
        application(state),
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_S,
    )
    server = _Server(config)
    state.engine.notifier.set_address(*listener.getsockname()[:2])
    # dup() applies this mode to every process that shares the socket, and a blocking socket would hang in accept().
    listener.setblocking(False)
    sockets = [listener, *(listener.dup() for _ in range(ACCEPTS_PER_TURN - 1))]
    task = asyncio.create_task(server.serve(sockets))

    def stop_accepting() -> None:
        server.should_exit = True

    try:
        yield stop_accepting
    finally:
        stop_accepting()
        state.closing = True
        await asyncio.wait([task], timeout=LAST_RESPONSES_S)
        for connection in list(server.server_state.connections):  # These clients are not reading their responses.
            connection.transport.abort()
        for request in list(server.server_state.tasks):
            request.cancel()
        await task


def application(state: ServerState) -> ASGIApp:
    """CORS wraps all else, since a preflight has no key, and a page must be able to read any error."""
    app = _with_request_ids(create_app(state))
    if not (origins := state.engine.settings.server.cors_origins):
        return app
    return CORSMiddleware(app, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=_READ_BY_PAGES)


def _with_request_ids(app: ASGIApp) -> ASGIApp:
    """Give each request an id, which appears in its response, its log lines and the runs that it starts.

    This wraps the whole application, so that the response to a crash has the id too.
    """

    async def app_with_ids(scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get(REQUEST_ID_HEADER, "")
        id = given if _VALID_REQUEST_ID.fullmatch(given) else secrets.token_hex(8)
        current_request_id.set(id)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (REQUEST_ID_HEADER.encode(), id.encode())]
                log.debug("%s %r: %d", scope["method"], scope["path"], message["status"])
            await send(message)

        await app(scope, receive, send_with_id)

    return app_with_ids
