"""From a request to a stored run: checking it against today's definitions, and writing its first event."""

import asyncio
import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from hames.definitions.agents import AgentSpec
from hames.definitions.base import label_of
from hames.definitions.flow import FlowKeys, StartTime, checked_priority, flow_of, start_time
from hames.definitions.schema.checks import check_params, explain
from hames.errors import Conflict, StoreUnavailable, UsageError
from hames.evals.rollouts import assignment
from hames.journal import blobs
from hames.journal.blobs import Blob, to_json_with_files
from hames.journal.events import Event, Kind
from hames.journal.secrets import MARKER
from hames.journal.values import BadValue, Json, JsonObject, encode, require_label, require_shallow
from hames.runs.caller import Caller
from hames.runtime.catalog import PLAN, Catalog, Runnable, from_tool_object
from hames.runtime.engine import Engine
from hames.store.notifications.hub import DUE
from hames.store.records import RunRecord, request_digest
from hames.store.tables.blobs import compress_large
from hames.store.tables.journals import Append
from hames.tools.contract import violation_details
from hames.tools.python import PythonTool


@dataclass(slots=True)
class NewRun:
    """A checked request to start a run."""

    name: str
    kind: str  # It is workflow, agent, python, tool or plan.
    snapshot: str
    request: JsonObject  # It holds the params and the message.
    caller: Caller = field(default_factory=Caller)
    id: str | None = None
    thread: str | None = None
    thread_owner: str | None = None  # The owner that the thread must have, or None if any will do.
    version: str | None = None
    tasks: list[str] = field(default_factory=list)  # The tasks that a workflow file declares.
    context: JsonObject = field(default_factory=dict)  # It is recorded with the start, but is no part of the request.
    files: list[Blob] = field(default_factory=list)  # The files that the request names and the store lacks.
    inherited: list[Event] = field(default_factory=list)  # A fork's events after its start, ready to store.
    tags: dict[str, str] = field(default_factory=dict)
    priority: int = 0
    not_before: float | None = None
    flow: str | None = None
    needs_deps: bool = False  # It is true anyway if this process has a dependencies function.
    bound: Runnable | None = None  # The Python object that the run is started with.
    is_private: bool = False  # That object is not the project's, so no other worker may use the project's in its place.


async def check_start(
    engine: Engine,
    caller: Caller,
    target: str | Runnable,
    params: Mapping[str, object],
    *,
    message: str | None,
    id: str | None,
    thread: str | None,
    context: JsonObject,
) -> NewRun:
    """A request for a workflow or an agent."""
    name, catalog = target if isinstance(target, str) else target.name, await engine.catalog()
    context = await _versions(engine, catalog, name, caller, thread, id) | context
    runnable = catalog.for_run(context).find(target) if isinstance(target, str) else target
    if message is not None and not isinstance(runnable.spec, AgentSpec):
        raise UsageError(f"{runnable.name} is a workflow, which takes params and no message")
    values, files = _with_files(params)
    request: JsonObject = {"params": check_params(runnable.params, values)}
    request |= {} if message is None else {"message": message}
    new = NewRun(
        runnable.name, runnable.kind, await engine.catalogs.store_snapshot(catalog), request, caller, id, thread
    )
    new.version, new.tasks, new.context, new.files = runnable.version, runnable.tasks, context, files
    if runnable.flow and "eval" not in context:  # An eval's cases are no part of the real traffic.
        limit_flow(new, runnable.flow, engine.host.clock.now())
    if isinstance(target, Runnable):
        # Its kind is `python` even for an agent, so that only a process that has such an object claims it.
        new.kind, new.bound = "python", target
        new.is_private = target.source not in (catalog.objects.workflows.get(name), catalog.objects.agents.get(name))
        new.context |= {"agent": True} if target.kind == "agent" else {}
    return new


async def check_tool_call(
    engine: Engine, caller: Caller, target: str | PythonTool, args: Mapping[str, object], id: str | None
) -> NewRun:
    """A request for one call through the gate. Bad arguments are refused before there is a run."""
    catalog = await engine.catalog()
    name = target if isinstance(target, str) else label_of(target.spec.name, target.spec.version)
    context = await _versions(engine, catalog, name, caller, None, id)
    gate = catalog.for_run(context).services.tools
    gate = gate if isinstance(target, str) else gate.including([target])
    tool, (values, files) = gate.find(name), _with_files(args)
    if found := gate.check_args(name, values):
        message = f"bad arguments for {name}: {explain(found)}"
        raise UsageError(message, code="bad_arguments", details=violation_details(found))
    snapshot = await engine.catalogs.store_snapshot(catalog)
    new = NewRun(tool.name, "tool", snapshot, {"params": values}, caller, id)
    new.version, new.context, new.files = tool.version, context, files
    if not isinstance(target, str) and target not in catalog.objects.tools.values():
        new.kind, new.bound, new.is_private = "python", from_tool_object(target), True
    return new


async def check_plan(engine: Engine, caller: Caller, params: JsonObject, id: str | None) -> NewRun:
    catalog = await engine.catalog()
    context = await _versions(engine, catalog, PLAN.name, caller, None, id)
    snapshot = await engine.catalogs.store_snapshot(catalog)
    return NewRun(PLAN.name, PLAN.kind, snapshot, {"params": params}, caller, id, context=context)


def limit_flow(new: NewRun, keys: FlowKeys, now: float, *, debounces: bool = True) -> None:
    run = {"user": new.caller.user, "tenant": new.caller.tenant, "thread": new.thread}
    new.flow = flow_of(keys, new.name, {"params": new.request["params"], "run": run}, debounces=debounces)
    new.not_before = now + keys.debounce.period if keys.debounce and debounces else None


def set_timing(new: NewRun, priority: int | None, start_at: StartTime | None, now: float) -> None:
    new.priority = 0 if priority is None else checked_priority(priority)
    if start_at is not None and (at := start_time(start_at, now)) > (new.not_before or now):
        new.not_before = at


def pass_on_output(previous: JsonObject, new: NewRun) -> None:
    """Give a scheduled run the output of the one before it, which is masked as it was stored."""
    if previous["output"] is not None:
        new.request["previous"] = previous["output"]
        new.context |= {MARKER: previous[MARKER]} if MARKER in previous else {}


async def create_run(engine: Engine, new: NewRun, *, detach: bool = False) -> RunRecord:
    """Return once the run is on disk. Unless it is detached, this worker begins it at once if it has room.

    An id that exists gives that run, or a `Conflict` if it was started with another request.
    """
    can_begin = not (new.flow or new.not_before) and (not new.needs_deps or engine.programs.has_deps())
    owned = can_begin and not detach and engine.worker.reserve(new.caller.tenant)
    try:
        first, started = _first_append(engine, new, owned)
        first.blobs = await compress_large(first.blobs)
        # Shielded: a run stored as this worker's must be adopted, even if the caller has gone.
        created = engine.store.journals.create(first)
        created.add_done_callback(lambda done: _on_created(engine, done, new, first.run, started, owned))
    except BaseException:
        if owned:
            engine.worker.unreserve(new.caller.tenant)
        raise
    record = await asyncio.shield(created)
    if record.request_digest != first.run.request_digest:
        raise Conflict(f"run {record.id} exists, and was started with another request")
    if record.uid != first.run.uid and new.bound:
        await bind_again(engine, record, new.bound, new.is_private)
    return record


async def bind_again(engine: Engine, run: RunRecord, bound: Runnable, is_private: bool) -> None:
    """A run that is at rest goes on with the new object. One under way keeps its own, as after a double click."""
    worker, is_under_way = engine.worker, run.status in ("queued", "running")
    if run.kind != "python" or run.status == "succeeded" or (worker.bindings.get(run.uid) and is_under_way):
        return
    worker.bindings.bind(run.uid, bound)
    worker.bindings.note_status(run.uid, run.status)
    if worker.serves(run.name) and not (is_under_way and await worker.is_bound_elsewhere(run)):
        await engine.store.runs.bind(run, worker.id if is_private else None)


def _first_append(engine: Engine, new: NewRun, owned: bool) -> tuple[Append, Event]:
    host, caller = engine.host, new.caller
    uid, now = host.new_uid(), host.clock.now()
    for label, what in ((new.id, "a run's id"), (new.thread, "a thread's name"), (caller.user, "a user's name")):
        if label is not None:
            require_label(label, what)
    forked = [new.context["fork"]["digest"]] if "fork" in new.context else []
    record = RunRecord(
        *(uid, caller.tenant, new.id or uid[:20], new.name, new.kind, new.version, caller.user, new.snapshot),
        request_digest=request_digest(new.name, new.request, new.thread, caller.user, *forked),
        created_at=now,
        thread=new.thread,
        bound_to=engine.worker.id if new.is_private and engine.worker.serves(new.name) else None,
        next_seq=1 + len(new.inherited),
        tags=json.dumps(new.tags) if new.tags else None,
        needs_deps=new.needs_deps or engine.programs.has_deps(),
        priority=new.priority,
    )
    if owned:
        record.status, record.owner, record.epoch = "running", engine.worker.id, 1
    else:
        record.wake_at, record.not_before, record.flow = new.not_before or now, new.not_before, new.flow
    data = {"request": new.request, "by": caller.user, "roles": list(caller.roles), **new.context}
    data |= {"permissions": list(caller.permissions), "tasks": new.tasks}
    data |= {"tags": new.tags} if new.tags else {}
    data |= {"deps": True} if record.needs_deps else {}
    first = Append(record, blobs=list(new.files), thread_owner=new.thread_owner)
    if len(body := encode(data)) > blobs.INLINE_BYTES:
        data, spilled = blobs.spill(data)
        first.blobs += spilled
        body = encode(data)
    started = Event(0, Kind.RUN_STARTED, "", now, data)
    first.add(started, body)
    for event in new.inherited:
        first.add(event, encode(event.data))
    return first, started


def _on_created(
    engine: Engine, created: asyncio.Future[RunRecord], new: NewRun, wanted: RunRecord, started: Event, owned: bool
) -> None:
    if owned:
        engine.worker.unreserve(wanted.tenant)
    if created.cancelled():
        return
    if error := created.exception():
        if isinstance(error, StoreUnavailable):  # Its commit may have succeeded, and lost only its reply.
            engine.worker.disown(wanted.uid)
        return
    if (record := created.result()).uid != wanted.uid:
        return
    if new.bound:
        engine.worker.bindings.bind(record.uid, new.bound)
    engine.host.announce(record, [started])
    if owned and record.owner == engine.worker.id:
        engine.worker.adopt(record, [started, *new.inherited])
    else:
        engine.store.notifications.publish(DUE)


async def _versions(
    engine: Engine, catalog: Catalog, ref: str, caller: Caller, thread: str | None, id: str | None
) -> JsonObject:
    """What the rollouts give a new run. One that names a version of its own takes no part in that rollout."""
    chosen = []
    for rollout in await engine.rollouts.current():
        version = rollout.version_for(caller.tenant, caller.user, thread, id or engine.host.token())
        exists = version in catalog.versions(rollout.name, tool=rollout.kind == "tool")
        if exists and not ref.startswith(f"{rollout.name}@"):
            chosen.append((rollout, version))
    return assignment(chosen)


def _with_files(params: object) -> tuple[Json, list[Blob]]:
    files: list[Blob] = []
    try:
        require_shallow(values := to_json_with_files(params, "params", files), "params")
        return values, files
    except BadValue as error:
        raise UsageError(error.message, code="bad_params") from None
