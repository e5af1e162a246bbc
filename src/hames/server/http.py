"""Serves the application with uvicorn, on the process's own event loop."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Callable, Generator

import uvicorn

from hames.server.app import create_app
from hames.server.request_ids import with_request_ids
from hames.server.state import ServerState

# Longer than clients and proxies keep an idle connection, so that none posts on one that is being closed.
KEEP_ALIVE_S = 75
LAST_ANSWERS_S = 2
# uvloop accepts one connection for each socket in a turn of the loop, so under load newcomers would wait for seconds.
ACCEPTS_A_TURN = 32


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        """The process handles signals: runs must drain before requests are cut off."""
        yield


@contextlib.asynccontextmanager
async def serving(state: ServerState, listener: socket.socket) -> AsyncIterator[Callable[[], None]]:
    """Gives a function that stops new requests. Those that are open get their answers as the block ends."""
    config = uvicorn.Config(
        with_request_ids(create_app(state)),
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_S,
    )
    server = _Server(config)
    # dup() applies this mode to the socket of every process, and one that met a blocking socket would hang in accept().
    listener.setblocking(False)
    sockets = [listener, *(listener.dup() for _ in range(ACCEPTS_A_TURN - 1))]
    task = asyncio.create_task(server.serve(sockets))

    def stop_accepting() -> None:
        server.should_exit = True

    try:
        yield stop_accepting
    finally:
        stop_accepting()
        state.closing = True
        await asyncio.wait([task], timeout=LAST_ANSWERS_S)
        for connection in list(server.server_state.connections):  # of clients that do not read
            connection.transport.abort()
        for request in list(server.server_state.tasks):
            request.cancel()
        await task
