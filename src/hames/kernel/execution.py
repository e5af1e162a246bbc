"""Advancing a run: read its mail, run its program over its journal, and record why the program halted."""

import asyncio
import contextvars
import logging
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, assert_never, cast

from hames.errors import HamesError, StepError
from hames.journal import paths
from hames.journal.events import BLOCKING_WAITS, Event, Kind, error_to_json
from hames.journal.payloads import RunContinued, RunEnded, RunParked, RunResumed, ScopeRetried, WaitClosed
from hames.journal.secrets import Secrets, shorten
from hames.journal.values import Json, JsonObject
from hames.kernel.branches import Branch
from hames.kernel.halts import Blocked, Cancel, Continue, Finish, Halt, HandOver, Lost, Park
from hames.kernel.host import Host
from hames.kernel.interceptor import StepInterceptor
from hames.kernel.limits import Budget, inherited_budget
from hames.kernel.order import JournalOrder
from hames.kernel.run import ActiveRun
from hames.kernel.scope import Body, Scope
from hames.kernel.steps import Place, is_being_cancelled
from hames.kernel.view import RunView
from hames.retries import pause_in_outage_s
from hames.store.records import RunRecord
from hames.store.tables.journals import Release

MAX_CRASHES = 5
UNWIND_GRACE_S = 5
DEPS_TIMEOUT_S = 60
DEPS_WAIT = ":deps"

log = logging.getLogger("hames.kernel")


@dataclass(frozen=True, slots=True)
class Program:
    """All that the kernel needs to advance one run."""

    body: Body[Json] | None  # If None, the worker only reads the run's mail and then hands the run over.
    secrets: Secrets = field(default_factory=Secrets)
    grants: Sequence[Iterable[str]] = ()  # A permission must be in each of these, and in the run's own grant.
    user: str | None = None  # The user that the program sees, if that is not the run's own.
    stop_reason_if_cancelled: str | None = None
    interceptor: Callable[[RunView], Awaitable[StepInterceptor]] | None = None
    # It builds the run's dependencies before the body starts, and adds their cleanup to the stack.
    open_deps: Callable[[RunView, AsyncExitStack], Awaitable[object]] | None = None
    is_exact: bool = False  # Whole requests are compared, and not only their steps' `essence`.


class Execution:
    """One period in which a worker advances a run, from loading the journal until the run ends, parks or is lost."""

    def __init__(
        self,
        host: Host,
        record: RunRecord,
        events: Iterable[Event],
        program: Program,
        on_progress: Callable[[], None] | None = None,
        on_child: Callable[[RunRecord, object], None] | None = None,
    ) -> None:
        """`on_progress` is called whenever a finished step is on disk.

        `on_child` gets each child run that is about to be stored, with the Python object that it is started with.
        """
        self.record = record
        self._program = program
        self._run = run = ActiveRun(host, record, events, program.secrets)
        run.grants += program.grants
        run.takes_changed_variables = program.interceptor is not None
        run.is_exact = program.is_exact
        run.recorder.on_progress, run.on_child = on_progress, on_child
        self.view = RunView(run, program.user)

    @property
    def halted(self) -> Halt | None:
        return self._run.halted

    @property
    def has_mail(self) -> bool:
        return self._run.has_mail

    def notice_mail(self) -> None:
        self._run.notice_mail()

    def drain(self) -> None:
        """Start no more steps, and hand the run over once the steps in flight have ended."""
        self._run.draining = True

    def halt(self, halt: HandOver | Lost) -> None:
        self._run.halt(halt)

    def unreached(self) -> list[str]:
        """The recorded paths that the program has not reached, in journal order."""
        return self._run.order.unreached()

    async def advance(self) -> None:
        """Return once the run has been released, or lost. `halted` says which."""
        run = self._run
        await run.load_request_and_mail()
        if run.has_mail:
            await run.read_mail()
        _before_program(run)
        if not run.halted and self._program.open_deps:
            await self._run_with_deps(self._program.open_deps)
        elif not run.halted:
            await self._run_program()
        try:
            await _record_halt(run, self._program)
        except asyncio.CancelledError:
            if not isinstance(run.halted, Lost):
                raise
        finally:
            run.recorder.abandon()

    async def _run_with_deps(self, open_deps: Callable[[RunView, AsyncExitStack], Awaitable[object]]) -> None:
        """If they cannot be built, the run parks with all its waits as they were, and tries again later."""
        run, cleanup, about = self._run, AsyncExitStack(), {"run": self.record}
        try:
            async with _awaiting_deps(run), run.clock.timeout(DEPS_TIMEOUT_S):
                self.view.deps = await open_deps(self.view, cleanup)
        except (Exception, asyncio.CancelledError) as error:
            if is_being_cancelled():
                raise
            if run.halted:
                return
            log.warning("could not build the dependencies of run %s", self.record.id, exc_info=error, extra=about)
            reason = f"they took over {DEPS_TIMEOUT_S} s" if type(error) is TimeoutError else repr(error)
            message = f"its dependencies cannot be built, and will be tried again: {shorten(reason, 500)}"
            waited_s = run.clock.now() - run.waits.open(DEPS_WAIT, "timer", {"message": message}).at
            run.halt(Park(run.clock.now() + pause_in_outage_s(waited_s, longest_s=DEPS_TIMEOUT_S)))
            return
        try:
            if not run.halted:
                run.waits.close(DEPS_WAIT)
                await self._run_program()
        finally:
            try:
                async with asyncio.timeout(UNWIND_GRACE_S):
                    await cleanup.aclose()
            except (Exception, asyncio.CancelledError):
                if is_being_cancelled():
                    raise
                log.exception("could not close the dependencies of run %s", self.record.id, extra=about)

    async def _run_program(self) -> None:
        run = self._run
        order = run.order = JournalOrder(run.state)
        if run.state.sagas:
            run.activity.is_replaying_sagas = lambda: not order.is_caught_up
        # The context is fresh, so that nothing set by whoever started the run leaks into it.
        contextvars.Context().run(Branch, run.activity, self._main, partial(_on_end, run))
        try:
            await run.on_halt
        except asyncio.CancelledError:  # The event loop is shutting down, and no branch may outlive it.
            run.halt(Lost())
            raise
        if unwinding := [branch.task for branch in run.activity.branches if branch.task]:
            await asyncio.wait(unwinding, timeout=UNWIND_GRACE_S)

    async def _main(self, branch: Branch[Any]) -> Finish:
        run, program = self._run, self._program
        if run.record.epoch > 1 or run.state.status != "running":
            run.recorder.record(Kind.RUN_RESUMED, "", RunResumed(worker=run.record.owner))
        if program.body is None:
            run.abort(HandOver())
        interceptor = await program.interceptor(self.view) if program.interceptor else None
        budget = inherited_budget(run.host, run.record.uid, run.state) if run.record.parent else Budget()
        result = await program.body(Scope(Place(run, self.view, branch, budget), interceptor))
        finish = result if isinstance(result, Finish) else Finish(result)
        if run.stray and not finish.error:
            raise run.stray
        if run.state.intents and not finish.error:
            await run.await_resolutions(branch, "")
        output = await run.recorder.to_json_off_loop(finish.output, "the run's output")
        return Finish(output, finish.error, finish.stop_reason)


@asynccontextmanager
async def _awaiting_deps(run: ActiveRun) -> AsyncIterator[None]:
    """Interrupt the block with a `TimeoutError` if the run is cancelled or handed over meanwhile."""
    async with asyncio.timeout(None) as interruption:

        def interrupt(_: object) -> None:
            if run.awaits_deps:
                interruption.reschedule(0)

        run.awaits_deps = True
        run.on_halt.add_done_callback(interrupt)
        try:
            yield
        finally:
            run.awaits_deps = False


def _before_program(run: ActiveRun) -> None:
    state, recorder = run.state, run.recorder
    run.waits.deliver_mail()
    retry = run.unused_mail(Kind.RETRY)
    if retry and state.ended:
        fields = ScopeRetried(mail=retry.seq, error=state.ended.data["error"], permissions=retry.data["permissions"])
        recorder.record(Kind.SCOPE_RETRIED, "", fields)
    elif retry:
        recorder.record(Kind.RUN_RESUMED, "", RunResumed(mail=retry.seq))
        for wait in [wait for wait in state.waits.values() if wait.data["kind"] == "undo_failed"]:
            run.waits.retry_undo(wait)
    run.grants += [event.data["permissions"] for event in state.retries.get("", [])[-1:]]
    run.act_on_mail()
    if state.ended:
        run.halt(Park(None))
    for wait in list(state.waits.values()):
        if wait.data["kind"] in ("diverged", "crashing") and not run.halted:
            _reconsider_block(run, wait, retried=retry is not None)
    if run.record.crashes >= MAX_CRASHES:
        run.halt(Blocked("crashing", "", {"message": f"its worker died {MAX_CRASHES} times in a row while running it"}))


def _reconsider_block(run: ActiveRun, block: Event, retried: bool) -> None:
    """A diverged run is tried again whenever it wakes. A run that crashes workers is tried again only on request."""
    answer = next((mail for mail in run.state.mail.values() if mail.data.get("wait") == block.data["id"]), None)
    if not (answer or retried or block.data["kind"] == "diverged"):
        run.halt(Park(None))
        return
    run.recorder.record(Kind.WAIT_CLOSED, block.path, WaitClosed(mail=answer.seq) if answer else WaitClosed())
    if answer and answer.data["data"]["resolution"] == "fail":
        run.halt(Finish(error=StepError(block.data["shown"]["message"], code=block.data["kind"])))


def _on_end(run: ActiveRun, main: Branch[Finish]) -> None:
    if run.halted:
        return
    try:
        run.halt(run.cancelling or run.pending_cancel or main.result())
    except Exception as error:
        run.halt(Finish(error=error))


async def _record_halt(run: ActiveRun, program: Program) -> None:
    match halt := run.halted:
        case Finish():
            await _end(run, _describe_finish(halt))
        case Cancel():
            await _end(run, _describe_cancel(run, halt.mail, program.stop_reason_if_cancelled))
        case Blocked():
            run.waits.open(halt.path + ":blocked", halt.kind, halt.shown)
            # The program may never reach these again, and no fork can be made until they are resolved.
            for path in [path for path, intent in run.state.intents.items() if intent.data["effect"] == "once"]:
                if halt.kind == "diverged" and run.state.waits.get(path) is None:
                    await run.waits.open_doubt(path)
            await _park(run, None)
        case Park():
            await _park(run, halt.wake_at)
        case HandOver():
            await _release(run, Release("queued", run.clock.now()))
        case Continue():
            await _continue(run, halt.start)
        case Lost() | None:
            pass
        case _:
            assert_never(halt)


async def _end(run: ActiveRun, payload: RunEnded) -> None:
    for path in run.state.intents:
        reason = "the run ended while it was in flight" + ", and its thread may still send" * (path in run.unstopped)
        await run.waits.open_doubt(path, None if run.waits.after_failure(path) else reason)
    if run.state.sagas and run.state.open_sagas and "error" in payload:
        payload["error"]["message"] += "; its saga was cut short, so what it did may not have been undone"
    ended = run.recorder.record(Kind.RUN_ENDED, "", payload)
    if run.state.children:
        run.cancel_children()
    await run.recorder.release(Release(payload["status"], ended_at=ended.at))


async def _continue(run: ActiveRun, start: JsonObject) -> None:
    state, recorder = run.state, run.recorder
    unread = [seq for seq, mail in state.mail.items() if mail.kind == Kind.SIGNAL]
    fields = start | {"generation": state.generation + 1, "usage": state.usage.to_json(), "unread": unread}
    fields |= state.spent.beside(state.usage)
    continued = recorder.record(Kind.RUN_CONTINUED, "", cast(RunContinued, fields))
    recorder.pending.generation = continued.seq, run.mail_read - len(unread)
    await _release(run, Release("queued", run.clock.now()))


async def _park(run: ActiveRun, wake_at: float | None) -> None:
    if ended := run.state.ended:
        await _release(run, Release(ended.data["status"], ended_at=ended.at))
    elif any(wait.data["kind"] in BLOCKING_WAITS for wait in run.state.waits.values()):
        await _release(run, Release("blocked", wake_at))
    else:
        # An effect that kills its worker parks before each new attempt, to wait for its deadline.
        await _release(run, Release("waiting", wake_at, keeps_crashes=bool(run.state.intents)))


async def _release(run: ActiveRun, release: Release) -> None:
    run.recorder.record(Kind.RUN_PARKED, "", RunParked(status=release.status))
    await run.recorder.release(release)


def _describe_finish(finish: Finish) -> RunEnded:
    ended = RunEnded(status="failed" if finish.error else "succeeded", output=finish.output)
    if finish.error:
        ended["error"] = error_to_json(finish.error, "")
        if not isinstance(finish.error, HamesError):
            ended["detail"] = {"traceback": "".join(traceback.format_exception(finish.error))}
    if finish.stop_reason:
        ended["stop_reason"] = finish.stop_reason
    return ended


def _describe_cancel(run: ActiveRun, mail: Event, stop_reason: str | None) -> RunEnded:
    message = f"cancelled by {mail.data['by']}" + " with force" * bool(run.is_cancel_forced and run.state.open_sagas)
    if run.unstopped:
        message += f"; could not be stopped and may still finish: {', '.join(map(paths.shown, run.unstopped))}"
    error = {"code": "cancelled", "message": message, "path": ""}
    ended = RunEnded(status="cancelled", output=None, error=error, mail=mail.seq)
    return ended | {"stop_reason": stop_reason} if stop_reason else ended
