"""A scope is a place in a program. It names steps, and each step looks its path up in the journal."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn, TypeAlias, TypeVar

from hames.errors import StepError, UsageError
from hames.journal import blobs, pages, paths
from hames.journal.events import Event, Kind, error_from_json, error_to_json, stored_data
from hames.journal.payloads import Note, ScopeDone, ScopeFailed, ScopeStarted, StepEnded, Withdrawn
from hames.journal.values import Json, JsonObject, to_json
from hames.kernel.branches import Branch, BranchGroup
from hames.kernel.effects import EffectInProgress
from hames.kernel.halts import Finish
from hames.kernel.interceptor import PendingStep, StepInterceptor
from hames.kernel.limits import Allowance, Budget, Deadline, Ledger, share_of_own, worked_s
from hames.kernel.steps import AskApproval, Attempt, Place, Step, current_attempt, perform_read
from hames.retries import pause_in_outage_s

T = TypeVar("T")
Body: TypeAlias = Callable[["Scope"], Awaitable[T]]

MAX_EVENTS = 200_000
MAX_PATH_CHARS = 2000

# Each branch is a task with its own value of this variable, so one `Context` object can serve all branches.
current_scope: ContextVar["Scope | None"] = ContextVar("scope", default=None)


class Finished(NamedTuple):
    value: Json
    status: str  # succeeded, degraded or skipped


class Scope:
    """Names follow `journal.paths`. A name used again in one scope counts up: `load`, `load#2`."""

    _taken: list[str] | None = None  # If it is set, it collects the paths that this scope takes.

    def __init__(self, place: Place, interceptor: StepInterceptor | None, path: str = "") -> None:
        self.run = place.view
        self.path = path
        self._place = place
        self._active = place.run
        self._branch = place.branch
        self._interceptor = interceptor
        self._recorded_scope: Scope | None = None  # The nearest enclosing `child`, or None if this scope is one.
        self._status = "succeeded"
        self._uses: dict[str, int] = {}

    # Steps

    async def step(self, name: str, step: Step) -> Json:
        """The step's output, from the journal or by performing it. A failure raises a `StepError` either way."""
        path = self._take(name)
        request = self._active.recorder.to_json(step.request, f"{path}: request", shares_frozen=bool(step.itemized))
        cause = None
        try:
            if is_live := not await self._recall(path, step.type, request, step):
                if step.effect == "read" and path not in self._active.state.intents:
                    cause = await perform_read(Attempt(self._place, path), step, request)
                else:
                    cause = await EffectInProgress(
                        self._place, path, step, request, self._approval_asker(path)
                    ).perform()
                self._branch.exposed = False
                await self._active.recorder.commit()
        except asyncio.CancelledError:
            if path in self._active.state.intents:
                self._branch.abandoned.append(path)
            raise
        finally:
            self._branch.exposed = False
        value = await self._value_at(path, cause)
        if step.itemized and is_live:  # Such records are most of what a long conversation holds in memory.
            self._active.recorder.pack(path)
        return value

    def decide(self, name: str, choose: Callable[[], Json]) -> Json:
        """Record a small choice that is made on the spot, such as the time. It is the same on resume."""
        path = self._take(name)
        outcome = self._active.state.outcomes.get(path) or self._record_choice(path, to_json(choose(), path))
        if "instant" not in outcome.data:
            self._active.diverge(path, f"{path} is now a choice, and was recorded as a {outcome.data.get('type')}")
        return to_json(outcome.data["output"])

    def was_reached(self, name: str) -> bool:
        """Whether the journal holds a step or a wait of this name. Call it before that step or wait is taken."""
        return paths.join(self.path, name) in self._active.state.requests

    def next_was_reached(self, name: str) -> bool:
        """As `was_reached`, for the next use of a name that this scope may have used already."""
        return self._path_of(name, self._uses.get(name, 0) + 1) in self._active.state.requests

    def note(self, note: Note) -> None:
        """Add a note to the journal without taking a step. A resumed scope may add the same note again."""
        self._active.ensure_open(self._branch)
        self._active.recorder.record(Kind.NOTE, self.path, note)

    def show_progress(self, value: Json) -> None:
        """What a resume passes on its way is not shown again."""
        run = self._active
        shown = [note.data["progress"] for note in run.state.notes.get("progress", [])[-1:]]
        if not (run.halted or shown == [value] or (run.order.is_replaying and self.has_passed())):
            run.recorder.record(Kind.NOTE, self.path, Note(type="progress", progress=value))

    # Resuming

    def has_history(self) -> bool:
        """Whether an earlier execution got further in this scope than this one has."""
        return self._active.order.has_history_in(self.path)

    def has_passed(self) -> bool:
        """Whether an earlier execution got past the point that this scope's code is at now."""
        return self._active.order.has_passed(self.path)

    def diverge(self, message: str) -> NoReturn:
        """Block the run, because the current code does not match its journal."""
        self._active.diverge(self.path, message)

    # Waits

    async def sleep(self, name: str, duration_s: float, *, hidden: bool = False) -> None:
        await self._wait(name, "timer", {}, {}, duration_s, hidden)

    async def wait_for_signal(
        self, name: str, signal: str, *, schema: Json = None, timeout_s: float | None = None, item: str | None = None
    ) -> Json:
        """`item` tells a person which of several waits for one signal this is."""
        shown = {"signal": signal} if schema is None else {"signal": signal, "schema": schema}
        shown |= {} if item is None else {"item": item}
        return await self._wait(name, "signal", {"signal": signal}, shown, timeout_s)

    async def wait_for_approval(
        self, name: str, args: Json, *, timeout_s: float | None = None, **shown: Json
    ) -> JsonObject:
        """Returns {approved, comment, by}, bound to `args`. `shown` may hold a `message`, `permission` or `tool`."""
        request = {"args": self._active.recorder.to_json(args, "args")}
        shown = {field: value for field, value in shown.items() if value is not None}
        answer: JsonObject = await self._wait(name, "approval", request, request | shown, timeout_s)
        return answer

    async def wait_for_answer(self, name: str, question: str) -> JsonObject:
        """Ask the run's user a question. Returns {text, by}."""
        answer: JsonObject = await self._wait(name, "question", {"question": question}, {"message": question}, None)
        return answer

    async def wait_until(
        self,
        name: str,
        is_ready: Callable[[], Awaitable[bool]],
        message: str | Callable[[], str],
        *,
        longest_pause_s: float = math.inf,
    ) -> None:
        """Park until `is_ready` returns True, polling less and less often. This is not a step: a resume polls again."""
        path, run = paths.join(self.path, name), self._active
        try:
            while not await is_ready():
                self._branch.expose()
                shown = {"message": message if isinstance(message, str) else message()}
                if path in run.state.waits and run.state.waits[path].data["shown"] != shown:
                    run.waits.close(path)
                wait = run.waits.open(path, "timer", shown)
                pause_s = pause_in_outage_s(run.clock.now() - wait.at, longest_pause_s)
                await run.waits.rest(self._branch, path, run.clock.now() + pause_s)
        finally:
            self._branch.exposed = False
            if not run.halted:
                run.waits.close(path)

    async def wait_for_resolutions(self, *, before: str | None = None) -> None:
        """Wait while any effect inside this scope is in doubt, so that what comes next does not act on a guess.

        `before` names what comes next, if that is in this scope too. A resume leaves its own effects for it to settle.
        """
        await self._active.await_resolutions(self._branch, self.path, [paths.join(self.path, before)] if before else [])

    async def has_signal(self, signal: str) -> bool:
        """Whether such a signal is queued. This is not a step, so the answer may differ on resume."""
        await self._active.read_mail_if_any()
        return self._queued_signal(signal) is not None

    async def poll_signal(self, name: str, signal: str) -> JsonObject | None:
        """Take a signal if one is queued, without waiting. Returns {data, by}."""
        path = self._take(name)
        if not await self._recall(path, "poll", {"signal": signal}):
            outcome = StepEnded(type="poll", request={"signal": signal}, output=None)
            if mail := self._queued_signal(signal):
                outcome |= {"output": {"data": mail.data["data"], "by": mail.data["by"]}, "mail": mail.seq}
            self._active.recorder.record(Kind.STEP_DONE, path, outcome)
        self._branch.exposed = False
        taken: JsonObject | None = await self._value_at(path)
        return taken

    # Scopes inside this one

    def within(self, name: str) -> "Scope":
        """A scope that only groups names. Its code runs again on resume."""
        return self._inner(self._take(name))

    def on_branch_of(self, other: "Scope") -> "Scope":
        """A scope at this one's path, for code that runs on the branch of `other`."""
        return self._inner(self.path, other._branch)

    async def child(
        self, name: str, body: Body[Json], *, type: str = "task", retries: int = 0, tolerated: bool = False
    ) -> Finished:
        """A scope whose result is recorded. Once it has finished, a resume skips its body.

        Each of its `retries` keeps the steps that succeeded and repeats the steps that failed. `tolerated` says that
        the caller goes on after a failure, which a retry of the run must then keep if later work may rest on it.
        """
        path, run = self._take(name), self._active
        await run.order.take_turns(self._branch, path)
        if path not in run.state.scopes:
            if path in run.state.outcomes or path in run.state.requests:
                run.diverge(path, f"{path} is now a {type}, and was recorded as a step")
            run.recorder.record(Kind.SCOPE_STARTED, path, ScopeStarted(type=type))
        cause = None
        while path not in run.state.outcomes:
            cause = await self._try_child(path, body, retries, tolerated)
        outcome = run.state.outcomes[path]
        if "error" in outcome.data:
            await run.await_resolutions(self._branch, path)
        elif outcome.data["status"] == "degraded":
            self.mark("degraded")
        return Finished(await self._value_at(path, cause), outcome.data["status"])

    def mark(self, status: str) -> None:
        """Make the nearest `child` end as "skipped" or "degraded". "degraded" also spreads to enclosing scopes."""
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

    async def gather_without_doubt(self, bodies: Iterable[Body[T]], *, concurrency: int | None = None) -> list[T]:
        """Like `gather`, for code that may catch the failure. It is raised only once no effect inside is in doubt."""
        try:
            return await self.gather(bodies, concurrency=concurrency)
        except Exception:
            await self.wait_for_resolutions()
            raise
        except asyncio.CancelledError:
            self._branch.abandoned += [path for path in self._active.state.intents if paths.is_inside(path, self.path)]
            raise

    # Limits

    @property
    def resource_type(self) -> str:
        return self._place.resource_type

    def use_resource(self, resource_type: str) -> None:
        """Make the steps of this scope, and of those inside it, count as "io" or "cpu" work."""
        self._place = replace(self._place, resource_type=resource_type)

    def worked_s(self) -> float:
        return worked_s(self._active.state, self.path)

    def limit_budget(self, *, tokens: float | None = None, usd: float | None = None) -> list[Allowance]:
        """Limit what this scope and its inner scopes spend. Outer budgets still apply. Call it before any step."""
        limits = {unit: limit for unit, limit in (("tokens", tokens), ("usd", usd)) if limit is not None}
        spent = [usage for path, usage in self._active.state.charges if limits and paths.is_inside(path, self.path)]
        added = [Allowance(unit, limit, spent, self.path) for unit, limit in limits.items()]
        if added and any(paths.is_inside(path, self.path) for path in self._active.state.children):
            self._share(added)
        self._place = replace(self._place, budget=Budget((*self._place.budget.allowances, *added)))
        return added

    async def limit_time(self, timeout_s: float | None, body: Body[T]) -> T:
        """Run `body` at this path, and fail with `timeout` once it has worked for that long."""
        if timeout_s is None:
            return await body(self)
        deadline = Deadline(self._active.clock, timeout_s - (self.worked_s() if self.has_history() else 0))
        path = self._take(":timeout")

        async def work(scope: Scope) -> T:
            scope._place = replace(scope._place, deadlines=(*scope._place.deadlines, deadline))
            scope._uses = self._uses
            return await body(scope)

        async with self.branches() as branches:
            branches.start(work)
            branches.start(lambda scope: scope._watch_deadline(path, deadline, timeout_s))
            try:
                result: T = await branches.next()
            except Exception:
                branches.cancel()
                raise
            return result

    # Internals

    def _inner(self, path: str, branch: Branch[Any] | None = None) -> "Scope":
        place = self._place
        if branch:
            place = Place(
                place.run, place.view, branch, place.budget, place.deadlines, place.resource_type, place.key_salt
            )
        scope = Scope(place, self._interceptor, path)
        scope._recorded_scope = self._recorded_scope or self
        return scope

    def _share(self, allowances: Iterable[Allowance]) -> None:
        """From now on, count these limits together with what child runs spend."""
        run = self._active
        for each in allowances:
            each.ledger = each.ledger or Ledger(run.host, share_of_own(each, run.record.uid, run.state.generation))

    def _approval_asker(self, path: str) -> AskApproval:
        """The function that asks for an approval as a part of the step at `path`."""
        return self._inner(path).wait_for_approval

    def _queued_signal(self, signal: str) -> Event | None:
        mail = self._active.state.mail.values()
        return next((each for each in mail if each.kind == Kind.SIGNAL and each.data["name"] == signal), None)

    def _take(self, name: str) -> str:
        self._active.ensure_open(self._branch)
        if self._branch.in_step or asyncio.current_task(self._active.host.loop) is not self._branch.task:
            self._refuse_stray(name)
        path = self._next_path(name)
        if self._active.recorder.next_seq - self._active.record.first_seq > MAX_EVENTS and not self._branch.undoing:
            self._active.abort(Finish(error=StepError(f"a run may have {MAX_EVENTS:,} events", code="too_many_events")))
        if len(path) > MAX_PATH_CHARS:
            raise UsageError(f"the path {path[:60]}... is over {MAX_PATH_CHARS} characters", code="path_too_long")
        if self._taken is not None:
            self._taken.append(path)
        return path

    def _refuse_stray(self, name: str) -> NoReturn:
        """The error is kept, so that code which catches it cannot pass off the work as done."""
        error = UsageError(
            f"step {name!r} was taken inside another step, or from a task that Hames did not start; "
            "use ctx.gather or ctx.map for concurrency, and hames.adapt for another framework's agent",
            code="stray_step",
        )
        if (attempt := current_attempt.get()) and attempt._place.run is self._active:
            attempt.stray = error
        else:
            self._active.stray = error
        raise error

    def _next_path(self, name: str) -> str:
        uses = self._uses[name] = self._uses.get(name, 0) + 1
        return self._path_of(name, uses)

    def _path_of(self, name: str, use: int) -> str:
        return paths.join(self.path, name if use == 1 else f"{name}#{use}")

    async def _recall(self, path: str, type: str, request: JsonObject, step: Step | None = None) -> bool:
        """Wait for this path's turn in the journal, and return whether the path has an outcome."""
        run = self._active
        if asked := run.state.requests.get(path) or run.state.scopes.get(path):
            await self._require_same(asked, type, request, step)
        # A resume repeats the journal's order, even for a request that mail has since withdrawn.
        if not run.order.is_caught_up:
            await run.order.take_turns(self._branch, path)
        if path not in run.state.outcomes:
            if not (self._branch.in_action and self._completes_an_effect(path)):
                if run.must_hold(self._branch):
                    await run.hold(self._branch)
                self._branch.expose()
            if run.order.is_replaying:
                await run.order.catch_up(self._branch)
            # Code that goes on after an interruption, as a `finally` does, must not act while an effect is in doubt.
            while self._branch.abandoned:
                if (abandoned := self._branch.abandoned.pop()) != path:
                    await run.await_resolution(self._branch, abandoned)
            run.ensure_open(self._branch)
            if self._interceptor and path not in run.state.outcomes:
                pending = PendingStep(
                    self.run, path, type, request, step, self._approval_asker(path), run, self._branch
                )
                await self._interceptor.consider(pending)
        return path in run.state.outcomes

    def _completes_an_effect(self, path: str) -> bool:
        """Whether this step is an effect in doubt, or a later part of one that has happened, such as a hook."""
        state, whole = self._active.state, paths.parent(path)
        return path in state.intents or (whole in state.effects and path[len(whole)] == ":" and whole in state.outcomes)

    async def _require_same(self, asked: Event, type: str, request: JsonObject, step: Step | None) -> None:
        recorder, secrets = self._active.recorder, self._active.recorder.secrets
        itemized = tuple(step.itemized) if step else ()
        current = {"type": type, "request": request}
        inline = blobs.only(asked.data, "type", "request")
        if inline == current or inline == blobs.spill(pages.split(current, itemized).data)[0]:
            return
        recorded = {"type": asked.data["type"], "request": (await recorder.load(asked, "request")).get("request")}
        variables = secrets.changed(stored_data(asked), "request")
        if secrets.same(recorded, current, variables):
            return
        essence = step.essence if step and recorded["type"] == type and not self._active.is_exact else None
        if essence and secrets.same(essence(recorded["request"] or {}), essence(request), variables):
            return
        if asked.path in self._active.state.revisable:
            recorder.record(Kind.WITHDRAWN, asked.path, Withdrawn(reason="it used a result that has been undone"))
        elif not (self._interceptor and recorded["type"] == type and self._interceptor.excuses(asked)):
            message = f"the code reaches {paths.shown(asked.path)} with another request than the recorded one"
            before = recorded["request"] or {}
            changed = [name for name in {**before, **request} if before.get(name) != request.get(name)]
            message += f": its {' and '.join(changed)} changed" if changed and recorded["type"] == type else ""
            self._active.diverge(
                asked.path, message, recorded=secrets.redact(recorded), current=secrets.redact(current)
            )

    async def _value_at(self, path: str, cause: BaseException | None = None) -> Json:
        outcome = self._active.state.outcomes[path]
        if "error" in outcome.data:
            raise error_from_json(outcome.data["error"]) from cause
        return await self._active.output_of(outcome)

    def _record_choice(self, path: str, choice: Json) -> Event:
        data = StepEnded(type="choice", instant=True, output=choice)
        return self._active.recorder.record(Kind.STEP_DONE, path, data, inline=True)

    async def _wait(
        self, name: str, kind: str, request: JsonObject, shown: JsonObject, limit_s: float | None, hidden: bool = False
    ) -> Json:
        path, run = self._take(name), self._active
        with self._waiting_at(path):
            if not await self._recall(path, kind, request):
                until = None if limit_s is None else run.clock.now() + limit_s
                wait = run.waits.open(path, kind, shown, type=kind, request=request, until=until, hidden=hidden)
                await run.await_outcome(self._branch, wait)
        return await self._value_at(path)

    @contextmanager
    def _waiting_at(self, path: str) -> Iterator[None]:
        try:
            yield
        except asyncio.CancelledError:
            if not self._active.halted:
                self._active.waits.close(path)
            raise
        finally:
            self._branch.exposed = False

    async def _try_child(self, path: str, body: Body[Json], retries: int, tolerated: bool) -> Exception | None:
        run = self._active
        scope = self._inner(path)
        scope._recorded_scope = None
        try:
            output = await run.recorder.to_json_off_loop(await body(scope), f"{path}: output")
            if run.stray:
                raise run.stray
        except Exception as error:
            run.ensure_open(self._branch)
            since_seq = run.state.retries[""][-1].seq if "" in run.state.retries else 0
            used = sum(event.seq > since_seq for event in run.state.retries.get(path, ()))
            failed = ScopeFailed(error=error_to_json(error, path))
            if used < retries:
                run.recorder.record(Kind.SCOPE_RETRIED, path, failed)
            else:
                run.recorder.record(Kind.SCOPE_FAILED, path, failed | {"tolerated": True} if tolerated else failed)
            return error
        run.ensure_open(self._branch)
        run.recorder.record(Kind.SCOPE_DONE, path, ScopeDone(status=scope._status, output=output))
        return None

    async def _watch_deadline(self, path: str, deadline: Deadline, timeout_s: float) -> None:
        """Raise when the deadline expires. The timeout is recorded, so a resumed run meets it at the same point."""
        run = self._active
        await run.order.take_turns(self._branch, path)
        deadline.on_expiry = self._branch.wake
        if path not in run.state.outcomes:
            self._branch.expose()
            while not deadline.expired:
                await self._branch.rest()
            error = StepError(f"{self.path or 'the run'} worked for more than {timeout_s:g} s", code="timeout")
            run.recorder.record(Kind.STEP_FAILED, path, StepEnded(type="timeout", error=error_to_json(error, path)))
        await self._value_at(path)


class Branches(BranchGroup[T]):
    """Each body gets a scope at the parent's path, so the bodies must use different names."""

    def __init__(self, scope: Scope) -> None:
        scope._active.ensure_open(scope._branch)
        super().__init__(scope._active.activity, scope._branch)
        self._scope = scope

    def start(self, body: Body[T], *, replays_only: bool = False) -> None:
        parent = self._scope
        parent._active.ensure_open(parent._branch)
        branch = self._start(lambda branch: body(parent._inner(parent.path, branch)))
        if replays_only:
            branch.replays_only = True


def refuse_in_workflow_body(call: str, instead: str) -> None:
    """Refuse a call that the journal would not see. Inside a step it is allowed, since the step records the result."""
    if current_scope.get() is not None and current_attempt.get() is None:
        message = f"{call} in a workflow's own body would escape its journal and run again on resume; use {instead}"
        raise UsageError(message, code="escapes_journal")
