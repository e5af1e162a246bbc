"""Replays a recording with today's definitions, and describes the first difference.

The program runs as it would on resume, except that it enters finished scopes and executes no step.
"""

import asyncio
import difflib
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from random import Random

from hames.clock import Clock
from hames.evals.interceptors import inherited_events, is_inherited_model_call
from hames.evals.recording import Recording
from hames.journal import paths
from hames.journal.events import Event, Kind, stored_data
from hames.journal.paths import REDO
from hames.journal.secrets import Secrets
from hames.journal.state import RunState
from hames.journal.values import Json, JsonObject
from hames.kernel.execution import Execution, Program
from hames.kernel.halts import Blocked, Lost, Park
from hames.kernel.host import Host
from hames.kernel.interceptor import PendingStep
from hames.kernel.view import RunView
from hames.store.store import IN_MEMORY, open_store
from hames.store.tables.journals import Append
from hames.store.tables.thread_blocks import ThreadBlocks

_CODE_FAULT_WAITS = ("diverged", "crashing")
_FAILURES = (Kind.STEP_FAILED, Kind.SCOPE_FAILED)
CONTEXT_CHARS = 60
MAX_CHANGE_CHARS = 400
MAX_FIELDS = 20
MAX_MATCHED_WORDS = 5000  # Matching takes quadratic time.
_ABSENT = object()
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[^\W\u2e80-\u9fff]+|\s+|.", re.DOTALL)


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
    """The result of a replay. `status`, `output` and `error` are what today's definitions produce."""

    run: str
    requests: int
    difference: Difference | None
    ending: Difference | None  # Set if the requests are the same but the run ends differently.
    status: str
    output: Json
    error: JsonObject | None

    def to_json(self) -> JsonObject:
        return asdict(self) | {"same": self.difference is None}


async def replay(recording: Recording, program: Program) -> Replay:
    """The program writes to a temporary in-memory store, so a replay changes nothing."""
    clock = Clock()
    async with await open_store(IN_MEMORY, Path(), clock) as store:
        host = Host(store, clock, Random(0))
        try:
            interceptor = _ReplayInterceptor(recording.state.started.data)
            run = await _prepare(host, recording, replace(program, interceptor=interceptor.for_run, is_exact=True))
            await run.advance()
            if isinstance(run.halted, Lost) and run.halted.error:
                raise run.halted.error
            last = run.view.state.ended
            ended = await store.blobs.restore(run.record.tenant, stored_data(last)) if last else {}
        finally:
            host.close()
    difference = (
        _changed_request(run) or _new_request(run, interceptor, recording) or _missing_request(run, recording, ended)
    )
    ending = None if difference else _other_ending(recording, ended, program.secrets)
    requests = sum("request" in asked.data for asked in recording.state.requests.values())
    status = ended.get("status", recording.state.status)
    return Replay(recording.run.id, requests, difference, ending, status, ended.get("output"), ended.get("error"))


class _ReplayInterceptor:
    """Holds each step that has no outcome, because the recorded run may have stopped it when another step failed."""

    def __init__(self, started: JsonObject) -> None:
        self.unrecorded: dict[str, PendingStep] = {}
        self._started = started

    async def for_run(self, _: RunView) -> "_ReplayInterceptor":
        return self

    async def consider(self, pending: PendingStep) -> None:
        run = pending.run
        # A step may wait for an approval to redo it, or for its target, before it records its request.
        inside = (wait for path, wait in run.state.waits.items() if paths.is_inside(path, pending.path))
        is_waiting = any(wait.path.endswith(REDO) or "type" not in wait.data for wait in inside)
        is_recorded = pending.path in run.state.requests or pending.path + REDO in run.state.requests
        if not (is_recorded or is_waiting):
            self.unrecorded[pending.path] = pending
        try:
            await pending.hold()
        except asyncio.CancelledError:
            if not pending.is_run_halted:
                self.unrecorded.pop(pending.path, None)
            raise

    def excuses(self, asked: Event) -> bool:
        return is_inherited_model_call(self._started, asked)


async def _prepare(host: Host, recording: Recording, program: Program) -> Execution:
    record = replace(recording.run, thread=None, turn=None, held=False, status="running", owner="replay", epoch=1)
    record.next_seq = recording.events[-1].seq + 1
    record.crashes = record.mail_posted = record.mail_read = 0
    await host.store.journals.create(Append(record, blobs=recording.files))
    for memory in recording.memories()[-1:]:  # An agent reads its earlier turns from the store.
        turns = ThreadBlocks(host.store.database, host.store.commits, recording.run.tenant, memory["thread"])
        await turns.put(memory["head"]["end"] - len(recording.blocks), recording.blocks)
    run = Execution(host, record, recording.events, program)
    _reopen(run.view.state)
    return run


def _reopen(state: RunState) -> None:
    """Forget that the run and its scopes ended, but for the scopes that its code did not end.

    A fork never ran those that it inherited, and a failed undo is ended by a person's answer.
    """
    inherited = inherited_events(state.started.data)
    state.ended, state.status, state.mail = None, "running", {}
    state.outcomes = {
        path: outcome
        for path, outcome in state.outcomes.items()
        if path not in state.scopes or outcome.seq < inherited or "mail" in outcome.data
    }
    # An undo that has failed is entered again too, and opens its wait anew.
    reopened = (*_CODE_FAULT_WAITS, "undo_failed")
    state.waits = {path: wait for path, wait in state.waits.items() if wait.data["kind"] not in reopened}


def _changed_request(run: Execution) -> Difference | None:
    if not isinstance(block := run.halted, Blocked):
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


def _new_request(run: Execution, interceptor: _ReplayInterceptor, recording: Recording) -> Difference | None:
    """New requests are no difference if the recorded run was cut short, because it might have made them later."""
    state = recording.state
    was_cut_short = state.status in ("queued", "running", "cancelled") or any(
        wait.data["kind"] in _CODE_FAULT_WAITS for wait in state.waits.values()
    )
    if was_cut_short or not (isinstance(run.halted, Park) and interceptor.unrecorded):
        return None
    pending = next(iter(interceptor.unrecorded.values()))
    path, request = paths.shown(pending.path), run.view.secrets.redact(pending.request)
    message = f"there is a new {pending.type} request at {path}"
    return Difference("new", path, message, describe_difference({}, request), None, request)


def _missing_request(run: Execution, recording: Recording, ended: JsonObject) -> Difference | None:
    for unreached in run.unreached():
        asked = recording.state.requests.get(unreached)
        if asked and "request" in asked.data and not _may_be_passed_over(recording, asked):
            path, request = paths.shown(unreached), asked.data["request"]
            message = f"the recorded {asked.data['type']} request at {path} is no longer made"
            if "error" in ended:
                message += f", and the run fails: {ended['error']['message']}"
            return Difference("missing", path, message, describe_difference(request, {}), request)
    return None


def _may_be_passed_over(recording: Recording, asked: Event) -> bool:
    """True for a fork's redo approvals and inherited steps, and for steps that handled a failure since retried."""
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

    def comparable(masked: JsonObject) -> Json:
        data = secrets.unmask(masked, even_changed=True)
        error = data.get("error", {}).get("message")
        return secrets.redact({"status": data["status"], "output": data["output"], "error": error})

    recorded, current = comparable(recording.state.ended.data), comparable(ended)
    diff = describe_difference(recorded, current)
    return Difference("ending", "", "the run ends otherwise", diff, recorded, current) if diff else None


def describe_difference(recorded: Json, current: Json) -> list[str]:
    """Return one line for each field that differs. `[-this-]` is the recorded text, and `{+this+}` the current."""
    lines = list(itertools.islice(_diff_fields(recorded, current, ""), MAX_FIELDS + 1))
    return lines if len(lines) <= MAX_FIELDS else [*lines[:MAX_FIELDS], "..."]


def _diff_fields(old: Json, new: Json, place: str) -> Iterator[str]:
    if old == new:
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from _diff_fields(old.get(key, _ABSENT), new.get(key, _ABSENT), f"{place}.{key}" if place else key)
    elif isinstance(old, list) and isinstance(new, list):
        for index, pair in enumerate(itertools.zip_longest(old, new, fillvalue=_ABSENT)):
            yield from _diff_fields(pair[0], pair[1], f"{place}[{index}]")
    else:
        change = (
            _diff_text(old, new) if isinstance(old, str) and isinstance(new, str) else _marked(_text(old), _text(new))
        )
        yield (f"{place}: {change}" if place else change).replace("\n", "\\n")


def _diff_text(old: str, new: str) -> str:
    before, after = _WORD.findall(old), _WORD.findall(new)
    head = _common_prefix_length(before, after)
    tail = _common_prefix_length(before[head:][::-1], after[head:][::-1])
    opening, closing = "".join(before[:head]), "".join(before[len(before) - tail :])
    middle = _diff_words(before[head : len(before) - tail], after[head : len(after) - tail])
    opening = opening if len(opening) <= CONTEXT_CHARS else f"...{opening[-CONTEXT_CHARS:]}"
    closing = closing if len(closing) <= CONTEXT_CHARS else f"{closing[:CONTEXT_CHARS]}..."
    return opening + "".join(middle) + closing


def _common_prefix_length(first: list[str], second: list[str]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


def _diff_words(before: list[str], after: list[str]) -> Iterator[str]:
    if max(len(before), len(after)) > MAX_MATCHED_WORDS:
        yield _marked("".join(before), "".join(after))
        return
    matcher = difflib.SequenceMatcher(str.isspace, before, after, autojunk=False)
    for verb, start, end, new_start, new_end in matcher.get_opcodes():
        old, new = "".join(before[start:end]), "".join(after[new_start:new_end])
        yield _shortened(old, 2 * CONTEXT_CHARS) if verb == "equal" else _marked(old, new)


def _marked(old: str, new: str) -> str:
    old, new = _shortened(old, MAX_CHANGE_CHARS), _shortened(new, MAX_CHANGE_CHARS)
    return (old and f"[-{old}-]") + (new and f"{{+{new}+}}")


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}...{text[-most // 2 :]}"


def _text(value: Json) -> str:
    return "" if value is _ABSENT else json.dumps(value, ensure_ascii=False)
