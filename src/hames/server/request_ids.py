"""Gives each request an id, which is in its answer, its log lines and the runs that it starts."""

import logging
import re
import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hames.telemetry.logs import current_request_id

HEADER = "x-request-id"
_USABLE = re.compile(r"[A-Za-z0-9._:=-]{1,128}")

log = logging.getLogger("hames.server")


def with_request_ids(app: ASGIApp) -> ASGIApp:
    """It goes around the whole application, so that the answer to a crash has the id too."""

    async def identified(scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get(HEADER, "")
        id = given if _USABLE.fullmatch(given) else secrets.token_hex(8)
        current_request_id.set(id)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (HEADER.encode(), id.encode())]
                log.debug("%s %r: %d", scope["method"], scope["path"], message["status"])
            await send(message)

        await app(scope, receive, send_with_id)

    return identified
