"""Events and waits as callers see and name them, whether at this machine or over HTTP."""

from hames.clock import iso_time
from hames.errors import Conflict
from hames.journal.events import Event
from hames.journal.values import JsonObject


def describe_event(event: Event) -> JsonObject:
    return {"seq": event.seq, "kind": event.kind, "path": event.path, "at": iso_time(event.at), "data": event.data}


def pick_wait(run_id: str, open_waits: list[JsonObject], kinds: tuple[str, ...], wait: str | None) -> JsonObject:
    """The wait of these kinds with this id or path, or else the only one."""
    candidates = [each for each in open_waits if each["kind"] in kinds]
    matches = [each for each in candidates if wait in (None, each["id"], each["path"])]
    if len(matches) == 1:
        return matches[0]
    what = "approval" if kinds == ("approval",) else "blocking wait"
    problem = f"several open {what}s; name one" if matches else f"no open {what} {wait or ''}".rstrip()
    listed = ", ".join(f"{each['id']} ({each['path']})" for each in candidates)
    raise Conflict(f"run {run_id} has {problem}" + (f". Open: {listed}" if listed else ""))
