"""The state of a run at one of its steps."""

from datetime import datetime

from hames.definitions.wording import suggest
from hames.errors import NotFound
from hames.journal import paths
from hames.journal.events import Event, JournalEvent
from hames.journal.state import RunState
from hames.journal.summary import summarize
from hames.journal.values import JsonObject
from hames.models.record import exact_request


def state_at(described: list[JournalEvent], path: str) -> JsonObject:
    """The run's state just after the last event of the task or call at `path`. It takes events in their API form."""
    events = [
        Event(each["seq"], each["kind"], each["path"], datetime.fromisoformat(each["at"]).timestamp(), each["data"])
        for each in described
    ]
    last = events_at(events, path)[-1]
    state = RunState(events[: last.seq + 1])
    steps = [
        _step(state, place, asked)
        for place, asked in state.requests.items()
        if "request" in asked.data and (place == path or paths.is_inside(place, path))
    ]
    ended = {name: state.outcomes[name].data for name in state.tasks if name in state.outcomes}
    values = {name: data["output"] for name, data in ended.items() if "output" in data}
    moment = {"path": path, "time": described[last.seq]["at"], "values": values, "steps": steps}
    return summarize(state) | {"status": state.status, "ended_at": None, "at": moment}


def events_at(events: list[Event], path: str) -> list[Event]:
    """The events of a task or call, and of everything inside it."""
    found = [event for event in events if path and (event.path == path or paths.is_inside(event.path, path))]
    if not found:
        known = list(dict.fromkeys(filter(None, (paths.shown(event.path) for event in events))))
        hint = suggest(path, known) or f"; it has {', '.join(known[:20]) or 'none'}"
        raise NotFound(f"the run has no step at {path!r}{hint}", code="unknown_path")
    return found


def _step(state: RunState, path: str, asked: Event) -> JsonObject:
    outcome = state.outcomes[path].data if path in state.outcomes else {}
    ending = {name: outcome[name] for name in ("output", "error") if name in outcome}
    step = {"path": path, "type": asked.data["type"], "request": asked.data["request"]} | ending
    if step["type"] == "model" and (detail := outcome.get("detail")):
        step["sent"] = [body for attempt in detail.get("attempts", ()) if (body := exact_request(detail, attempt))]
    return step
