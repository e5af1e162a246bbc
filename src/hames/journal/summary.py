"""Builds the part of a run's JSON that comes from its journal: output, error, tasks, waits and usage."""

from collections.abc import Iterable

from hames.clock import iso_time
from hames.journal import blobs, paths
from hames.journal.events import ENDED, Event, stored_data
from hames.journal.state import RunState
from hames.journal.values import JsonObject

# A Python workflow may take thousands of steps, so its summary lists only the latest.
MAX_UNDECLARED_TASKS = 100


def summarize(state: RunState) -> JsonObject:
    """Values stay masked, as they are in the store. A large output stays a blob reference."""
    ended = stored_data(state.ended) if state.ended else {}
    waits = [wait for wait in state.waits.values() if not wait.data.get("hidden")]
    progress = stored_data(state.notes["progress"][-1])["progress"] if "progress" in state.notes else None
    rare = {"progress": progress} if progress is not None else {}
    rare |= {"generation": state.generation} if state.started.seq else {}
    rare |= {"in_saga": True} if state.sagas and state.open_sagas else {}
    rare |= {"has_children": True} if state.children else {}
    rare |= state.spent.beside(state.usage)
    return {
        **rare,
        **_citations(state),
        "output": None,
        "error": describe_error(ended["error"]) if "error" in ended else None,
        "stop_reason": ended.get("stop_reason"),
        "tasks": _describe_tasks(state, waits),
        "waits": [describe_wait(wait) for wait in waits],
        "usage": state.usage.to_json(),
    } | blobs.only(ended, "output")


def needs_answer(waits: Iterable[JsonObject]) -> bool:
    """Whether a person must act on any of these waits. A timer or a child ends by itself, unless it is blocked."""
    return any(wait["kind"] not in ("timer", "child") or "blocked_by" in wait for wait in waits)


def describe_wait(wait: Event) -> JsonObject:
    data = stored_data(wait)
    described = {"id": data["id"], "kind": data["kind"], "path": paths.shown(wait.path)}
    described |= {name: value for name, value in data["shown"].items() if name not in described}
    described["since"] = iso_time(wait.at)
    if data.get("until") is not None:
        described["until"] = iso_time(data["until"])
    return described


def describe_error(error: JsonObject) -> JsonObject:
    return {"code": error["code"], "message": error["message"], "path": paths.shown(error["path"]) or None}


def _describe_tasks(state: RunState, waits: list[Event]) -> dict[str, str]:
    tasks = dict(state.tasks if state.declares_tasks else list(state.tasks.items())[-MAX_UNDECLARED_TASKS:])
    if state.status in ENDED:
        tasks |= {name: "cancelled" for name, status in tasks.items() if status == "running"}
    for wait in waits:
        name = paths.top(wait.path)
        if name in tasks or (name and not state.declares_tasks):
            blocked = wait.data["kind"] in ("in_doubt", "undo_failed") or tasks.get(name) == "blocked"
            tasks[name] = "blocked" if blocked else "waiting"
    return tasks


def _citations(state: RunState) -> JsonObject:
    """Those of each agent's last answer. Only a run in which an agent had knowledge has this field."""
    latest = {note.path: note.data["citations"] for note in state.notes.get("citations", ())}
    return {"citations": [citation for citations in latest.values() for citation in citations]} if latest else {}
