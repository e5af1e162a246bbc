"""What a step is, and how one attempt at it runs. Reads are performed here; effects build on this."""

import asyncio
import contextvars
import inspect
import traceback
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from hames.definitions.base import Effect
from hames.errors import HamesError, OutcomeUnknown, StepError
from hames.journal.events import Kind, as_step_error, error_to_json
from hames.journal.usage import NO_USAGE, Usage
from hames.journal.values import Json, JsonObject, to_json

if TYPE_CHECKING:
    from hames.kernel.scope import Scope

T = TypeVar("T")
ErrorClass: TypeAlias = type[StepError]

FIRST_BACKOFF_S = 0.2
LONGEST_BACKOFF_S = 30.0

current_attempt: contextvars.ContextVar["Attempt | None"] = contextvars.ContextVar("attempt", default=None)


@dataclass(slots=True)
class Step:
    """`execute` returns the output, or raises a `StepError` if it is sure that it changed nothing.

    Any other exception, and a timeout, leave the outcome unknown.
    """

    type: str
    request: JsonObject  # recorded, and compared on resume
    execute: Callable[["Attempt"], Awaitable[object]]
    effect: Effect = "read"
    timeout_s: float | None = None  # for each attempt
    retries: int = 0
    key: str | None = None  # the same key is the same effect, across a tenant's runs
    reconcile: Callable[["Attempt"], Awaitable[JsonObject]] | None = None  # returns {happened, output}
    check: Callable[["Attempt", Json], None] | None = None  # raises a StepError if the output is unusable
    slot: Callable[[], AbstractAsyncContextManager[Any]] | None = None  # held for each attempt, outside its timeout
    itemized: Sequence[str] = ()  # lists in the request or the detail that mostly repeat from step to step
    error_class: ErrorClass = StepError


class Attempt:
    """What `execute` is handed. `detail` and `usage` last over all attempts, and are recorded with the outcome."""

    def __init__(self, scope: "Scope", path: str) -> None:
        self.scope = scope
        self.path = path
        self.key: str | None = None  # an effect's idempotency key
        self.number = 0
        self.detail: JsonObject = {}
        self.usage = NO_USAGE
        self.took_s = 0.0

    def charge(self, usage: Usage) -> None:
        self.usage += usage
        self.scope.budget.charge(usage)

    def emit(self, kind: str, **fields: Json) -> None:
        """Send live output, such as a token, to whoever is watching. It is not journaled."""
        run = self.scope.run
        run.store.hints.publish(run.record.uid, run.recorder.secrets.mask({"kind": kind, "path": self.path, **fields}))

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a user's function, sync or async, without blocking the event loop."""
        if inspect.iscoroutinefunction(function):
            return await function(*args, **kwargs)
        run = self.scope.run
        job = run.host.threads[self.scope.resource_type].submit(
            contextvars.copy_context().run, function, *args, **kwargs
        )
        try:
            result = await asyncio.wrap_future(job)
        except asyncio.CancelledError:
            if job.running():
                run.unstopped.append(self.path)
            raise
        return await result if inspect.isawaitable(result) else result

    def outcome(self, step: Step, **fields: Json) -> JsonObject:
        data = {"type": step.type, "took": round(self.took_s, 6), **fields}
        if self.detail:
            data["detail"] = to_json(self.detail, "detail", lambda value, _: repr(value))
        if self.usage is not NO_USAGE:
            data["usage"] = self.usage.to_json()
        return data

    def describe(self, step: Step, error: BaseException) -> JsonObject:
        if not isinstance(error, HamesError):
            self.detail["traceback"] = "".join(traceback.format_exception(error, chain=False))
        return error_to_json(as_step_error(error, step.error_class), self.path) | {"path": self.path}


async def perform_read(attempt: Attempt, step: Step, request: JsonObject) -> Exception | None:
    """Try until there is an outcome, and record it. Returns the exception behind a failure."""
    recorder = attempt.scope.run.recorder
    cause = None
    while True:
        try:
            output = accept(attempt, step, await admitted(attempt, step, lambda: execute(attempt, step)))
            kind, outcome = Kind.STEP_DONE, attempt.outcome(step, request=request, output=output)
        except Exception as error:
            if is_retryable(error) and attempt.number <= step.retries:
                await back_off(attempt, error)
                continue
            cause = error
            kind, outcome = (
                Kind.STEP_FAILED,
                attempt.outcome(step, request=request, error=attempt.describe(step, error)),
            )
        recorder.pending.finished_a_step = True
        recorder.record(kind, attempt.path, outcome, itemized=step.itemized)
        return cause


async def admitted(attempt: Attempt, step: Step, work: Callable[[], Awaitable[T]]) -> T:
    """Do `work` once the step has its slots, unless the worker has begun to drain by then."""
    scope, run = attempt.scope, attempt.scope.run
    if not run.draining:
        if step.slot is None and scope.resource_type == "io":
            return await work()
        async with AsyncExitStack() as slots:
            if step.slot:
                await slots.enter_async_context(step.slot())
            if scope.resource_type == "cpu":
                await slots.enter_async_context(run.host.cpu_slots)
            if not run.draining:
                return await work()
    run.held_back = True
    while True:
        await scope.branch.rest()


async def execute(attempt: Attempt, step: Step) -> object:
    attempt.number += 1
    if step.timeout_s is None:
        return await working(attempt, step.execute(attempt))
    clock = attempt.scope.run.clock
    expires_at = clock.now() + step.timeout_s
    try:
        async with clock.timeout(step.timeout_s):
            return await working(attempt, step.execute(attempt))
    except TimeoutError as error:
        if clock.now() < expires_at and not isinstance(error.__cause__, asyncio.CancelledError):
            raise
        raise OutcomeUnknown(f"no reply within {step.timeout_s:g} s", code="timeout") from None


async def working(attempt: Attempt, work: Awaitable[T]) -> T:
    """Await `work` as the inside of a step: it counts as working time, and may take no step of its own."""
    scope = attempt.scope
    started_at = scope.run.clock.now()
    token = current_attempt.set(attempt)
    scope.branch.in_step = True
    for deadline in scope.deadlines:
        deadline.step_started()
    try:
        return await work
    except SystemExit as error:
        raise RuntimeError(f"the step called exit({error.code!r})") from error
    finally:
        for deadline in scope.deadlines:
            deadline.step_ended()
        scope.branch.in_step = False
        current_attempt.reset(token)
        attempt.took_s += scope.run.clock.now() - started_at


def accept(attempt: Attempt, step: Step, returned: object) -> Json:
    """The output as it will be stored, once it has passed the step's check."""
    output = attempt.scope.run.recorder.to_json(returned, f"{attempt.path}: output")
    if step.check:
        try:
            step.check(attempt, output)
        except Exception:
            attempt.detail["rejected_output"] = output
            raise
    return output


def is_retryable(error: Exception) -> bool:
    if isinstance(error, StepError):
        return error.retryable
    return isinstance(error, OutcomeUnknown) or not isinstance(error, HamesError)


async def back_off(attempt: Attempt, error: Exception) -> None:
    """Note a failed attempt, then pause: exponentially with jitter, or for as long as the target asked."""
    described = as_step_error(error)
    attempt.detail.setdefault("attempts", []).append({"code": described.code, "message": described.message[:500]})
    host = attempt.scope.run.host
    delay_s = min(FIRST_BACKOFF_S * 2 ** min(attempt.number - 1, 20), LONGEST_BACKOFF_S) * host.random.uniform(0.5, 1)
    await working(attempt, host.clock.sleep(max(delay_s, described.retry_after_s or 0)))
