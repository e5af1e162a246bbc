"""What the journal says of a task. It is the same live and resumed, although a resume skips a finished task."""

from collections.abc import Iterator
from itertools import count, takewhile

from hames.journal import paths
from hames.journal.events import Event
from hames.journal.state import RunState
from hames.journal.summary import describe_error
from hames.journal.values import JsonObject

TRY = ":try"  # the scope inside a task that its fallback or its retries stand around


def describe_task(state: RunState, path: str) -> JsonObject:
    """What templates see as `run.tasks.NAME`. A task that began and has no outcome was stopped by a failure."""
    outcome = state.outcomes.get(path)
    if outcome is None:
        return {"status": "cancelled" if path in state.scopes else "pending", "error": None}
    status = outcome.data.get("status", "failed")
    error = next(_errors(state, path), None) if status in ("failed", "degraded") else None
    return {"status": status, "error": error and describe_error(error)}


def retries_around(state: RunState, path: str) -> list[Event]:
    """Each time that this scope, one around it or the whole run was retried."""
    return [event for scope in {"", *paths.ancestors(path), path} for event in state.retries.get(scope, ())]


def _errors(state: RunState, path: str) -> Iterator[JsonObject]:
    items = takewhile(state.scopes.__contains__, (f"{path}[{index}]" for index in count()))
    for place in (path, *items):
        for outcome in map(state.outcomes.get, (place, place + TRY)):
            if outcome and "error" in outcome.data:
                yield outcome.data["error"]
