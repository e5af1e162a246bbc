"""The W3C trace context of the request that starts a run. The run's spans then join its caller's trace."""

import re
from contextvars import ContextVar

from hames.journal.values import JsonObject

_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(-.*)?")

_of_request: ContextVar[JsonObject | None] = ContextVar("trace", default=None)


def note_traceparent(header: str) -> None:
    """A header that is not valid is ignored, as the standard says."""
    found = _TRACEPARENT.fullmatch(header.strip())
    _of_request.set({"id": found[1], "parent": found[2], "sampled": bool(int(found[3], 16) & 1)} if found else None)


def callers_trace() -> JsonObject:
    """What the start of a run records about the current request's trace."""
    return {"trace": trace} if (trace := _of_request.get()) else {}
