"""JSON and server-sent events on the wire."""

import json
from collections.abc import AsyncIterator, Mapping

from fastapi.responses import JSONResponse, StreamingResponse

from hames.journal.values import Json

KEEP_ALIVE = b": keep-alive\n\n"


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
        return to_bytes(content)


class EventStream(StreamingResponse):
    media_type = "text/event-stream"

    def __init__(
        self, chunks: AsyncIterator[bytes], status_code: int = 200, headers: Mapping[str, str] | None = None
    ) -> None:
        unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(chunks, status_code, {**unbuffered, **(headers or {})})
