"""Builds responses: JSON with warnings, pages, server-sent events, and a run's result as text."""

import json
import re
from collections.abc import AsyncIterator, Mapping
from contextvars import ContextVar

from fastapi.responses import JSONResponse, StreamingResponse

from hames.journal.events import ENDED
from hames.journal.values import Json, JsonObject

PAGE_BYTES = 4 * 2**20
KEEP_ALIVE = b": keep-alive\n\n"
BYTES = "application/octet-stream"
_CONTENT_TYPE = re.compile(r"[\w.+-]{1,100}/[\w.+-]{1,100}(;[ -~]{0,100}[!-~])?", re.ASCII)

current_warnings: ContextVar[tuple[str, ...]] = ContextVar("warnings", default=())


def warn(text: str) -> None:
    """Add a warning to the `warnings` of this request's response."""
    current_warnings.set((*current_warnings.get(), text))


async def page_of(items: AsyncIterator[tuple[str, list[Json]]], limit: int) -> "JsonResponse":
    """Build a page of at most `limit` groups. Large items end a page early, so that neither side needs much memory.

    `items` yields each group of items with its cursor. If there is a further page, it must yield `limit` + 1 groups.
    """
    bodies: list[bytes] = []
    size_bytes, count, last_cursor, next_cursor = 0, 0, None, None
    async for cursor, group in items:
        if count == limit or size_bytes >= PAGE_BYTES:
            next_cursor = last_cursor
            break
        encoded = list(map(to_bytes, group))
        bodies += encoded
        size_bytes, count, last_cursor = size_bytes + sum(map(len, encoded)), count + 1, cursor
    return JsonResponse(b'{"items":[%b],"next":%b}' % (b",".join(bodies), to_bytes(next_cursor)))


def to_bytes(value: Json | bytes) -> bytes:
    """Encode a value as JSON. A `bytes` value is JSON that is already encoded."""
    if isinstance(value, bytes):
        return value
    # A lone surrogate has no UTF-8 form. Its backslash form is also its JSON escape.
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode("utf-8", "backslashreplace")


def safe_type(content_type: str | None) -> str:
    """A file's content type, if it is fit to go in a header."""
    return content_type if content_type and _CONTENT_TYPE.fullmatch(content_type) else BYTES


def sse(data: Json, event: str | None = None, id: int | None = None) -> bytes:
    fields = "".join(f"{name}: {value}\n" for name, value in (("id", id), ("event", event)) if value is not None)
    return fields.encode() + b"data: " + to_bytes(data) + b"\n\n"


class JsonResponse(JSONResponse):
    def render(self, content: Json) -> bytes:
        if warnings := current_warnings.get():
            body = to_bytes(content)
            # The warnings are spliced into the encoded object, since a page arrives here already encoded.
            return body[:-1] + b',"warnings":%b}' % to_bytes(warnings) if body.startswith(b'{"') else body
        return to_bytes(content)


class EventStream(StreamingResponse):
    media_type = "text/event-stream"

    def __init__(
        self, chunks: AsyncIterator[bytes], status_code: int = 200, headers: Mapping[str, str] | None = None
    ) -> None:
        unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(chunks, status_code, {**unbuffered, **(headers or {})})


def in_words(run: JsonObject, earlier: JsonObject | None = None) -> str:
    """Return the run's output as text, or say why it has none. `earlier` is the turn that the run is queued behind."""
    if run["status"] == "succeeded":
        return run["output"] if isinstance(run["output"], str) else to_bytes(run["output"]).decode()
    if run["status"] in ENDED:
        return f"Run {run['id']} ended as {run['status']}: {run['error']['message']}"
    needs = [_describe_need(wait) for wait in (earlier or run)["waits"] if wait["kind"] not in ("timer", "child")]
    if not needs:
        reasons = [wait["message"] for wait in run["waits"] if wait.get("message")]
        return f"Run {run['id']} " + (f"is waiting: {'; '.join(reasons)}." if reasons else "is still under way.")
    waiting = f"is waiting for {' and '.join(needs)}"
    if earlier:
        return f"Run {run['id']} is queued behind run {earlier['id']}, which {waiting}."
    return f"Run {run['id']} {waiting}, and will go on by itself after that."


def _describe_need(wait: JsonObject) -> str:
    if wait["kind"] == "approval":
        return f"approval of {wait.get('tool') or wait['path']}"
    if wait["kind"] == "question":
        return f"an answer to {wait['message']!r}"
    if wait["kind"] == "signal":
        return f"the signal {wait['signal']}"
    return f"a person to resolve {wait['path'] or 'it'} ({wait['kind']})"
