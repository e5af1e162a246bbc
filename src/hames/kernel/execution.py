"""Advancing a run: read its mail, run its program over its journal, and record how that came to a halt."""

import asyncio
import contextvars
import traceback
from functools import partial
from typing import Any, assert_never

from hames.errors import HamesError, StepError
from hames.journal import paths
from hames.journal.events import BLOCKING_WAITS, Event, Kind, error_to_json
from hames.journal.values import Json, JsonObject
from hames.kernel.branches import Branch
from hames.kernel.order import JournalOrder
from hames.kernel.run import ActiveRun, Block, Cancel, Finish, HandOver, Lost, Park
from hames.kernel.scope import Body, Scope
from hames.store.journals import Release

MAX_CRASHES = 5
UNWIND_GRACE_S = 5


async def advance(run: ActiveRun, program: Body[Json]) -> None:
    """Return once the run has been released, or lost. `run.halted` says which."""
    await run.load_request_and_mail()
    if run.has_mail:
        await run.read_mail()
    _before_program(run)
    if not run.halted:
        run.order = JournalOrder(run.state)
        # A fresh context, so that nothing set by whoever started the run leaks into it.
        contextvars.Context().run(
            Branch, run.activity, lambda branch: _main(run, branch, program), partial(_on_end, run)
        )
        try:
            await run.on_halt
        except asyncio.CancelledError:  # The event loop is ending, and no branch may outstay it.
            run.halt(Lost())
            raise
        if unwinding := [branch.task for branch in run.activity.branches if branch.task]:
            await asyncio.wait(unwinding, timeout=UNWIND_GRACE_S)
    try:
        await _conclude(run)
    except asyncio.CancelledError:
        if not isinstance(run.halted, Lost):
            raise
    finally:
        run.recorder.abandon()


def _before_program(run: ActiveRun) -> None:
    state, recorder = run.state, run.recorder
    run.waits.deliver_mail()
    retry = run.unused_mail(Kind.RETRY)
    if retry and state.ended:
        fields = {"mail": retry.seq, "error": state.ended.data["error"], "permissions": retry.data["permissions"]}
        recorder.record(Kind.SCOPE_RETRIED, "", fields)
    elif retry:
        recorder.record(Kind.RUN_RESUMED, "", {"mail": retry.seq})
    run.grants += [event.data["permissions"] for event in state.retries.get("", [])[-1:]]
    run.act_on_mail()
    if state.ended:
        run.halt(Park(None))
    for wait in list(state.waits.values()):
        if wait.data["kind"] in ("diverged", "crashing") and not run.halted:
            _reconsider(run, wait, retried=retry is not None)
    if run.record.crashes >= MAX_CRASHES:
        run.halt(Block("crashing", "", {"message": f"its worker died {MAX_CRASHES} times in a row while running it"}))


def _reconsider(run: ActiveRun, block: Event, retried: bool) -> None:
    """Changed code gets another try whenever the run wakes. A run that kills workers gets one only on request."""
    answer = next((mail for mail in run.state.mail.values() if mail.data.get("wait") == block.data["id"]), None)
    if not (answer or retried or block.data["kind"] == "diverged"):
        run.halt(Park(None))
        return
    run.recorder.record(Kind.WAIT_CLOSED, block.path, {"mail": answer.seq} if answer else {})
    if answer and answer.data["data"]["resolution"] == "fail":
        run.halt(Finish(error=StepError(block.data["shown"]["message"], code=block.data["kind"])))


async def _main(run: ActiveRun, branch: Branch[Any], program: Body[Json]) -> Finish:
    if run.record.epoch > 1 or run.state.status != "running":
        run.recorder.record(Kind.RUN_RESUMED, "", {"worker": run.record.owner})
    result = await program(Scope(run, branch))
    finish = result if isinstance(result, Finish) else Finish(result)
    if run.state.intents and not finish.error:
        await run.await_resolutions(branch, "")
    output = await run.recorder.to_json_off_loop(finish.output, "the run's output")
    return Finish(output, finish.error, finish.stop_reason)


def _on_end(run: ActiveRun, main: Branch[Finish]) -> None:
    if run.halted:
        return
    try:
        run.halt(run.cancelling or main.result())
    except Exception as error:
        run.halt(Finish(error=error))


async def _conclude(run: ActiveRun) -> None:
    match halt := run.halted:
        case Finish():
            await _end(run, "failed" if halt.error else "succeeded", _describe_finish(halt))
        case Cancel():
            await _end(run, "cancelled", _describe_cancel(run, halt.mail))
        case Block():
            run.waits.open(halt.path + ":blocked", halt.kind, halt.shown)
            await _park(run, None)
        case Park():
            await _park(run, halt.wake_at)
        case HandOver():
            await _release(run, Release("queued", run.clock.now()))
        case Lost() | None:
            pass
        case _:
            assert_never(halt)


async def _end(run: ActiveRun, status: str, fields: JsonObject) -> None:
    for path in run.state.intents:
        await run.waits.open_doubt(path, "the run ended while it was in flight")
    ended = run.recorder.record(Kind.RUN_ENDED, "", {"status": status, **fields})
    await run.recorder.release(Release(status, ended_at=ended.at))


async def _park(run: ActiveRun, wake_at: float | None) -> None:
    if ended := run.state.ended:
        await _release(run, Release(ended.data["status"], ended_at=ended.at))
    else:
        blocked = any(wait.data["kind"] in BLOCKING_WAITS for wait in run.state.waits.values())
        await _release(run, Release("blocked" if blocked else "waiting", wake_at))


async def _release(run: ActiveRun, release: Release) -> None:
    run.recorder.record(Kind.RUN_PARKED, "", {"status": release.status})
    await run.recorder.release(release)


def _describe_finish(finish: Finish) -> JsonObject:
    fields = {"output": finish.output}
    if finish.error:
        fields["error"] = error_to_json(finish.error, "")
        if not isinstance(finish.error, HamesError):
            fields["detail"] = {"traceback": "".join(traceback.format_exception(finish.error))}
    if finish.stop_reason:
        fields["stop_reason"] = finish.stop_reason
    return fields


def _describe_cancel(run: ActiveRun, mail: Event) -> JsonObject:
    message = f"cancelled by {mail.data['by']}"
    if run.unstopped:
        message += f"; could not be stopped and may still finish: {', '.join(map(paths.shown, run.unstopped))}"
    fields = {"output": None, "error": {"code": "cancelled", "message": message, "path": ""}, "mail": mail.seq}
    is_agent = run.record.kind == "agent" or run.state.started.data.get("agent")
    return fields | {"stop_reason": "user"} if is_agent else fields
