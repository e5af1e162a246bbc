"""A scope is a place in a program. It names steps, and each step looks its path up in the journal."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple, TypeAlias, TypeVar

from hames.errors import StepError, UsageError
from hames.journal import blobs, paths
from hames.journal.events import Event, Kind, error_from_json, error_to_json, stored_data
from hames.journal.values import File, Json, JsonObject, to_json
from hames.kernel.branches import Branch, BranchGroup
from hames.kernel.budget import Allowance, Budget
from hames.kernel.deadlines import Deadline, worked_s
from hames.kernel.effects import EffectInProgress
from hames.kernel.run import ActiveRun, Finish
from hames.kernel.steps import Attempt, Step, perform_read
from hames.kernel.understudy import Asking

T = TypeVar("T")
Body: TypeAlias = Callable[["Scope"], Awaitable[T]]

MAX_EVENTS = 200_000
MAX_PATH_CHARS = 2000


class Finished(NamedTuple):
    value: Json
    status: str  # succeeded, degraded or skipped


class Scope:
    """Names follow `journal.paths`. A name used again in one scope counts up: `load`, `load#2`."""

    def __init__(self, run: ActiveRun, branch: Branch[Any], path: str = "", parent: "Scope | None" = None) -> None:
        self.run = run
        self.branch = branch
        self.path = path
        self.budget: Budget = parent.budget if parent else Budget()
        self.deadlines: tuple[Deadline, ...] = parent.deadlines if parent else ()
        self.resource_type: str = parent.resource_type if parent else "io"
        self._recorded_scope: Scope | None = parent and (parent._recorded_scope or parent)
        self._status = "succeeded"
        self._uses: dict[str, int] = {}

    # Steps

    async def step(self, name: str, step: Step) -> Json:
        """The step's output, from the journal or by performing it. A failure raises a `StepError` either way."""
        path = self._take(name)
        request = self.run.recorder.to_json(step.request, f"{path}: request")
        cause = None
        try:
            if not await self._recall(path, step.type, request, step):
                attempt = Attempt(self, path)
                if step.effect == "read" and path not in self.run.state.intents:
                    cause = await perform_read(attempt, step, request)
                else:
                    cause = await EffectInProgress(attempt, step, request).perform()
                await self.run.recorder.commit()
        except asyncio.CancelledError:
            if path in self.run.state.intents:
                self.branch.abandoned.append(path)
            raise
        return await self._value_at(path, cause)

    def decide(self, name: str, choose: Callable[[], Json]) -> Json:
        """Record a small choice that is made on the spot, such as the time. It is the same on resume."""
        path = self._take(name)
        outcome = self.run.state.outcomes.get(path) or self._record_choice(path, to_json(choose(), path))
        if "instant" not in outcome.data:
            self.run.diverge(path, f"{path} is now a choice, and was recorded as a {outcome.data.get('type')}")
        return to_json(outcome.data["output"])

    def was_reached(self, name: str) -> bool:
        """Whether the journal holds a step or a wait of this name. Call it before the name is taken."""
        return paths.join(self.path, name) in self.run.state.requests

    def note(self, type: str, **fields: Json) -> None:
        """Add to the record without taking a step. A scope that is resumed may note the same thing again."""
        self.run.ensure_open()
        self.run.recorder.record(Kind.NOTE, self.path, {"type": type, **to_json(fields)})

    async def read_file(self, file: JsonObject) -> File:
        return File(await self.run.read_file(file["file"]), file["name"], file["content_type"])

    # Waits

    async def sleep(self, name: str, duration_s: float, *, hidden: bool = False) -> None:
        await self._wait(name, "timer", {}, {}, duration_s, hidden)

    async def wait_for_signal(
        self, name: str, signal: str, *, schema: Json = None, timeout_s: float | None = None
    ) -> Json:
        shown = {"signal": signal} if schema is None else {"signal": signal, "schema": schema}
        return await self._wait(name, "signal", {"signal": signal}, shown, timeout_s)

    async def wait_for_approval(
        self, name: str, args: Json, *, timeout_s: float | None = None, **shown: Json
    ) -> JsonObject:
        """Returns {approved, comment, by}, bound to `args`. `shown` may hold a `message`, `permission` or `tool`."""
        request = {"args": self.run.recorder.to_json(args, "args")}
        shown = {field: value for field, value in shown.items() if value is not None}
        answer: JsonObject = await self._wait(name, "approval", request, request | shown, timeout_s)
        return answer

    async def poll_signal(self, name: str, signal: str) -> JsonObject | None:
        """Take a signal if one is queued, without waiting. Returns {data, by}."""
        path = self._take(name)
        if not await self._recall(path, "poll", {"signal": signal}):
            queued = (mail for mail in self.run.state.mail.values() if mail.kind == Kind.SIGNAL)
            outcome: JsonObject = {"type": "poll", "request": {"signal": signal}, "output": None}
            if mail := next((mail for mail in queued if mail.data["name"] == signal), None):
                outcome |= {"output": {"data": mail.data["data"], "by": mail.data["by"]}, "mail": mail.seq}
            self.run.recorder.record(Kind.STEP_DONE, path, outcome)
        taken: JsonObject | None = await self._value_at(path)
        return taken

    # Scopes inside this one

    def within(self, name: str) -> "Scope":
        """A scope that only groups names. Its code runs again on resume."""
        return Scope(self.run, self.branch, self._take(name), self)

    def at(self, path: str) -> "Scope":
        """A scope on this branch, at a path that has been taken already."""
        return Scope(self.run, self.branch, path, self)

    async def child(self, name: str, body: Body[Json], *, type: str = "task", retries: int = 0) -> Finished:
        """A scope whose result is recorded: once it has finished, a resume skips its inside.

        Each of its `retries` goes on from its failed steps.
        """
        path, run = self._take(name), self.run
        await run.order.take_turns(self.branch, path)
        if path not in run.state.scopes:
            if path in run.state.outcomes or path in run.state.requests:
                run.diverge(path, f"{path} is now a {type}, and was recorded as a step")
            run.recorder.record(Kind.SCOPE_STARTED, path, {"type": type})
        cause = None
        while path not in run.state.outcomes:
            cause = await self._try_child(path, body, retries)
        outcome = run.state.outcomes[path]
        if "error" in outcome.data:
            await run.await_resolutions(self.branch, path)
        elif outcome.data["status"] == "degraded":
            self.mark("degraded")
        return Finished(await self._value_at(path, cause), outcome.data["status"])

    def mark(self, status: str) -> None:
        """Make the nearest `child` end as "skipped", or it and all around it as "degraded"."""
        (self._recorded_scope or self)._status = status

    def branches(self) -> "Branches[Any]":
        return Branches(self)

    async def gather(self, bodies: Iterable[Body[T]], *, concurrency: int | None = None) -> list[T]:
        """Run each body on a branch, as `Branches.start` does. The first failure stops the others."""
        results: dict[int, T] = {}

        def numbered(index: int, body: Body[T]) -> Body[None]:
            async def run(scope: Scope) -> None:
                results[index] = await body(scope)

            return run

        async with self.branches() as branches:
            for index, body in enumerate(bodies):
                if len(branches) == concurrency:
                    await branches.next()
                branches.start(numbered(index, body))
            while branches:
                await branches.next()
        return [results[index] for index in range(len(results))]

    # Limits

    def limit_budget(self, *, tokens: float | None = None, usd: float | None = None) -> list[Allowance]:
        """Bound what this scope and those inside it spend, besides the budgets around it. Call it before any step."""
        limits = {unit: limit for unit, limit in (("tokens", tokens), ("usd", usd)) if limit is not None}
        spent = [usage for path, usage in self.run.state.charges if limits and paths.is_inside(path, self.path)]
        added = [Allowance(unit, limit, spent, self.path) for unit, limit in limits.items()]
        self.budget = Budget((*self.budget.allowances, *added))
        return added

    async def limit_time(self, timeout_s: float | None, body: Body[T]) -> T:
        """Run `body` at this path, and fail with `timeout` once it has worked for that long."""
        if timeout_s is None:
            return await body(self)
        resumed = self.run.order.has_history_in(self.path)
        deadline = Deadline(self.run.clock, timeout_s - (worked_s(self.run.state, self.path) if resumed else 0))
        path = self._take(":timeout")

        async def work(scope: Scope) -> T:
            scope.deadlines, scope._uses = (*scope.deadlines, deadline), self._uses
            return await body(scope)

        async with self.branches() as branches:
            branches.start(work)
            branches.start(lambda scope: scope._watch(path, deadline, timeout_s))
            try:
                result: T = await branches.next()
            except Exception:
                branches.cancel()
                raise
            return result

    # The mechanism

    def _take(self, name: str) -> str:
        self.run.ensure_open()
        if self.branch.in_step or asyncio.current_task(self.run.host.loop) is not self.branch.task:
            raise UsageError(
                f"step {name!r} was taken inside another step, or from a task that Hames did not start; "
                "use ctx.gather or ctx.map for concurrency",
                code="stray_step",
            )
        uses = self._uses[name] = self._uses.get(name, 0) + 1
        path = paths.join(self.path, name if uses == 1 else f"{name}#{uses}")
        if self.run.recorder.next_seq > MAX_EVENTS:
            self.run.abort(Finish(error=StepError(f"a run may have {MAX_EVENTS:,} events", code="too_many_events")))
        if len(path) > MAX_PATH_CHARS:
            raise UsageError(f"the path {path[:60]}... is over {MAX_PATH_CHARS} characters", code="path_too_long")
        return path

    async def _recall(self, path: str, type: str, request: JsonObject, step: Step | None = None) -> bool:
        """Take this path's turn in the journal. False once it is clear that there is no outcome yet."""
        run = self.run
        if asked := run.state.requests.get(path) or run.state.scopes.get(path):
            await self._require_same(asked, type, request, tuple(step.itemized) if step else ())
        await run.order.take_turns(self.branch, path)  # also if mail has withdrawn the request since the resume began
        if path not in run.state.outcomes:
            await run.order.catch_up(self.branch)
            # Code that goes on after an interruption, as a `finally` does, must not act while an effect is in doubt.
            while self.branch.abandoned:
                if (abandoned := self.branch.abandoned.pop()) != path:
                    await run.await_resolution(self.branch, abandoned, "it was interrupted")
            run.ensure_open()
            if run.understudy and path not in run.state.outcomes:
                await run.understudy.consider(Asking(self, path, type, request, step))
        return path in run.state.outcomes

    async def _require_same(self, asked: Event, type: str, request: JsonObject, itemized: tuple[str, ...]) -> None:
        recorder, secrets = self.run.recorder, self.run.recorder.secrets
        current = {"type": type, "request": request}
        inline = blobs.only(asked.data, "type", "request")
        if inline == current or inline == blobs.spill(current, itemized)[0]:
            return
        recorded = {"type": asked.data["type"], "request": (await recorder.load(asked, "request")).get("request")}
        if secrets.same(recorded, current, secrets.changed(stored_data(asked), "request")):
            return
        understudy = self.run.understudy
        if not (understudy and recorded["type"] == type and understudy.excuses(asked)):
            message = f"the code reaches {paths.shown(asked.path)} with another request than the recorded one"
            self.run.diverge(asked.path, message, recorded=secrets.redact(recorded), current=secrets.redact(current))

    async def _value_at(self, path: str, cause: BaseException | None = None) -> Json:
        outcome = self.run.state.outcomes[path]
        if "error" in outcome.data:
            raise error_from_json(outcome.data["error"]) from cause
        return await self.run.output_of(outcome)

    def _record_choice(self, path: str, choice: Json) -> Event:
        data = {"type": "choice", "instant": True, "output": choice}
        return self.run.recorder.record(Kind.STEP_DONE, path, data, inline=True)

    async def _wait(
        self, name: str, kind: str, request: JsonObject, shown: JsonObject, limit_s: float | None, hidden: bool = False
    ) -> Json:
        path, run = self._take(name), self.run
        if not await self._recall(path, kind, request):
            until = None if limit_s is None else run.clock.now() + limit_s
            wait = run.waits.open(path, kind, shown, type=kind, request=request, until=until, hidden=hidden)
            try:
                await run.see_through(self.branch, wait)
            except asyncio.CancelledError:
                if not run.halted:
                    run.waits.close(path)
                raise
        return await self._value_at(path)

    async def _try_child(self, path: str, body: Body[Json], retries: int) -> Exception | None:
        run = self.run
        scope = Scope(run, self.branch, path, self)
        scope._recorded_scope = None
        try:
            output = await run.recorder.to_json_off_loop(await body(scope), f"{path}: output")
        except Exception as error:
            run.ensure_open()
            since_seq = run.state.retries[""][-1].seq if "" in run.state.retries else 0
            used = sum(event.seq > since_seq for event in run.state.retries.get(path, ()))
            kind = Kind.SCOPE_RETRIED if used < retries else Kind.SCOPE_FAILED
            run.recorder.record(kind, path, {"error": error_to_json(error, path)})
            return error
        run.ensure_open()
        run.recorder.record(Kind.SCOPE_DONE, path, {"status": scope._status, "output": output})
        return None

    async def _watch(self, path: str, deadline: Deadline, timeout_s: float) -> None:
        """A timeout is an outcome too, so a resumed run meets it at the same point."""
        run = self.run
        await run.order.take_turns(self.branch, path)
        deadline.on_expiry = self.branch.wake
        if path not in run.state.outcomes:
            while not deadline.expired:
                await self.branch.rest()
            error = StepError(f"{self.path or 'the run'} worked for more than {timeout_s:g} s", code="timeout")
            run.recorder.record(Kind.STEP_FAILED, path, {"type": "timeout", "error": error_to_json(error, path)})
        await self._value_at(path)


class Branches(BranchGroup[T]):
    """Each body gets a scope at the parent's path, so the bodies must use different names."""

    def __init__(self, scope: Scope) -> None:
        scope.run.ensure_open()
        super().__init__(scope.run.activity, scope.branch)
        self._scope = scope

    def start(self, body: Body[T]) -> None:
        parent = self._scope
        parent.run.ensure_open()
        self._start(lambda branch: body(Scope(parent.run, branch, parent.path, parent)))
