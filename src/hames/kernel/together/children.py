"""Starting other runs from a run: its children, and its own next generation.

- A child is stored in the transaction that records its parent's step, so it starts exactly once. So do signals to it.
- It has its parent's user, definitions and permissions, and draws on the budgets around the step.
- Its end is mail to the parent, which then reads the result from the store and records it.
- A child whose effect is in doubt has no result yet, even if it has ended.
- A saga stops its children before it undoes anything.
- A parent that is retried retries each failed child whose result it still needs.
"""

import asyncio
import itertools
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn, cast

from hames.errors import StepError, UsageError
from hames.journal import blobs, paths
from hames.journal.blobs import Blob
from hames.journal.events import CANCEL_CHILD, SIGNAL_CHILD, START, Event, Kind, error_to_json
from hames.journal.payloads import CancelRequest, Ending, MailPayload, NamedSignal, RetryRequest, Sent, StepEnded
from hames.journal.values import Json, JsonObject, encode, files_in
from hames.kernel.branches import Branch
from hames.kernel.halts import Continue
from hames.kernel.run import ActiveRun
from hames.kernel.scope import Scope
from hames.kernel.steps import Attempt, Step
from hames.retries import pause_in_outage_s
from hames.store.records import RunRecord, request_digest
from hames.store.tables.blobs import compress_large
from hames.store.tables.inbox import Letter, Mail
from hames.store.tables.journals import Append

MAX_DEPTH = 16
MAX_CHILDREN = 10_000
LONGEST_POLL_S = 60.0
# What a child and a new generation take from the run's own start.
_PASSED_ON = ("by", "via", "key", "roles", "permissions", "versions", "model", "eval", "deps", "stream")
_KEPT_BY_GENERATIONS = ("tags", "tasks", "parent", "budgets", "fork", "rollouts")


@dataclass(slots=True)
class NewChild:
    """A checked request to start a child."""

    name: str
    kind: str
    version: str | None
    request: JsonObject
    id: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    detached: bool = False
    priority: int = 0
    not_before: float | None = None
    flow: str | None = None
    context: JsonObject = field(default_factory=dict)  # It is recorded with the start.
    bound: object = None  # The Python object to run, if it is not the project's.


async def start_child(scope: Scope, name: str, request: JsonObject, check: Callable[[], NewChild]) -> JsonObject:
    """Returns {id, uid, parent, detached}. `parent` is the uid of the run that the child reports to, if any."""
    run = scope._active

    async def execute(attempt: Attempt) -> JsonObject:
        run.require_no_bypass(scope._branch, attempt.path)
        new = check()
        if new.id and attempt.path in run.state.redone:
            new.id = await _next_free_id(run, new.id)
        first = await _first_append(scope, attempt.path, new)
        child = first.run
        if existing := new.id and await run.store.runs.find(child.tenant, new.id):
            if existing.request_digest != child.request_digest:
                raise StepError(f"run {new.id} exists, and was started with another request", code="conflict")
            return {"id": existing.id, "uid": existing.uid, "parent": None, "detached": True}
        if len(run.state.children) >= MAX_CHILDREN:
            raise StepError(f"a run may start {MAX_CHILDREN:,} children", code="too_many_children")

        def store(append: Append) -> None:
            append.for_children().new.append(first)
            if run.on_child:
                run.on_child(child, new.bound)

        attempt.commits_too = store
        return {"id": child.id, "uid": child.uid, "parent": child.parent_uid, "detached": new.detached}

    started: JsonObject = await scope.step(name, Step(START, request, execute))
    return started


async def signal_child(scope: Scope, name: str, child: JsonObject, signal: str, data: Json) -> None:
    run = scope._active

    async def execute(attempt: Attempt) -> None:
        if (record := await _find(run, child)).ended_at is not None:
            raise StepError(f"run {record.id} has already ended: it is {record.status}", code="conflict")
        _send(attempt, child, Kind.SIGNAL, NamedSignal(name=signal, data=data, **_sent(run)))

    await scope.step(name, Step(SIGNAL_CHILD, {"child": child["id"], "signal": signal, "data": data}, execute))


async def cancel_child(scope: Scope, name: str, child: JsonObject) -> None:
    """A child that has ended is left as it is."""

    async def execute(attempt: Attempt) -> None:
        _send(attempt, child, Kind.CANCEL, CancelRequest(force=False, **_sent(scope._active)))

    await scope.step(name, Step(CANCEL_CHILD, {"child": child["id"]}, execute))


async def child_result(scope: Scope, name: str, child: JsonObject, on_end: Callable[[str], Awaitable[None]]) -> Json:
    """Wait for a child's output, or raise its error. `on_end` gets the child's uid before the result is recorded."""
    run, branch, path, request = scope._active, scope._branch, scope._take(name), {"child": child["id"]}

    async def record(end: Awaitable[RunRecord]) -> None:
        try:
            await on_end((ended := await end).uid)
            ending = await _ending_of(run, ended, path)
        except StepError as error:
            ending = Ending(error=error_to_json(error, path))
        outcome = cast(StepEnded, {"type": "wait", **ending})
        run.recorder.record(Kind.STEP_FAILED if "error" in ending else Kind.STEP_DONE, path, outcome)

    def open_wait() -> Event:
        return run.waits.open(path, "child", request, type="child", request=request, until=None)

    with scope._waiting_at(path):
        try:
            if not await scope._recall(path, "child", request):
                await record(_await_end(run, branch, open_wait(), child, may_retry=True))
        except asyncio.CancelledError:
            # A saga takes the child for an effect in flight: if it succeeds after all, that must be undone.
            if run.halted or child["detached"] or not branch.in_action or branch.replays_only or branch.is_racing:
                raise
            branch.exposed, branch.owes_stop = False, True
            if path not in run.state.outcomes:
                if (await stop_child(run, branch, open_wait(), child)).status != "succeeded":
                    branch.expose()
                await record(_find(run, child))
    return await scope._value_at(path)


async def stop_child(run: ActiveRun, branch: Branch[Any], wait: Event, child: JsonObject) -> RunRecord:
    """Cancel an attached child, and rest at `wait` until it has ended with nothing in doubt."""
    if (mark := f"{wait.path}:cancel{wait.seq}") not in run.state.outcomes:
        await _send_with_mark(run, mark, child["uid"], Mail(Kind.CANCEL, CancelRequest(force=False, **_sent(run))))
    while True:
        try:
            return await _await_end(run, branch, wait, child, may_retry=False)
        except asyncio.CancelledError:  # A second stop was already on its way.
            if run.halted:
                raise


async def continue_as_new(scope: Scope, start: JsonObject) -> NoReturn:
    """`start` holds the new `request`, and any other field that the new generation starts with."""
    run, state = scope._active, scope._active.state
    scope._take(":continue")
    if scope.path:
        raise _cannot_continue("only the run's own workflow can, and not inside gather, map, race or an undo")
    if state.open_sagas:
        raise _cannot_continue("it is inside a saga")
    if scope.has_history() and not state.retries:
        scope.diverge("the code now continues as new before its recorded steps")
    if run.must_hold(scope._branch):
        await run.hold(scope._branch)
    await scope.wait_for_resolutions()
    below = await run.store.runs.under_way_below([run.record.uid]) if state.children else []
    if attached := [each.id for each in below if each.parent_uid == run.record.uid and not each.detached]:
        raise _cannot_continue(f"its child {attached[0]} is under way; await its result, or start it with detach=True")
    kept = {name: state.started.data[name] for name in _KEPT_BY_GENERATIONS if name in state.started.data}
    passed_on: JsonObject = await _passed_on(scope) | ({"data": []} if "fork" in kept else {})
    run.ensure_open(scope._branch)
    run.abort(Continue(kept | passed_on | start))


def _cannot_continue(reason: str) -> UsageError:
    return UsageError(f"the run cannot continue as new: {reason}", code="cannot_continue")


async def _passed_on(scope: Scope) -> JsonObject:
    state = scope._active.state
    started = state.started.data
    fields = {name: started[name] for name in _PASSED_ON if name in started}
    limits = [*started.get("limits", ()), *started.get("fork", {}).get("limits", ())]
    limits += [retry.data["permissions"] for retry in state.retries.get("", [])[-1:]]
    fields |= {"limits": list(map(list, dict.fromkeys(map(tuple, limits))))} if limits else {}
    return fields | ({"data": await scope.run.started_with("data")} if "eval" in started else {})


async def _next_free_id(run: ActiveRun, id: str) -> str:
    """A start that is taken again after an undo must not get its earlier child back."""
    for candidate in itertools.chain([id], (f"{id[:190]}~{number}" for number in itertools.count(2))):
        if await run.store.runs.find(run.record.tenant, candidate) is None:
            break
    return candidate


async def _first_append(scope: Scope, path: str, new: NewChild) -> Append:
    run, parent = scope._active, scope._active.record
    if (depth := run.state.started.data.get("parent", {}).get("depth", 0) + 1) > MAX_DEPTH:
        raise StepError(f"child runs may be nested {MAX_DEPTH} deep", code="too_deep")
    uid, now = run.host.new_uid(), run.clock.now()
    record = RunRecord(
        *(uid, parent.tenant, new.id or uid[:20], new.name, new.kind, new.version, parent.username, parent.snapshot),
        request_digest=request_digest(new.name, new.request, None, parent.username),
        created_at=now,
        next_seq=1,
        wake_at=new.not_before or now,
        bound_to=parent.owner if new.bound else None,
        tags=json.dumps(new.tags) if new.tags else None,
        needs_deps=parent.needs_deps,
        parent=parent.id,
        parent_uid=parent.uid,
        detached=new.detached,
        priority=new.priority,
        not_before=new.not_before,
        flow=new.flow,
    )
    root = run.state.started.data.get("parent", {}).get("root", parent.uid)
    data = await _passed_on(scope) | new.context | run.recorder.secrets.mask({"request": new.request})
    data["parent"] = {"id": parent.id, "uid": parent.uid, "root": root, "path": path, "depth": depth}
    data["parent"] |= {"trace": joined["id"]} if (joined := run.state.started.data.get("trace")) else {}
    data |= {name: value for name, value in (("tags", new.tags), ("budgets", await _share_budgets(scope))) if value}
    data, spilled = blobs.spill(data)
    files = [await scope.run.read_file(file) for file in files_in(new.request)]
    first = Append(record, blobs=await compress_large([*spilled, *(Blob.of(f.data, f.content_type) for f in files)]))
    first.add(Event(0, Kind.RUN_STARTED, "", now, data), encode(data))
    return first


async def _share_budgets(scope: Scope) -> list[JsonObject]:
    shared = []
    scope._share(allowances := scope._place.budget.allowances)
    for each in allowances:
        assert each.ledger
        await each.draw(may_refuse=False)
        owner, name, _ = each.ledger.share
        shared.append({"owner": owner, "name": name, "unit": each.unit, "limit": each.limit})
    return shared


def _sent(run: ActiveRun) -> Sent:
    return Sent(by=f"its parent, run {run.record.id}", sent_at=run.clock.now())


def _send(attempt: Attempt, child: JsonObject, kind: Kind, payload: MailPayload) -> None:
    letter = Letter(child["uid"], Mail(kind, payload), attempt.run.host.token())
    attempt.commits_too = lambda append: append.for_children().letters.append(letter)


async def _send_with_mark(run: ActiveRun, mark: str, uid: str, mail: Mail) -> None:
    """Commit mail together with an outcome at the path `mark`, which tells a resume that it has been sent."""
    run.recorder.record(Kind.STEP_DONE, mark, StepEnded(type="choice", instant=True, output=None))
    run.recorder.pending.for_children().letters.append(Letter(uid, mail, run.host.token()))
    await run.recorder.commit()


async def _find(run: ActiveRun, child: JsonObject) -> RunRecord:
    if found := await run.store.runs.by_uids([child["uid"]]):
        return found[0]
    if run.state.status_of_child(child["id"]) == "taken":
        raise StepError(f"another run took the id {child['id']} first", code="conflict")
    raise StepError(f"run {child['id']} has been erased", code="not_found")


async def _await_end(
    run: ActiveRun, branch: Branch[Any], wait: Event, child: JsonObject, *, may_retry: bool
) -> RunRecord:
    """A run that another one started sends no mail here, so it is polled."""
    state, is_own = run.state, child["parent"] == run.record.uid
    looked_after: object = None if is_own and not state.retries else wait
    while True:
        news = state.child_ends.get(child["id"])
        if news is not looked_after or not is_own:
            looked_after, record = news, await _find(run, child)
            has_ended = record.ended_at is not None and not record.needs_answer
            if has_ended and not (is_own and may_retry and await _retry(run, wait.path, record)):
                return record
            if state.child_ends.get(child["id"]) is not news:
                continue
        pause_s = pause_in_outage_s(run.clock.now() - wait.at, LONGEST_POLL_S)
        await run.waits.rest(branch, wait.path, None if is_own else run.clock.now() + pause_s)


async def _retry(run: ActiveRun, path: str, child: RunRecord) -> bool:
    """Retry a child once for each retry of its parent that came after it had failed, or whose end had cancelled it."""
    state = run.state
    around = [event for each in ("", *paths.ancestors(path)) for event in state.retries.get(each, ())]
    if child.status == "succeeded" or not (retry := max(around, key=lambda event: event.seq, default=None)):
        return False
    mark = f"{path}:retry{retry.seq}"
    is_from_before = child.created_at < retry.at and (child.status == "cancelled" or (child.ended_at or 0) <= retry.at)
    cancels = (asked for asked in state.requests.values() if asked.data["type"] == CANCEL_CHILD)
    if (
        not is_from_before
        or mark in state.outcomes
        or any(each.data["request"]["child"] == child.id for each in cancels)
    ):
        return False
    permissions = (retry if "permissions" in retry.data else state.started).data["permissions"]
    await _send_with_mark(run, mark, child.uid, Mail(Kind.RETRY, RetryRequest(permissions=permissions, **_sent(run))))
    return True


async def _ending_of(run: ActiveRun, child: RunRecord, path: str) -> Ending:
    stored = await run.store.blobs.restore(child.tenant, await run.store.journals.summary(child))
    summary = run.recorder.secrets.unmask(stored, even_changed=True)
    if error := summary["error"]:
        state = "failed" if child.status == "failed" else "was cancelled"
        message = f"run {child.id} of {child.name} {state}: {error['message']}"
        return Ending(error=error_to_json(StepError(message, code=error["code"], details={"run": child.id}), path))
    await run.recorder.hold_files(summary["output"])
    return Ending(output=summary["output"])
