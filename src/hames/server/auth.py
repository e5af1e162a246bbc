"""The auth middleware, which checks a request's key and limits the size of its body before any route runs.

So no route under /v1, /mcp or /a2a can be left open by mistake, and none reads a body for a caller without a key. The
one exception is the route of webhooks, which checks the sender's signature instead.
"""

import asyncio
import re
from urllib.parse import unquote

from fastapi import Request
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hames.errors import Forbidden, HamesError, StoreUnavailable, Unauthorized, UsageError
from hames.runs import minted
from hames.runs.caller import Caller, key_holder
from hames.server.problems import answer_error
from hames.server.redaction import sending_redacted
from hames.server.state import ServerState
from hames.store.commits import PATIENCE_S
from hames.telemetry.logs import current_request_id
from hames.telemetry.trace_context import note_traceparent

UPLOADS = "/v1/files"
SYNC = "/v1/sync"
_UPLOAD = re.compile(rf"{UPLOADS}|/v1/threads/[^/]+/files/.+")
WEBHOOKS = "/v1/webhooks"
_GUARDED = re.compile(r"/(v1|mcp|a2a)(/|$)")
_SIGNED = re.compile(rf"{WEBHOOKS}/[^/]+")
_GIVES_RUNS = re.compile(r"/v1/(waits|runs(/.*)?)")
_WITH_FILES = re.compile(r"/v1/(chat/completions|(ag-ui|ai-sdk)/[^/]+)")  # Their JSON may hold files.
# A minted key is in its user's own hands, so it reaches only what a page needs. A journal would show them the prompts
# and what hooks have redacted, and an import or a fork would let them write the agent's side of a conversation.
_FOR_PAGES = re.compile(
    r"(GET|POST) /v1/(ag-ui|ai-sdk|chat|models|files)(/.*)?"
    r"|GET /v1/(me|waits|definitions|runs|runs/[^/]+(/files)?|threads|threads/[^/]+/(messages|search|files))"
    r"|POST /v1/runs(/[^/]+/(cancel|retry|(waits|signals)/[^/]+))?"
    r"|DELETE /v1/threads/[^/]+"
    r"|(GET|PUT|DELETE) /v1/threads/[^/]+/files/.+"
)


def is_guarded(path: str, method: str = "GET") -> bool:
    return bool(_GUARDED.match(path)) and not (method.upper() == "POST" and _SIGNED.fullmatch(path))


class AuthMiddleware:
    def __init__(self, app: ASGIApp, server: ServerState) -> None:
        self._app = app
        self._server = server

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["path"] = _decode_path(scope["raw_path"])
        request, limits = Request(scope), self._server.engine.settings.server
        note_traceparent(request.headers.get("traceparent", ""))
        is_upload = _UPLOAD.fullmatch(scope["path"]) is not None
        limit_bytes = limits.max_sync_bytes if scope["path"] == SYNC else limits.max_body_bytes
        if is_upload:
            limit_bytes = limits.max_upload_bytes
        elif _WITH_FILES.fullmatch(scope["path"]):
            limit_bytes = max(limit_bytes, limits.max_upload_bytes)
        try:
            if is_guarded(scope["path"], scope["method"]):
                request.state.caller = await self._authenticate(request)
            receive = _limit_body(request, receive, limit_bytes)
        except (HamesError, HTTPException) as error:
            await (await answer_error(request, error))(scope, receive, send)
            return
        # `curl -d` labels JSON as a form, and `fetch` labels it as text.
        is_api = scope["path"].startswith("/v1/") and is_guarded(scope["path"], scope["method"])
        mislabels = ("application/x-www-form", "text/plain") if is_api else ("application/x-www-form",)
        if request.headers.get("content-type", "").startswith(mislabels) and not is_upload:
            MutableHeaders(scope=scope)["content-type"] = "application/json"
        if has_minted_key(request) and _GIVES_RUNS.fullmatch(scope["path"]):
            send = sending_redacted(send)
        await self._app(scope, receive, send)

    async def _authenticate(self, request: Request) -> Caller:
        engine = self._server.engine
        user, roles = header_text(request.headers.get("hames-user")), header_text(request.headers.get("hames-roles"))
        token = bearer_token(request)
        try:
            async with asyncio.timeout(PATIENCE_S):  # Reads from PostgreSQL wait until an outage is over.
                if has_minted_key(request):
                    caller = await minted.minted_caller(engine, token, current_request_id.get())
                    _require_fit_for_pages(request)
                    return caller
                key = await engine.store.keys.find(token)
        except TimeoutError:
            raise StoreUnavailable("the store does not answer") from None
        if key is None:
            raise Unauthorized("this needs the header `Authorization: Bearer KEY`, with a key that is not revoked")
        caller = key_holder(engine.settings, key, current_request_id.get())
        if user is not None:
            return caller.acting_for(engine.settings, user, None if roles is None else roles.replace(",", " ").split())
        if roles is not None:
            raise UsageError("the header Hames-Roles goes with Hames-User")
        return caller


def _require_fit_for_pages(request: Request) -> None:
    if "hames-user" in request.headers or "hames-roles" in request.headers:
        raise Forbidden("a minted key has its own user and roles, so it takes neither Hames-User nor Hames-Roles")
    if not _FOR_PAGES.fullmatch(f"{request.method} {request.scope['path']}"):
        raise Forbidden("a minted key reaches only the routes that a page needs; call this one from the back end")


def has_minted_key(request: Request) -> bool:
    return bearer_token(request).startswith(minted.PREFIX)


def bearer_token(request: Request) -> str:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def header_text(value: str | None) -> str | None:
    """Decode a name in a header. The name is UTF-8, and is percent-encoded if the client allows only ASCII."""
    try:
        return value and unquote(value.encode("latin-1"), errors="strict")
    except UnicodeError as error:
        raise UsageError("a header that holds a name must be UTF-8") from error


def _decode_path(raw_path: bytes) -> str:
    """Decode a path except for %2F and %25, since ids and names may hold a slash. `Segment` decodes those two later."""
    return "/".join(unquote(part).replace("%", "%25").replace("/", "%2F") for part in raw_path.split(b"/"))


def _limit_body(request: Request, receive: Receive, limit_bytes: int) -> Receive:
    too_large = HTTPException(413, f"the body is over the limit of {limit_bytes:,} bytes")
    if int(request.headers.get("content-length", 0)) > limit_bytes:
        raise too_large
    received = 0

    async def counting_receive() -> Message:
        nonlocal received
        message = await receive()
        received += len(message.get("body", b""))
        if received > limit_bytes:
            raise too_large
        return message

    return counting_receive
