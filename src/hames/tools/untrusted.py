"""The mark that untrusted output leaves on a run, and the calls that need approval because of it.

- A run is marked just before it calls an `untrusted` tool, so no crash or cancel can let output in unmarked.
- The mark takes hold once a model or a model's script may have read that output. Until then the code, or an earlier
  reply, has chosen every call.
- A person's approval of a workflow or task covers the calls inside it, until a model has had a say in there.
- The mark is never removed. Forks, children and a thread's later turns inherit it.

The mark is a note of type `untrusted`, or that field of the run's start. It holds {tool, was_read}.
"""

from collections.abc import Sequence

from hames.journal import paths
from hames.journal.events import Event, Kind
from hames.journal.state import RunState
from hames.journal.values import Json, JsonObject, encode
from hames.kernel.scope import Scope
from hames.kernel.steps import Attempt
from hames.tools.contract import Tool

MARK = "untrusted"


def mark_of(state: RunState) -> JsonObject | None:
    """The run's mark, which names the first untrusted tool that it or its ancestors called."""
    marks = [(note.seq, note.data["data"]) for note in state.notes.get(MARK, ())]
    if inherited := state.started.data.get(MARK):
        marks.insert(0, (state.started.seq, inherited))
    if not marks:
        return None
    since_seq, first = marks[0]
    was_read = any(mark["was_read"] for _, mark in marks) or _last_model_seq(state) > since_seq
    return {"tool": first["tool"], "was_read": was_read}


def mark_in(events: Sequence[Event]) -> JsonObject | None:
    """The mark of another run. Most runs have none, and their journals are not folded."""
    is_marked = any(event.data["type"] == MARK if event.kind == Kind.NOTE else MARK in event.data for event in events)
    return mark_of(RunState(events)) if is_marked else None


def add_mark(scope: Scope, mark: JsonObject | None) -> None:
    """This takes no step, and is safe to repeat on resume."""
    if mark is None:
        return
    notes = scope.run.state.notes.get(MARK, ())
    is_known = any(note.path == scope.path and note.data["data"]["was_read"] for note in notes)
    if not (is_known if mark["was_read"] else notes):
        scope.note({"type": MARK, "data": mark})


def mark_step(attempt: Attempt | None, mark: JsonObject | None) -> None:
    """Mark the run of a step whose own code has reached untrusted output, past the gate. Any thread may call this."""
    if attempt and mark and (mark["was_read"] or MARK not in attempt.run.state.notes):
        attempt.note({"type": MARK, "data": mark})


def as_read(mark: JsonObject | None) -> JsonObject | None:
    return mark and mark | {"was_read": True}


async def adopt_mark_of(scope: Scope, run_uid: str) -> None:
    """Mark this run if the other one is marked. Call it before taking that run's output or error."""
    add_mark(scope, mark_in(await scope.run.store.journals.read(run_uid)))


def exposure(scope: Scope) -> str | None:
    """The untrusted tool whose output may have shaped a call at this place, if there is one."""
    state = scope.run.state
    mark = mark_of(state)
    if mark is None or not mark["was_read"]:
        return None
    approved = [path for path in paths.ancestors(scope.path) if f"{path}:approval" in state.outcomes]
    if approved:
        later_input = [*(path for path, _ in state.charges), *(note.path for note in state.notes.get(MARK, ()))]
        if not any(paths.is_inside(path, approved[-1]) for path in later_input):
            return None
    return str(mark["tool"])


def reaches_outside(tool: Tool, args: JsonObject) -> bool:
    """Whether a call could do harm if an outsider had dictated it."""
    policy = tool.policy
    if policy.after_untrusted or tool.effect != "read":
        return policy.after_untrusted != "allow"
    if tool.kind == "builtin" or getattr(policy, "sandbox", None):
        return False
    schemas = (policy.schemas.input or {}).get("properties", {})
    words = {
        name: value for name, value in args.items() if name not in policy.bind and _is_free(value, schemas.get(name))
    }
    # Hames cannot see what a function does. One that hears from outsiders, or is given a URL, is taken to talk to them.
    return bool(words) and (tool.kind != "python" or policy.untrusted or b"://" in encode(words))


def _is_free(value: Json, schema: Json) -> bool:
    """A choice among a few fixed values carries no message."""
    return not (value is None or isinstance(value, bool) or (isinstance(schema, dict) and "enum" in schema))


def _last_model_seq(state: RunState) -> int:
    """Only model calls are charged, so this finds the latest without a search through all steps."""
    outcomes = (state.outcomes.get(path) for path, _ in reversed(state.charges))
    return next((outcome.seq for outcome in outcomes if outcome), -1)
