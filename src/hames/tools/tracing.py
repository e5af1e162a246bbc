"""How a step is named in a distributed trace."""

import hashlib


def span_id(run_uid: str, path: str) -> str:
    """The run's uid is the trace id, so a step's span is known without a tracer, and is the same after a restart."""
    return hashlib.sha256((run_uid + path).encode("utf-8", "surrogatepass")).hexdigest()[:16]


def traceparent(run_uid: str, path: str) -> str:
    """The W3C Trace Context header for what a step sends."""
    return f"00-{run_uid}-{span_id(run_uid, path)}-01"
