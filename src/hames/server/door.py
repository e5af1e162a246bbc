"""What every request passes before its route. A route under /v1 cannot be left open by mistake, and no body is read
for a caller without a key."""

import re
from urllib.parse import unquote

from fastapi import Request
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hames.errors import HamesError, UsageError
from hames.server.access import Access, authenticate
from hames.server.node import Node
from hames.server.problems import answer_error

UPLOADS = "/v1/files"
SYNC = "/v1/sync"
_GUARDED = re.compile(r"/(v1|mcp)(/|$)")


def is_guarded(path: str) -> bool:
    return bool(_GUARDED.match(path))


class Door:
    def __init__(self, app: ASGIApp, node: Node) -> None:
        self._app = app
        self._node = node

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["path"] = _keeping_escaped_slashes(scope["raw_path"])
        request, limits = Request(scope), self._node.engine.settings.server
        is_upload = scope["path"] == UPLOADS
        larger_limits = {UPLOADS: limits.max_upload_bytes, SYNC: limits.max_sync_bytes}
        try:
            if is_guarded(scope["path"]):
                request.state.access = await self._authenticate(request)
            receive = _limited(request, receive, larger_limits.get(scope["path"], limits.max_body_bytes))
        except (HamesError, HTTPException) as error:
            await (await answer_error(request, error))(scope, receive, send)
            return
        if request.headers.get("content-type", "").startswith("application/x-www-form") and not is_upload:
            MutableHeaders(scope=scope)["content-type"] = "application/json"  # what `curl -d` means by it
        await self._app(scope, receive, send)

    async def _authenticate(self, request: Request) -> Access:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        roles = header_text(request.headers.get("hames-roles"))
        return await authenticate(
            self._node.engine,
            self._node.pressure,
            key.strip() if scheme.lower() == "bearer" else "",
            header_text(request.headers.get("hames-user")),
            None if roles is None else roles.replace(",", " ").split(),
        )


def header_text(value: str | None) -> str | None:
    """A name in a header is UTF-8, percent-encoded where the client allows only ASCII."""
    try:
        return value and unquote(value.encode("latin-1"), errors="strict")
    except UnicodeError as error:
        raise UsageError("a header that holds a name must be UTF-8") from error


def _keeping_escaped_slashes(raw_path: bytes) -> str:
    """Ids and names may hold a slash. Routes see %2F and %25 as they came, and `Segment` decodes them."""
    return "/".join(unquote(part).replace("%", "%25").replace("/", "%2F") for part in raw_path.split(b"/"))


def _limited(request: Request, receive: Receive, limit_bytes: int) -> Receive:
    too_large = HTTPException(413, f"the body is over the limit of {limit_bytes:,} bytes")
    if int(request.headers.get("content-length", 0)) > limit_bytes:
        raise too_large
    received = 0

    async def counting() -> Message:
        nonlocal received
        message = await receive()
        received += len(message.get("body", b""))
        if received > limit_bytes:
            raise too_large
        return message

    return counting
