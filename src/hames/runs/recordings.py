"""Recording, replaying and forking the runs of an engine."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from hames.definitions.base import label_of
from hames.definitions.settings import load_settings
from hames.definitions.wording import unknown
from hames.errors import NotFound, UsageError
from hames.evals.fork import UNEDITED, ForkRequest, plan_fork, stored
from hames.evals.interceptors import with_interceptor
from hames.evals.recording import Recording, load_files, read_recording, record
from hames.evals.replay import Replay, replay
from hames.journal.values import JsonObject, decode
from hames.kernel.execution import Program
from hames.kernel.together.children import MAX_CHILDREN
from hames.runs.caller import Caller
from hames.runs.starting import NewRun, limit_flow
from hames.runs.views import whole_events
from hames.runtime.catalog import PLAN, TRIAL, Catalog, Runnable, from_tool
from hames.runtime.deps import Absent
from hames.runtime.engine import Engine
from hames.runtime.programs import body_of, stop_reason_if_cancelled
from hames.store.records import RunRecord, require_native
from hames.store.store import IN_MEMORY
from hames.store.tables.blobs import SNAPSHOT_TENANT


async def recording_of(engine: Engine, run: RunRecord) -> Recording:
    snapshot = await snapshot_of(engine, run)
    recording = await record(engine.store, run, await whole_events(engine.store, run), snapshot["discovered"])
    if run.synced_by:  # templates saw the device's names, and its threads stayed there
        recording.run, recording.blocks = replace(run, **snapshot["identity"]), snapshot["blocks"]
    return recording


async def snapshot_of(engine: Engine, run: RunRecord) -> JsonObject:
    tenant = run.tenant if run.synced_by else SNAPSHOT_TENANT
    snapshot: JsonObject = decode(await engine.store.blobs.get(tenant, run.snapshot))
    return snapshot


async def replay_today(engine: Engine, recording: Recording, version: str | None = None) -> Replay:
    """MCP servers are taken to offer what they did then, so nothing is asked of them."""
    started = recording.state.started.data
    catalog = (await engine.catalogs.offline(recording.discovered)).for_run(started)
    runnable = _todays(catalog, recording.run, version)
    program = Program(
        body_of(runnable, catalog.services),
        catalog.secrets,
        stop_reason_if_cancelled=stop_reason_if_cancelled(recording.run, started),
    )
    program = replace(program, open_deps=_absent_deps) if started.get("deps") else program
    return await replay(recording, with_interceptor(program, started))


async def replay_tree(engine: Engine, run: RunRecord, version: str | None = None) -> list[Replay]:
    """Replay a run and then its descendants. `version` is for the run itself."""
    results = [await replay_today(engine, await recording_of(engine, run), version)]
    for child in await engine.store.runs.children(run, MAX_CHILDREN):
        results += await replay_tree(engine, child)
    return results


async def replay_file(file: Path, folder: Path, version: str | None, objects: Iterable[object] = ()) -> Replay:
    """It needs neither the project's store nor its secrets."""
    recording, settings = read_recording(file), load_settings(folder, for_replay=True)
    async with Engine(folder, settings=settings, store=IN_MEMORY, objects=objects) as engine:
        return await replay_today(engine, recording, version)


async def check_fork(engine: Engine, run: RunRecord, asked: ForkRequest, caller: Caller) -> NewRun:
    """The fork belongs to the source's user, and may do only what both that user and `caller` may."""
    require_native(run)
    catalog, source = await engine.catalog(), (await recording_of(engine, run)).current_generation()
    started = source.state.started.data
    require_model(engine, asked.model)
    runnable = _todays(catalog, run, asked.version)
    events, context = plan_fork(source, asked, caller.authorship(), caller.permissions, catalog.secrets)
    starter = replace(caller, user=run.username, roles=tuple(started["roles"]), permissions=started["permissions"])
    snapshot = await engine.catalogs.store_snapshot(catalog)
    new = NewRun(runnable.name, runnable.kind, snapshot, started["request"], starter, asked.id)
    new.version, new.tasks, new.context = runnable.version, runnable.tasks, context
    new.tags, new.needs_deps = run.tag_values, run.needs_deps
    new.priority = run.priority
    if runnable.flow:
        limit_flow(new, runnable.flow, engine.host.clock.now(), debounces=False)
    new.inherited, spilled = stored(events)
    edited = [] if asked.output is UNEDITED else await load_files(engine.store, run.tenant, asked.output)
    new.files = [*source.files, *edited, *spilled]
    return new


def require_model(engine: Engine, model: str | None) -> None:
    if model is not None and model not in engine.models.names():
        raise UsageError(unknown("model", model, engine.models.names()), code="unknown_model")


async def _absent_deps(*_: object) -> Absent:
    return Absent()


def _todays(catalog: Catalog, run: RunRecord, version: str | None) -> Runnable:
    """The version asked for; else the run's own, while the project has it; else the highest."""
    if run.kind == PLAN.kind:
        return PLAN
    if run.kind == TRIAL.kind:
        return TRIAL
    if run.kind == "tool":
        return from_tool(
            run.name, version or (run.version if run.version in catalog.versions(run.name, tool=True) else None)
        )
    try:
        return catalog.find(label_of(run.name, version or run.version))
    except NotFound:
        return catalog.find(label_of(run.name, version))
