"""What a step is, and how one attempt at it runs. Reads are performed here, and `effects` builds on this module."""

import asyncio
import contextvars
import functools
import inspect
import itertools
import threading
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from types import FunctionType
from typing import Any, TypeAlias, TypeVar, Unpack, cast

from hames.definitions.base import Effect
from hames.errors import HamesError, OutcomeUnknown, StepError
from hames.journal.events import Kind, as_step_error, error_to_json
from hames.journal.payloads import Ending, Note, StepEnded, Withdrawn
from hames.journal.secrets import shorten
from hames.journal.values import NO_USAGE, Json, JsonObject, Usage, is_plain_scalar, require_shallow, to_json
from hames.kernel.branches import Branch
from hames.kernel.halts import Lost
from hames.kernel.limits import Budget, Deadline
from hames.kernel.live import LiveChannel
from hames.kernel.run import ActiveRun
from hames.kernel.threads import ReservedThread
from hames.kernel.view import RunView
from hames.retries import pause_after, retry
from hames.store.tables.journals import Append

T = TypeVar("T")
ErrorClass: TypeAlias = type[StepError]

# It takes a name, the arguments to approve and other fields to show, and waits for a person's answer.
AskApproval: TypeAlias = Callable[..., Awaitable[JsonObject]]

current_attempt: contextvars.ContextVar["Attempt | None"] = contextvars.ContextVar("attempt", default=None)


class Unfinished(BaseException):
    """A step's slot or `execute` raises this if other steps must come first, such as a question from its target.

    The step gets no outcome, and the attempt counts as one that changed nothing. The caller of `Scope.step` catches
    this, and takes the step again later. It is no `Exception`, so that nothing on the way takes it for a failure.
    """


@dataclass(slots=True)
class Step:
    """`execute` returns the output, or raises a `StepError` if it is sure that it changed nothing.

    Any other exception, and a timeout, leave the outcome unknown.
    """

    type: str
    request: JsonObject  # It is recorded, and compared on resume.
    execute: Callable[["Attempt"], Awaitable[object]]
    effect: Effect = "read"
    timeout_s: float | None = None  # It applies to each attempt.
    retries: int = 0
    key: str | None = None  # Steps with the same key are the same effect, across a tenant's runs.
    reconcile: Callable[["Attempt"], Awaitable[JsonObject]] | None = None  # It returns {happened, output}.
    check: Callable[["Attempt", Json], Awaitable[None]] | None = None  # It raises a StepError for an unusable output.
    slot: Callable[[], AbstractAsyncContextManager[Any]] | None = None  # Each attempt holds it, outside the timeout.
    needs_thread: bool = False  # A thread is reserved for each attempt, before its intent and its timeout.
    output_schema: JsonObject | None = None  # The output given to `resolve --done` must match it.
    wraps_values: bool = False  # True if the output holds other steps' outputs, and so may nest deeper.
    itemized: Sequence[str] = ()  # The lists in the request or detail that mostly repeat from step to step.
    error_class: ErrorClass = StepError
    # It gives the part of a request that must stay the same once the step has finished. By default all of it must.
    essence: Callable[[JsonObject], JsonObject] | None = None


@dataclass(slots=True)
class Place:
    """Where in a run a scope's steps are taken. Only the kernel sees it."""

    run: ActiveRun
    view: RunView
    branch: Branch[Any]
    budget: Budget
    deadlines: tuple[Deadline, ...] = ()
    resource_type: str = "io"
    key_salt: str = ""  # It makes the shared keys of an undo differ from those of the same undo of an earlier effect.


class Attempt:
    """The argument of `execute`. `detail` and `usage` add up over all attempts and are recorded with the outcome."""

    commits_too: Callable[[Append], None] | None = None  # It adds to the transaction that records a read's output.
    stray: Exception | None = None  # The error that its code got for taking a step, and may have caught.

    def __init__(self, place: Place, path: str) -> None:
        self.run = place.view
        self.budget = place.budget
        self.path = path
        self._place = place
        self.key: str | None = None  # The idempotency key, if the step is an effect.
        self.number = 0
        self.detail: JsonObject = {}
        self.usage = NO_USAGE
        self.took_s = 0.0
        # A `once` effect sets this. An interruption then calls it, and the step keeps waiting for its thread.
        self.on_overdue: Callable[[], None] | None = None
        self._thread: ReservedThread | None = None
        self._live: LiveChannel | None = None

    def charge(self, usage: Usage) -> None:
        self.usage += usage
        self.budget.charge(usage)

    def note_retry(self, error: StepError) -> None:
        """Record a failure that is about to be retried."""
        self.detail.setdefault("attempts", []).append({"code": error.code, "message": shorten(error.message, 500)})

    def beside(self) -> "Attempt":
        """A separate attempt at the same path, for asking about the step. It has no idempotency key."""
        return Attempt(self._place, self.path)

    def emit(self, kind: str, **fields: Json) -> None:
        """Send live output, such as a token, to whoever is watching. It is not journaled."""
        if self._place.branch.in_step:  # A thread that outlived its step has nothing more to say.
            self._live = self._live or LiveChannel(self._place.run, self.path)
            self._live.emit(kind, fields)

    def note(self, note: Note) -> None:
        """Add a note at the step's path, ahead of its outcome. It may be called from the step's thread."""
        run = self._place.run

        def record() -> None:
            if not run.halted:
                run.recorder.record(Kind.NOTE, self.path, note)

        if threading.get_ident() == run.host.thread_id:
            record()
        else:
            run.host.loop.call_soon_threadsafe(record)

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a user's function, sync or async, without blocking the event loop."""
        try:
            if is_async(function):
                return await function(*args, **kwargs)
            result = await self.in_thread(functools.partial(function, *args, **kwargs))
            return await result if inspect.isawaitable(result) else result
        except StepError as error:
            if self.key is None or _was_raised_on_purpose(error):
                raise
            # The function may have done its effect before the call into Hames that failed.
            raise OutcomeUnknown(error.message, code=error.code, details=error.details) from error

    async def in_thread(self, function: Callable[[], T]) -> T:
        async with self.reserving_thread() as thread:
            job = thread.start(function)
            while not job.done():
                try:
                    await asyncio.shield(job)
                except asyncio.CancelledError:
                    if self.on_overdue is None or self._place.run.halted:
                        self._place.run.unstopped += [] if job.done() else [self.path]
                        raise
                    if not job.done():
                        self.on_overdue()
        value, error = job.result()
        if isinstance(error, StopIteration) or not isinstance(error, Exception | SystemExit | None):
            raise RuntimeError(f"the function raised {error!r}") from error
        if error:
            raise error
        return cast(T, value)

    @asynccontextmanager
    async def reserving_thread(self) -> AsyncIterator[ReservedThread]:
        """Wait for a thread, unless this attempt has one."""
        if self._thread:
            yield self._thread
            return
        thread = self._thread = await self.run.host.threads[self._place.resource_type].reserve(self.run.record.tenant)
        try:
            yield thread
        finally:
            self._thread = None
            thread.release()

    def outcome(self, step: Step, **fields: Unpack[Ending]) -> StepEnded:
        data = cast(StepEnded, {"type": step.type, "took": round(self.took_s, 6), **fields})
        if self.detail:
            data["detail"] = to_json(
                self.detail, "detail", lambda value, _: repr(value), shares_frozen=bool(step.itemized)
            )
        if self.usage is not NO_USAGE:
            data["usage"] = self.usage.to_json()
        return data

    def describe(self, step: Step, error: BaseException) -> JsonObject:
        if not isinstance(error, HamesError):
            self.detail["traceback"] = "".join(traceback.format_exception(error, chain=False))
        return error_to_json(as_step_error(error, step.error_class), self.path) | {"path": self.path}


def _was_raised_on_purpose(error: StepError) -> bool:
    """Whether a user's function raised this itself, and did not just let one of Hames's own errors through."""
    in_hames = (
        frame.f_globals.get("__name__", "").startswith("hames.") for frame, _ in traceback.walk_tb(error.__traceback__)
    )
    from_user_frame_on = list(itertools.dropwhile(bool, in_hames))
    return error.path is None and bool(from_user_frame_on) and not any(from_user_frame_on)


async def perform_read(attempt: Attempt, step: Step, request: JsonObject) -> Exception | None:
    """Try until the step has an outcome, and record it. If that is a failure, return the exception that caused it."""

    async def try_once() -> Json:
        return await accept(attempt, step, await admitted(attempt, step, lambda: execute(attempt, step)))

    recorder, cause = attempt._place.run.recorder, None
    attempt.run.reads[attempt.path] = step.type, request, attempt.run.clock.now()
    try:
        output = await (
            retry(try_once, step.retries, functools.partial(back_off, attempt)) if step.retries else try_once()
        )
        kind, outcome = Kind.STEP_DONE, attempt.outcome(step, request=request, output=output)
    except Exception as error:
        cause = error
        kind, outcome = Kind.STEP_FAILED, attempt.outcome(step, request=request, error=attempt.describe(step, error))
    except asyncio.CancelledError:
        if attempt.usage is not NO_USAGE and not isinstance(attempt._place.run.halted, Lost):
            recorder.record(Kind.WITHDRAWN, attempt.path, Withdrawn(reason="stopped", usage=attempt.usage.to_json()))
        raise
    finally:
        attempt.run.reads.pop(attempt.path, None)
    recorder.record(kind, attempt.path, outcome, itemized=step.itemized)
    if attempt.commits_too and not cause:
        attempt.commits_too(recorder.pending)
    recorder.pending.finished_a_step = True
    return cause


async def admitted(attempt: Attempt, step: Step, work: Callable[[], Awaitable[T]]) -> T:
    """Do `work` once the step has its slots, unless the worker has begun to drain by then."""
    place, run = attempt._place, attempt._place.run
    if not run.draining:
        if step.slot is None and not step.needs_thread and place.resource_type == "io":
            return await work()
        async with AsyncExitStack() as slots:
            if step.slot:
                await slots.enter_async_context(step.slot())
            if place.resource_type == "cpu":
                await slots.enter_async_context(run.host.cpu_slots.held_by(run.record.tenant))
            if step.needs_thread:
                await slots.enter_async_context(attempt.reserving_thread())
            if not run.draining:
                return await work()
    run.held_back = True
    while True:
        await place.branch.rest()


async def execute(attempt: Attempt, step: Step) -> object:
    attempt.number += 1
    if step.timeout_s is None:
        return await working(attempt, step.execute(attempt))
    clock = attempt.run.clock
    expires_at = clock.now() + step.timeout_s
    try:
        async with clock.timeout(step.timeout_s):
            return await working(attempt, step.execute(attempt))
    except TimeoutError as error:
        if clock.now() < expires_at and not isinstance(error.__cause__, asyncio.CancelledError):
            raise
        raise OutcomeUnknown(f"no reply within {step.timeout_s:g} s", code="timeout") from error.__cause__


async def working(attempt: Attempt, work: Awaitable[T]) -> T:
    """Await `work` as the body of a step. It counts as working time, and may take no step of its own."""
    place = attempt._place
    started_at = place.run.clock.now()
    token = current_attempt.set(attempt)
    place.branch.in_step = True
    for deadline in place.deadlines:
        deadline.step_started()
    try:
        result = await work
        if attempt.stray:
            raise attempt.stray
        return result
    except SystemExit as error:
        raise RuntimeError(f"the step called exit({error.code!r})") from error
    except asyncio.CancelledError as error:
        if place.run.halted or is_being_cancelled():
            raise
        # Nobody cancelled this step. Its code awaited a task of its own that was cancelled.
        raise RuntimeError(f"the function raised {error!r}") from error
    finally:
        for deadline in place.deadlines:
            deadline.step_ended()
        place.branch.in_step = False
        if attempt._live:
            attempt._live.close()
            attempt._live = None
        current_attempt.reset(token)
        attempt.took_s += place.run.clock.now() - started_at


def is_async(function: Callable[..., object]) -> bool:
    """As `inspect.iscoroutinefunction`, which is slow enough to show in the cost of a step."""
    is_plainly = type(function) is FunctionType and function.__code__.co_flags & inspect.CO_COROUTINE
    return bool(is_plainly) or inspect.iscoroutinefunction(function)


def is_being_cancelled() -> bool:
    """Whether this task was told to stop. A `CancelledError` may also just have leaked from a task that it awaited."""
    task = asyncio.current_task()
    return task is None or task.cancelling() > 0


async def accept(attempt: Attempt, step: Step, returned: object) -> Json:
    """The output as it will be stored, once it has passed the step's check."""
    output = returned
    if not is_plain_scalar(returned):
        field = f"{attempt.path}: output"
        output = await attempt._place.run.recorder.to_json_off_loop(returned, field)
        if not step.wraps_values:
            require_shallow(output, field)
    if step.check:
        try:
            await step.check(attempt, output)
        except Exception:
            attempt.detail["rejected_output"] = output
            raise
    return output


async def back_off(attempt: Attempt, error: Exception, failures: int) -> None:
    """Note a failed attempt, and pause before the next one."""
    described, host = as_step_error(error), attempt.run.host
    attempt.note_retry(described)
    await working(attempt, host.clock.sleep(pause_after(described, failures, host.random)))
