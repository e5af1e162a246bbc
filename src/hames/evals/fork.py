"""A fork is a new run that starts from the first part of another run's journal.

- The fork point is just before a task or call begins. An effect in flight at that point keeps its later outcome.
- A run with an effect in flight or in doubt cannot be forked.
- The fork records the effects that its source did after that point, so that `ForkInterceptor` can prevent repeats.
- An approval is inherited only together with the outcome of what it approved.
- A step that the source undid after that point is taken again, as it would be in a retry.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hames.errors import Conflict, UsageError
from hames.evals.interceptors import answers_of, used_answers
from hames.evals.moments import events_at
from hames.evals.recording import Recording
from hames.journal import blobs, pages, paths
from hames.journal.blobs import Blob
from hames.journal.events import Event, Kind
from hames.journal.payloads import Authored
from hames.journal.sagas import PLAN
from hames.journal.secrets import MARKER, Secrets
from hames.journal.state import RunState
from hames.journal.values import NO_USAGE, Json, JsonObject, encode
from hames.models.messages import assistant_message
from hames.models.record import ITEMIZED
from hames.tools.transports.mcp_questions import unfinished_effects

UNEDITED: Json = object()
# These are copied from the source's start event.
_INHERITED = ("key", "via", "model", "versions", "agent", "limits", "untrusted", MARKER)


@dataclass(frozen=True, slots=True)
class ForkRequest:
    at: str
    id: str | None = None
    version: str | None = None
    model: str | None = None
    output: Json = UNEDITED  # If given, it replaces the outcome at `at`.
    redo_effects: bool = False


def plan_fork(
    source: Recording, asked: ForkRequest, by: Authored, permissions: Sequence[str], secrets: Secrets
) -> tuple[list[Event], JsonObject]:
    """Return the events that follow the fork's start event, and the fields to record in it besides the request."""
    if source.state.intents:
        listed = ", ".join(map(paths.shown, source.state.intents))
        kinds = {path: wait.data["kind"] for path, wait in source.state.waits.items()}
        way_out = "resolve that first"
        if "diverged" in kinds.values() and any(kinds.get(path) != "in_doubt" for path in source.state.intents):
            way_out = "restore the code and retry the run, or resolve its diverged wait as failed and then the effect"
        raise Conflict(f"run {source.run.id} has an effect in flight or in doubt ({listed}); {way_out}")
    if "eval" in source.state.started.data:
        raise Conflict(f"run {source.run.id} is a case of an eval, and a fork of it would have real effects")
    at = paths.shown(asked.at)
    cut = events_at(source.events, at)[0].seq
    events = source.events[:cut]
    in_flight = RunState(events).intents
    ends = [next(event for event in source.events[cut:] if _closes(event, path)) for path in in_flight]
    undone, notes = _undone_since(source, cut)
    events += ends + notes + ([] if asked.output is UNEDITED else _edited_events(source, at, asked.output, secrets))
    events = _without_unused_approvals([replace(event, seq=seq) for seq, event in enumerate(events)])
    events += _closing_events(events)

    started, kept = source.state.started.data, {event.seq for event in ends}
    later = [answer for seq, answer in answers_of(source) if seq >= cut and seq not in kept and answer["effect"]]
    later = [answer for answer in later if not paths.is_at_or_inside_any(answer["path"], undone)]
    # A call that stopped at a question may have done part of its work. No request is the same, so a person is asked.
    later += [
        {"type": "tool", "path": path, "request": {"tool": tool}, "effect": True}
        for path, tool in unfinished_effects(source.state)
    ]
    limits = [*started.get("fork", {}).get("limits", ()), list(permissions)]
    fork = {"run": source.run.id, "at": at, **by, "inherited": len(events), "limits": limits}
    edit = [] if asked.output is UNEDITED else [asked.output]
    identity = [source.run.uid, at, asked.version, asked.model, asked.redo_effects, edit]
    fork["digest"] = Blob.of(encode(identity)).digest[:32]
    context: JsonObject = {name: started[name] for name in _INHERITED if name in started}
    # If the source is itself a fork, its unused answers are also effects that have happened.
    used = used_answers(source.state)
    unreached = [answer for number, answer in enumerate(started.get("data", ())) if number not in used]
    done = [] if asked.redo_effects else [*later, *unreached]
    context |= {"fork": fork, "data": done} | ({"model": asked.model} if asked.model else {})
    return events[1:], context


def stored(events: list[Event]) -> tuple[list[Event], list[Blob]]:
    """Move the events' large fields into blobs, most of which are already stored. A recorded choice stays inline."""
    small: list[Event] = []
    spilled: dict[str, Blob] = {}
    for event in events:
        data = event.data
        if "instant" not in data:
            data, paged = pages.split(data, ITEMIZED if data.get("type") == "model" else ())
            data, large = blobs.spill(data)
            spilled |= {blob.digest: blob for blob in (*paged, *large)}
        small.append(replace(event, data=data))
    return small, list(spilled.values())


def _undone_since(source: Recording, cut: int) -> tuple[set[str], list[Event]]:
    """The paths of the steps that are undone now, with their undos, and notes that make a fork forget such steps."""
    finished = {event.path for event in source.events[cut:] if event.kind == Kind.SCOPE_DONE}
    undone, notes = set(), []
    for plan in (event for event in source.events[cut:] if event.path.endswith(PLAN) and "instant" in event.data):
        undos = [undo for undo in plan.data["output"]["undos"] if undo["path"] in finished]
        steps = [path for undo in undos for path in (undo["path"], *undo["of"])]
        note = {"type": "undone", "data": {"paths": steps}}
        notes.append(Event(0, Kind.NOTE, plan.data["output"]["scope"], plan.at, note))
        if source.state.outcomes.get(plan.path) is plan:  # Otherwise a retry has done them again.
            undone.update(steps)
    return undone, notes


def _closes(event: Event, path: str) -> bool:
    return event.path == path and event.kind in (Kind.STEP_DONE, Kind.STEP_FAILED, Kind.WITHDRAWN)


def _edited_events(source: Recording, at: str, output: Json, secrets: Secrets) -> list[Event]:
    state = source.state
    if scope := state.scopes.get(at):
        done = secrets.mask({"status": "succeeded", "output": output})
        return [scope, replace(scope, kind=Kind.SCOPE_DONE, data=done | {"detail": {"edited": True}})]
    if (asked := state.requests.get(at)) is None or "request" not in asked.data:
        raise UsageError(f"{at} has no outcome of its own to replace; name a task or a call that ended")
    type, request = asked.data["type"], secrets.unmask(asked.data)["request"]
    data = secrets.mask(
        {"type": type, "request": request, "output": _model_reply(output) if type == "model" else output}
    )
    # The gate's checks and the approval come before the call, and must not be asked for again.
    parts = (f"{at}:check", f"{at}:approval", f"{at}:edited")
    # The note of an untrusted tool stays too, because the edited output may still be an outsider's.
    before = [event for event in source.events[: asked.seq] if event.path in parts or _is_mark_at(event, at)]
    return [*before, replace(asked, kind=Kind.STEP_DONE, data=data | {"detail": {"edited": True}})]


def _is_mark_at(event: Event, path: str) -> bool:
    return event.kind == Kind.NOTE and event.path == path and event.data["type"] == "untrusted"


def _model_reply(output: Json) -> JsonObject:
    message = assistant_message(output if isinstance(output, str) else encode(output).decode(errors="replace"))
    reply = {"message": message, "output": output, "stop_reason": "stop", "model": "edited"}
    return reply | {"usage": NO_USAGE.to_json()}


def _without_unused_approvals(events: list[Event]) -> list[Event]:
    state = RunState(events)
    unused = {
        path
        for path, asked in state.requests.items()
        if (asked.data["type"] == "approval" or path.endswith(":edited"))
        and not _has_succeeded(state, paths.shown(path))
    }
    note = {"type": "fork", "message": "an approval is not inherited"}
    return [replace(event, kind=Kind.NOTE, data=note) if event.path in unused else event for event in events]


def _has_succeeded(state: RunState, place: str) -> bool:
    """Only success counts, because a failure could be retried, which would use the approval a second time."""
    return any(
        "output" in state.outcomes[path].data for path in (place, *paths.ancestors(place)) if path in state.outcomes
    )


def _closing_events(events: list[Event]) -> list[Event]:
    """Close inherited waits, so that they reopen with new ids and deadlines, and refuse unused mail except signals."""
    state = RunState(events)
    closing: list[tuple[str, str, JsonObject]] = [(Kind.WAIT_CLOSED, path, {}) for path in state.waits]
    closing += [
        (Kind.MAIL_REFUSED, "", {"mail": seq, "reason": "it was sent to the run that this one was forked from"})
        for seq, mail in state.mail.items()
        if mail.kind != Kind.SIGNAL
    ]
    return [Event(seq, kind, path, events[-1].at, data) for seq, (kind, path, data) in enumerate(closing, len(events))]
