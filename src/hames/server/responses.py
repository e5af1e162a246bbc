"""JSON and server-sent events on the wire."""

import json
from collections.abc import AsyncIterator, Mapping
from contextvars import ContextVar

from fastapi.responses import JSONResponse, StreamingResponse

from hames.journal.values import Json

PAGE_BYTES = 4 * 2**20
KEEP_ALIVE = b": keep-alive\n\n"


current_warnings: ContextVar[tuple[str, ...]] = ContextVar("warnings", default=())


def warn(text: str) -> None:
    """Add to the `warnings` of this request's answer."""
    current_warnings.set((*current_warnings.get(), text))


async def page_of(items: AsyncIterator[tuple[str, list[Json]]], limit: int) -> "JsonResponse":
    """`items` gives a cursor and the items up to it, once more than `limit` if there is a further page.

    Large items end a page early, so that neither side needs much memory.
    """
    bodies: list[bytes] = []
    size_bytes, count, last, following = 0, 0, None, None
    async for cursor, group in items:
        if count == limit or size_bytes >= PAGE_BYTES:
            following = last
            break
        encoded = list(map(to_bytes, group))
        bodies += encoded
        size_bytes, count, last = size_bytes + sum(map(len, encoded)), count + 1, cursor
    return JsonResponse(b'{"items":[%b],"next":%b}' % (b",".join(bodies), to_bytes(following)))


def to_bytes(value: Json | bytes) -> bytes:
    """Bytes are JSON that is encoded already."""
    if isinstance(value, bytes):
        return value
    # A lone surrogate has no UTF-8, and its backslash form is also its escape in JSON.
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode("utf-8", "backslashreplace")


def sse(data: Json, event: str | None = None, id: int | None = None) -> bytes:
    fields = "".join(f"{name}: {value}\n" for name, value in (("id", id), ("event", event)) if value is not None)
    return fields.encode() + b"data: " + to_bytes(data) + b"\n\n"


class JsonResponse(JSONResponse):
    def render(self, content: Json) -> bytes:
        if warnings := current_warnings.get():
            body = to_bytes(content)
            # It is added to the encoded object, since a page is encoded already.
            return body[:-1] + b',"warnings":%b}' % to_bytes(warnings) if body.startswith(b'{"') else body
        return to_bytes(content)


class EventStream(StreamingResponse):
    media_type = "text/event-stream"

    def __init__(
        self, chunks: AsyncIterator[bytes], status_code: int = 200, headers: Mapping[str, str] | None = None
    ) -> None:
        unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(chunks, status_code, {**unbuffered, **(headers or {})})
