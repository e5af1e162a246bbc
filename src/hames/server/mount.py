"""The HTTP API and the console, as an ASGI application inside another one."""

from collections.abc import Callable
from urllib.parse import quote

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from hames.errors import StoreUnavailable
from hames.runtime.engine import Engine
from hames.server.http import application
from hames.server.problems import answer_error
from hames.server.state import ServerState

_OF_THE_REQUEST = ("type", "asgi", "http_version", "method", "scheme", "query_string", "headers", "client", "server")


class Mounted:
    """It may be made before its runtime is opened, and answers 503 whenever that is closed."""

    def __init__(self, open_engine: Callable[[], Engine | None]) -> None:
        self._open_engine = open_engine
        self._served: tuple[ServerState, ASGIApp] | None = None

    def close(self) -> None:
        """End the open streams, and the requests that wait."""
        if self._served:
            self._served[0].closing, self._served = True, None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        scope = _without_prefix(scope)
        if (engine := self._open_engine()) is None:
            closed = StoreUnavailable("the runtime is not open; open it in the application's lifespan")
            await (await answer_error(Request(scope), closed))(scope, receive, send)
            return
        if self._served is None:
            state = ServerState(engine, is_mounted=True)
            self._served = state, application(state)
        await self._served[1](scope, receive, send)


def _without_prefix(scope: Scope) -> Scope:
    """The request as a server of its own would get it, so that the auth middleware judges the path that is routed."""
    prefix, path = scope.get("root_path", "").rstrip("/"), scope["path"]
    depth = prefix.count("/") if f"{path}/".startswith(f"{prefix}/") else 0
    raw_path = b"/" + b"/".join((scope.get("raw_path") or quote(path).encode()).split(b"/")[depth + 1 :])
    inner = {key: scope[key] for key in _OF_THE_REQUEST if key in scope}
    return inner | {"raw_path": raw_path, "path": raw_path.decode("latin-1"), "root_path": "", "prefix": prefix}
