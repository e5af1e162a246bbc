"""Replay: a program runs over a recording as it would on resume, but enters finished scopes and executes nothing."""

import asyncio
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from random import Random

from hames.clock import Clock
from hames.dispatch.programs import Program
from hames.evals.answers import inherited_events
from hames.evals.difference import describe_difference
from hames.evals.fork_guard import is_inherited_model_call
from hames.evals.recording import Recording
from hames.journal import paths
from hames.journal.events import Event, Kind, stored_data
from hames.journal.paths import REDO
from hames.journal.secrets import Secrets
from hames.journal.state import RunState
from hames.journal.values import Json, JsonObject
from hames.kernel.execution import advance
from hames.kernel.host import Host
from hames.kernel.run import ActiveRun, Block, Lost, Park
from hames.kernel.understudy import Asking
from hames.store.conversations import ThreadBlocks
from hames.store.journals import Append
from hames.store.store import IN_MEMORY, Store, open_store

_CODE_BLOCKS = ("diverged", "crashing")
_FAILURES = (Kind.STEP_FAILED, Kind.SCOPE_FAILED)


@dataclass(frozen=True, slots=True)
class Difference:
    kind: str  # changed, new, missing or ending
    path: str
    message: str
    diff: list[str] = field(default_factory=list)
    recorded: Json = None
    current: Json = None

    def __str__(self) -> str:
        return "\n  ".join([self.message, *self.diff])


@dataclass(frozen=True, slots=True)
class Replay:
    """`status`, `output` and `error` are those that today's definitions come to."""

    run: str
    requests: int
    difference: Difference | None
    ending: Difference | None  # the requests are the same, and the run ends otherwise
    status: str
    output: Json
    error: JsonObject | None

    def to_json(self) -> JsonObject:
        return asdict(self) | {"same": self.difference is None}


async def replay(recording: Recording, program: Program) -> Replay:
    """Whatever the program records goes to a store of its own, in memory."""
    clock = Clock()
    async with await open_store(IN_MEMORY, Path(), clock) as store:
        host = Host(store, clock, Random(0))
        try:
            run, listener = await _prepare(host, recording, program)
            await advance(run, program.body)
            if isinstance(run.halted, Lost) and run.halted.error:
                raise run.halted.error
            ended = (
                await store.blobs.restore(run.record.tenant, stored_data(run.state.ended)) if run.state.ended else {}
            )
        finally:
            host.close()
    difference = _changed(run) or _new(run, listener, recording) or _missing(run, recording, ended)
    ending = None if difference else _other_ending(recording, ended, program.secrets)
    requests = sum("request" in asked.data for asked in recording.state.requests.values())
    status = ended.get("status", recording.state.status)
    return Replay(recording.run.id, requests, difference, ending, status, ended.get("output"), ended.get("error"))


class _Listener:
    """Holds each request that has no outcome, since the recorded run may have stopped it for another's failure."""

    def __init__(self, started: JsonObject) -> None:
        self.unrecorded: dict[str, Asking] = {}
        self._started = started

    async def consider(self, asking: Asking) -> None:
        run = asking.scope.run
        waits_to_redo = any(path.endswith(REDO) and paths.is_inside(path, asking.path) for path in run.state.waits)
        if asking.path not in run.state.requests and asking.path + REDO not in run.state.requests and not waits_to_redo:
            self.unrecorded[asking.path] = asking
        try:
            while True:
                await asking.scope.branch.rest()
        except asyncio.CancelledError:
            if not run.halted:
                self.unrecorded.pop(asking.path, None)
            raise

    def excuses(self, asked: Event) -> bool:
        return is_inherited_model_call(self._started, asked)


async def _prepare(host: Host, recording: Recording, program: Program) -> tuple[ActiveRun, _Listener]:
    record = replace(recording.run, thread=None, turn=None, held=False, status="running", owner="replay", epoch=1)
    record.next_seq = recording.events[-1].seq + 1
    record.crashes = record.mail_posted = record.mail_read = 0
    await host.store.journals.create(Append(record, blobs=recording.files))
    await _file_earlier_turns(host.store, recording)
    run = ActiveRun(host, record, recording.events, program.secrets)
    _reopen(run.state)
    run.understudy = listener = _Listener(run.state.started.data)
    return run, listener


async def _file_earlier_turns(store: Store, recording: Recording) -> None:
    if memory := recording.memory():
        filed = ThreadBlocks(store.database, store.commits, recording.run.tenant, memory["thread"])
        await filed.file(memory["head"]["end"] - len(recording.blocks), [(block, "") for block in recording.blocks])


def _reopen(state: RunState) -> None:
    """Forget the ends of the run and its scopes. What a fork inherited was never its own work."""
    inherited = inherited_events(state.started.data)
    state.ended, state.status, state.mail = None, "running", {}
    state.outcomes = {
        path: outcome for path, outcome in state.outcomes.items() if path not in state.scopes or outcome.seq < inherited
    }
    state.waits = {path: wait for path, wait in state.waits.items() if wait.data["kind"] not in _CODE_BLOCKS}


def _changed(run: ActiveRun) -> Difference | None:
    if not isinstance(block := run.halted, Block):
        return None
    path, recorded, current = paths.shown(block.path), block.shown.get("recorded"), block.shown.get("current")
    if not (recorded and current):
        return Difference("changed", path, block.shown["message"])
    if recorded["type"] != current["type"]:
        message = f"{path} was a step of type {recorded['type']}, and is now of type {current['type']}"
    else:
        message = f"the {current['type']} request at {path} differs"
    recorded, current = recorded["request"], current["request"]
    return Difference("changed", path, message, describe_difference(recorded, current), recorded, current)


def _new(run: ActiveRun, listener: _Listener, recording: Recording) -> Difference | None:
    """A run that was cut short would have gone on to requests that are not in its recording."""
    state = recording.state
    was_cut_short = state.status in ("queued", "running", "cancelled") or any(
        wait.data["kind"] in _CODE_BLOCKS for wait in state.waits.values()
    )
    if was_cut_short or not (isinstance(run.halted, Park) and listener.unrecorded):
        return None
    asking = next(iter(listener.unrecorded.values()))
    path, request = paths.shown(asking.path), run.recorder.secrets.redact(asking.request)
    message = f"there is a new {asking.type} request at {path}"
    return Difference("new", path, message, describe_difference({}, request), None, request)


def _missing(run: ActiveRun, recording: Recording, ended: JsonObject) -> Difference | None:
    for unreached in run.order.unreached():
        asked = recording.state.requests.get(unreached)
        if asked and "request" in asked.data and not _may_be_passed_over(recording, asked):
            path, request = paths.shown(unreached), asked.data["request"]
            message = f"the recorded {asked.data['type']} request at {path} is no longer made"
            if "error" in ended:
                message += f", and the run fails: {ended['error']['message']}"
            return Difference("missing", path, message, describe_difference(request, {}), request)
    return None


def _may_be_passed_over(recording: Recording, asked: Event) -> bool:
    """A fork's questions and inheritance are none of the program's, nor is what dealt with a failure since retried."""
    if asked.path.endswith(REDO) or asked.seq < inherited_events(recording.state.started.data):
        return True
    for retry in (each for retries in recording.state.retries.values() for each in retries):
        if asked.seq < retry.seq and paths.is_inside(asked.path, retry.path):
            since = (event for event in recording.events[: asked.seq] if event.kind in _FAILURES)
            if any(event.data["error"]["path"] == retry.data["error"]["path"] for event in since):
                return True
    return False


def _other_ending(recording: Recording, ended: JsonObject, secrets: Secrets) -> Difference | None:
    if not ended or recording.state.ended is None or recording.state.status == "cancelled":
        return None
    recorded, current = (
        secrets.redact(
            {"status": data["status"], "output": data["output"], "error": data.get("error", {}).get("message")}
        )
        for data in (secrets.unmask(each, even_changed=True) for each in (recording.state.ended.data, ended))
    )
    diff = describe_difference(recorded, current)
    return Difference("ending", "", "the run ends otherwise", diff, recorded, current) if diff else None
