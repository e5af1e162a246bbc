"""Runs, waits and events as callers see them."""

import zlib
from collections.abc import Iterable

from hames.clock import iso_time
from hames.errors import NotFound
from hames.journal.events import ENDED, Event, JournalEvent
from hames.journal.state import RunState
from hames.journal.summary import summarize
from hames.journal.values import NO_USAGE, JsonObject, encode
from hames.runs.interface import NO_CODE, NO_WORKER_AFTER_S, THREAD_IN_DOUBT
from hames.runtime.engine import Engine
from hames.store.records import RunRecord
from hames.store.store import Store
from hames.store.tables.effect_keys import stored_key
from hames.store.tables.lanes import DEBOUNCE

# How long another process gets to claim a run that this one cannot advance.
OTHERS_CLAIM_WITHIN_S = 1.0
MAX_CHILDREN_SHOWN = 100


async def view(engine: Engine, run: RunRecord, *, exact: bool = True) -> JsonObject:
    """The run as users get it. Without `exact`, a run under way shows its last stored summary, which is cheap."""
    if exact and not (run.summary and run.is_settled):
        summary = summarize(RunState(await engine.store.journals.current(run)))
    else:
        summary = await engine.store.journals.summary(run)
    summary = await engine.store.blobs.restore(run.tenant, summary)
    waits = await _with_control_fields(engine, run, summary["waits"]) + await outside_waits(engine, run)
    may_have_children = "has_children" in summary or "generation" in summary
    children = await engine.store.runs.children(run, MAX_CHILDREN_SHOWN) if may_have_children else []
    waits = await with_key_uses(engine, run, await _with_blockers(engine, run, waits))
    return describe(run, summary | {"waits": waits}, children)


async def list_view(engine: Engine, run: RunRecord) -> JsonObject:
    """As `view` without `exact`. A run that cannot be read says so, and does not break the list that it is in."""
    try:
        return await view(engine, run, exact=False)
    except (NotFound, ValueError, RecursionError, zlib.error) as error:
        problem = {"code": "unreadable", "message": f"the run's record cannot be read: {error}", "path": None}
        blank: JsonObject = {"output": None, "error": None, "stop_reason": None, "tasks": {}, "waits": []}
        return describe(run, blank | {"usage": NO_USAGE.to_json()}) | {"error": problem}


async def lacks_worker(engine: Engine, run: RunRecord, for_s: float) -> bool:
    """Whether a run has been due for this long, and neither this worker nor a known one has its code."""
    is_due = run.owner is None and run.wake_at is not None and run.wake_at + for_s <= engine.host.clock.now()
    if not is_due or not run.needs_own_code:
        return False
    return not (await engine.worker.may_take(run) or await engine.worker.is_bound_elsewhere(run))


def has_children(run: RunRecord) -> bool:
    """A quick test, which is sure only when it says no."""
    return run.summary is not None and b'"has_children"' in run.summary


async def outside_waits(engine: Engine, run: RunRecord) -> list[JsonObject]:
    """What keeps a queued run from starting. Its journal cannot say that, since no worker has it."""
    if run.status != "queued":
        return []
    earlier = await engine.store.runs.current_turn(run) if run.held else None
    if earlier and earlier.ended_at is not None:
        message = f"an effect of run {earlier.id}, an earlier turn of this thread, is in doubt; resolve it there"
        shown = {"id": THREAD_IN_DOUBT, "message": message, "blocked_by": earlier.id}
    elif await lacks_worker(engine, run, OTHERS_CLAIM_WITHIN_S):
        lacking = "the code or the dependencies" if run.needs_deps else "the code"
        message = f"no worker has {lacking} of {run.name}; start one that has it, or cancel the run"
        if run.summary and b'"in_saga"' in run.summary:
            message += " with force, which skips its undos"
        shown = {"id": NO_CODE, "message": message}
    elif limit := _limit_ahead(run, engine.host.clock.now()):
        return [limit | {"kind": "timer", "path": "", "since": iso_time(run.created_at)}]
    else:
        return []
    return [shown | {"kind": "timer", "path": "", "since": iso_time(run.wake_at or run.created_at)}]


def _limit_ahead(run: RunRecord, now: float) -> JsonObject | None:
    """The flow control that holds a queued run back."""
    limits, is_early = run.limits, run.wake_at is not None and run.wake_at > now
    if run.not_before is not None and run.not_before > now:
        kind = DEBOUNCE if DEBOUNCE in limits else "start_at"
        message = "it begins once no newer start has replaced its params" if kind == DEBOUNCE else "it is not due yet"
        return {"id": kind, "message": message, "until": iso_time(run.not_before)}
    for kind, limit in limits.items():
        if kind != DEBOUNCE and limit.lane == (run.slot if is_early else run.line):
            runs = f"runs of {run.name}" + ("" if limit.key is None else f" with the key {limit.key!r}")
            rule = f"may begin in {limit.period_s:g} s" if limit.period_s else "may be running at once"
            return {"id": kind, "message": f"its {kind} limit is reached: {limit.runs:,} {runs} {rule}"}
    return None


async def _with_blockers(engine: Engine, run: RunRecord, waits: list[JsonObject]) -> list[JsonObject]:
    """A wait for a child names the run below it that needs someone, so that followers of the parent come to rest."""
    awaited = {wait["child"] for wait in waits if wait["kind"] == "child"}
    if not awaited:
        return waits
    runs, blockers = engine.store.runs, dict[str, JsonObject]()
    below = {each.uid: each for each in await runs.under_way_below([run.uid], or_in_doubt=True)}
    for each in below.values():
        if (each.needs_answer and each.is_settled) or await lacks_worker(engine, each, NO_WORKER_AFTER_S):
            child = each
            while child.parent_uid in below and not child.detached:
                child = below[child.parent_uid]
            blockers.setdefault(child.id, {"blocked_by": each.id, "message": _describe_need(each)})
            if each.status != "waiting":
                blockers[child.id] = {"blocked_by": each.id, "message": _describe_need(each), "is_stuck": True}
    return [wait | blockers.get(wait.get("child", ""), {}) for wait in waits]


async def with_key_uses(engine: Engine, run: RunRecord, waits: list[JsonObject]) -> list[JsonObject]:
    """An approval says so if a call was already sent under its key, since approving it then sends nothing."""
    keyed = [wait for wait in waits if wait["kind"] == "approval" and "key" in wait]
    if not keyed:
        return waits
    keys = {wait["id"]: stored_key(run.tenant, wait["key"]) for wait in keyed}
    used = await engine.store.effect_keys.used(run.tenant, list(keys.values()))
    uses = {
        id: {"key_use": {"run": used[key][0], "has_ended": used[key][1]}} for id, key in keys.items() if key in used
    }
    return [wait | uses.get(wait["id"], {}) for wait in waits]


def _describe_need(run: RunRecord) -> str:
    needs = {"waiting": "waits for someone", "blocked": "is blocked", "queued": "has no worker with its code"}
    return f"run {run.id} {needs.get(run.status, 'has an effect in doubt')}"


async def _with_control_fields(engine: Engine, run: RunRecord, waits: list[JsonObject]) -> list[JsonObject]:
    """Format 1 masked the signal and the permission of a wait. They are mended for good when the run next wakes."""
    if run.format > 1 or b"${" not in encode(waits):
        return waits
    secrets = await engine.programs.secrets_of(run)
    return [secrets.with_control_fields({"shown": wait})["shown"] for wait in waits]


async def open_waits(engine: Engine, run: RunRecord) -> list[JsonObject]:
    waits = await _with_control_fields(engine, run, await engine.store.open_waits(run))
    return await _with_blockers(engine, run, waits)


async def whole_events(store: Store, run: RunRecord) -> list[Event]:
    """A run's events, with their large fields loaded."""
    events = await store.journals.read(run.uid)
    for event in events:
        event.data = await store.blobs.restore(run.tenant, event.data)
    return events


def describe_event(event: Event) -> JournalEvent:
    return {"seq": event.seq, "kind": event.kind, "path": event.path, "at": iso_time(event.at), "data": event.data}


def describe(run: RunRecord, summary: JsonObject, children: Iterable[RunRecord] = ()) -> JsonObject:
    if run.status not in ENDED:  # a retry leaves the last ending in the summary until the run is next released
        summary = summary | {"output": None, "error": None, "stop_reason": None}
    return {
        "id": run.id,
        "name": run.name,
        "status": run.status,
        **{name: summary[name] for name in ("output", "error", "stop_reason", "tasks", "waits", "usage")},
        **({"citations": summary["citations"]} if "citations" in summary else {}),
        "kind": run.kind,
        "version": run.version,
        "user": run.username,
        "thread": run.thread,
        "tags": run.tag_values,
        "priority": run.priority,
        "progress": summary.get("progress"),
        "generation": summary.get("generation", 1),
        "parent": run.parent,
        "children": [
            {"id": each.id, "name": each.name, "status": each.status, "detached": bool(each.detached)}
            for each in children
        ],
        "created_at": iso_time(run.created_at),
        "ended_at": None if run.ended_at is None else iso_time(run.ended_at),
    }
