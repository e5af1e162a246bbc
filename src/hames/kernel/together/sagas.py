"""A saga undoes its actions, last first, when an error or a stop leaves its block.

- An action whose effect has begun is not interrupted. If the effect is in doubt, that is resolved first.
- The children that it started are cancelled, and must have ended with nothing in doubt.
- The list of undos is recorded before the first one starts. From then on the saga does nothing else, even on resume.
- Undos run on a branch of their own, which a cancel leaves alone, with no budget and no deadline.
- A failed undo waits for a person. So does the undo of an effect that happened and left the action no result.
- A run undoes only what it did itself, and not an outcome that it shares by a key or inherits as a fork.
- Parking, shutdown, a lost lease and a forced cancel undo nothing.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

from hames.errors import HamesError, StepError, UsageError
from hames.journal import paths
from hames.journal.events import Event, Kind, error_to_json
from hames.journal.payloads import ScopeDone, ScopeStarted, StepEnded
from hames.journal.sagas import PLAN
from hames.journal.values import JsonObject
from hames.kernel.branches import Branch
from hames.kernel.intents import finish_undo, intents_under
from hames.kernel.limits import Budget
from hames.kernel.scope import Body, Scope
from hames.kernel.together.children import stop_child

_UNDOABLE = ":undoable"


@dataclass(slots=True)
class Action:
    name: str = ""  # The path that its undo is named after. By default it is that of its first step.
    paths: list[str] = field(default_factory=list)  # Its steps are at and inside these.
    undo: Body[object] | None = None  # It stays None if the action gives no result.


@contextmanager
def acting(scope: Scope, action: Action) -> Iterator[Scope]:
    """Give a scope at the same path, whose steps make up the action."""
    branch, twin = scope._branch, scope._inner(scope.path)
    twin._uses, twin._taken = scope._uses, action.paths
    was_in_action, branch.in_action = branch.in_action, True
    try:
        yield twin
    finally:
        branch.in_action = was_in_action
        if scope._taken is not None:
            scope._taken += action.paths


def remember(scope: Scope, name: str, action: Action, plan: JsonObject | None) -> None:
    """Record an action in a scope that a resume may skip, for `remembered`. It works even after a stop."""
    run, path = scope._active, scope._next_path(name)
    output, known = {"paths": [*action.paths, path], "plan": plan}, run.state.outcomes.get(path)
    if run.halted or (known and (plan is None or known.data["output"] == output)):
        return
    if plan is not None or intents_under(run.state, action.paths):
        run.recorder.record(Kind.STEP_DONE, path, StepEnded(type="action", instant=True, output=output), inline=True)


def remembered(scope: Scope, tasks: Iterable[str]) -> Iterator[tuple[Action, JsonObject | None]]:
    """What `remember` recorded in these tasks of the scope, but not in the scopes of other workflows inside them."""
    own = {paths.join(scope.path, task) for task in tasks}
    depth = paths.join(scope.path, "task").count("/")
    actions = (each for each in scope.run.state.outcomes.values() if each.data.get("type") == "action")
    for action in sorted(actions, key=lambda event: event.seq):
        if action.path.count("/") == depth and paths.is_at_or_inside_any(action.path, own):
            yield Action(paths.shown(action.path), action.data["output"]["paths"]), action.data["output"]["plan"]


class Saga:
    def __init__(self, scope: Scope, more_actions: Callable[[], Iterable[Action]] = tuple) -> None:
        """`more_actions` gives those that were not `add`ed, in the order in which they ended."""
        self._scope = scope
        self._run = scope._active
        self._state = self._run.state
        self._branch = scope._branch
        self._actions: list[Action] = []
        self._more_actions = more_actions
        self._path = ""
        self._is_open = False
        self._was_replaying_only = False

    def add(self, action: Action) -> None:
        """Call it when the action has ended, whichever way."""
        self._actions.append(action)
        # If a deploy takes the action out of the code, this record shows that an undo is missing.
        if action.undo and (path := action.paths[0] + _UNDOABLE) not in self._state.outcomes and not self._run.halted:
            undoable = StepEnded(type="undoable", instant=True, output={"saga": self._path, "paths": action.paths})
            self._run.recorder.record(Kind.STEP_DONE, path, undoable, inline=True)

    def require_open(self) -> None:
        if not self._is_open:
            raise UsageError("saga.do works only inside its `async with ctx.saga() as saga:` block")

    async def __aenter__(self) -> Self:
        run, branch = self._run, self._branch
        self._path = self._scope._take(":saga")
        if self._path not in self._state.scopes:
            with self._scope._waiting_at(self._path):
                if run.must_hold(branch):
                    await run.hold(branch)
                branch.expose()
            run.recorder.record(Kind.SCOPE_STARTED, self._path, ScopeStarted(type="saga"))
        self._was_replaying_only, self._is_open = branch.replays_only, True
        branch.replays_only |= self._has_plan
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, _: object) -> None:
        run, branch = self._run, self._branch
        branch.replays_only, self._is_open = self._was_replaying_only, False
        if run.halted or kind is GeneratorExit:
            return
        is_stopped = branch.owes_stop or (not branch.undoing and bool(run.cancelling or run.pending_cancel))
        if not self._has_plan and (self._path in self._state.outcomes or not (error or is_stopped)):
            await self._end(branch, "kept")
        elif error:
            self._require_unchanged_code(error)
            await self._undo_on_own_branch(error)
        else:
            error = await self._await_stop()
            await self._undo_on_own_branch(error)
            raise error

    @property
    def _has_plan(self) -> bool:
        return self._path + PLAN in self._state.outcomes

    def _require_unchanged_code(self, error: BaseException) -> None:
        """A deploy that breaks the code must not refund every run that it wakes."""
        is_bug = isinstance(error, Exception) and not isinstance(error, HamesError)
        if is_bug and not (self._has_plan or self._state.retries) and self._scope.has_history():
            self._scope.diverge(f"the code now fails before its recorded steps: {error!r}")

    async def _await_stop(self) -> BaseException:
        try:
            self._run.ensure_open(self._branch)
            await self._run.hold(self._branch)
        except (asyncio.CancelledError, StepError) as error:
            if self._run.halted:
                raise
            return error
        finally:
            self._branch.exposed = False

    async def _undo_on_own_branch(self, error: BaseException) -> None:
        run, branch = self._run, self._branch
        undoing = Branch(run.activity, partial(self._undo_all, error), lambda _: branch.wake())
        undoing.undoing = branch.awaits_undos = True
        try:
            while undoing.task:
                try:
                    await branch.rest()
                except asyncio.CancelledError:  # It was on its way before the undos began.
                    if run.halted:
                        raise
                    branch.owes_stop = True
        finally:
            branch.awaits_undos = False
        run.ensure_open(undoing)
        undoing.result()

    async def _undo_all(self, error: BaseException, branch: Branch[Any]) -> None:
        run, base = self._run, self._scope.path
        actions = self._by_undo_path([*self._missing_actions(), *self._actions, *self._more_actions()])
        if not self._has_plan:
            await self._stop_children(branch, actions.values())
            await run.await_resolutions(branch, base)
            needed = {path: action for path, action in actions.items() if self._needs_undo(action)}
            undos = [{"path": path, "of": self._with_starts(action.paths)} for path, action in needed.items()]
            cause = error_to_json(error, base) if isinstance(error, Exception) else None
            self._scope._record_choice(self._path + PLAN, {"scope": base, "error": cause, "undos": undos[::-1]})
            if run.cancelling and self._state.children:
                run.cancel_children()
        for undo in self._state.outcomes[self._path + PLAN].data["output"]["undos"]:
            action = actions.get(undo["path"]) or Action(undo=_refuse_as_missing)
            await self._undo(branch, undo["path"], replace(action, paths=undo["of"]))
        await self._end(branch, "undone")

    def _missing_actions(self) -> Iterator[Action]:
        known = {action.paths[0] for action in self._actions if action.paths}
        for outcome in self._state.outcomes.values():
            if outcome.data.get("type") == "undoable" and outcome.data["output"]["saga"] == self._path:
                steps = outcome.data["output"]["paths"]
                yield from [] if steps[0] in known else [Action(paths=steps, undo=_refuse_as_missing)]

    async def _stop_children(self, branch: Branch[Any], actions: Iterable[Action]) -> None:
        """A child whose start has an undo of its own is left to that undo."""
        run, state = self._run, self._state
        with_undo = {path for action in actions if action.undo for path in action.paths}
        own = {
            child["uid"]: child
            for path, child in state.children.items()
            if state.outcomes[path].seq > state.scopes[self._path].seq
            and paths.is_inside(path, self._scope.path)
            and not (child["detached"] or paths.is_at_or_inside_any(path, with_undo))
        }
        for record in await run.store.runs.by_uids(list(own)) if own else ():
            path = f"{self._path}:{paths.escape(record.id)}"
            if not record.is_finished:
                await stop_child(run, branch, run.waits.open(path, "child", {"child": record.id}), own[record.uid])
            run.waits.close(path)

    def _with_starts(self, steps: list[str]) -> list[str]:
        """Undoing a child's result undoes that child, so a retry must start another."""
        state = self._state
        asked = (state.requests[path] for path in steps if path in state.requests)
        awaited = {each.data["request"]["child"] for each in asked if each.data["type"] == "child"}
        return steps + [path for path, child in state.children.items() if child["id"] in awaited and path not in steps]

    def _by_undo_path(self, actions: list[Action]) -> dict[str, Action]:
        base, named = self._scope.path, dict[str, Action]()
        for action in actions:
            own = (action.name or paths.shown(next(iter(action.paths), "action"))).removeprefix(base).lstrip("/")
            path = first = paths.join(base, paths.UNDO + own)
            while path in named:
                path = f"{first}#{int(path[len(first) + 1 :] or 1) + 1}"
            named[path] = action
        return named

    def _needs_undo(self, action: Action) -> bool:
        state, fork = self._state, self._state.started.data.get("fork")
        own = [
            intent for intent in intents_under(state, action.paths) if intent.seq >= (fork or {}).get("inherited", 0)
        ]
        if action.undo is None:  # An agent or a workflow that failed inside the action answers for its own effects.
            return any(not self._is_in_inner_program(intent, action) for intent in own)
        if own:
            return True

        def is_borrowed(outcome: Event) -> bool:
            detail = outcome.data.get("detail", ())
            return "done_by_run" in detail or bool(fork and ("answer" in detail or outcome.seq < fork["inherited"]))

        steps = (each for path, each in state.outcomes.items() if paths.is_at_or_inside_any(path, action.paths))
        return not any(map(is_borrowed, steps))

    def _is_in_inner_program(self, intent: Event, action: Action) -> bool:
        scopes = (path for path in paths.ancestors(intent.path) if path in self._state.scopes)
        return any(paths.is_at_or_inside_any(path, action.paths) for path in scopes)

    async def _undo(self, branch: Branch[Any], path: str, action: Action) -> None:
        run, state = self._run, self._state
        await run.order.take_turns(branch, path)
        if path not in state.scopes:
            run.recorder.record(Kind.SCOPE_STARTED, path, ScopeStarted(type="undo", of=action.paths))
        while path not in state.outcomes:
            if path in state.waits:
                await run.waits.rest(branch, path)
            elif error := await self._try(branch, path, action.undo or partial(_refuse, action), action):
                await run.await_resolutions(branch, path)
                described = error_to_json(error, path)
                run.waits.open(path, "undo_failed", {"message": described["message"]}, error=described)
            else:
                finish_undo(run.recorder, path, ScopeDone(status="succeeded", output=None))

    async def _try(self, branch: Branch[Any], path: str, undo: Body[object], action: Action) -> Exception | None:
        place = replace(self._scope._place, branch=branch, budget=Budget(), deadlines=(), key_salt=self._salt(action))
        scope = Scope(place, self._scope._interceptor, path)
        try:
            await undo(scope)
            if not scope._uses:
                raise StepError("the undo took no step, so nothing was undone; is an await missing?", code="no_undo")
        except Exception as error:
            self._run.ensure_open(branch)
            return error
        self._run.ensure_open(branch)
        return None

    def _salt(self, action: Action) -> str:
        """An effect that is done again needs a new undo, even if the undo's `key` is the same as last time."""
        is_fork = "fork" in self._state.started.data
        intents = intents_under(self._state, action.paths)
        again = (each for each in intents if is_fork or "shared_key" in each.data or self._state.redone[each.path])
        return next((f":{intent.data['key']}" for intent in again), "")

    async def _end(self, branch: Branch[Any], fate: str) -> None:
        await self._run.order.take_turns(branch, self._path)
        if self._path not in self._state.outcomes:
            self._run.recorder.record(Kind.SCOPE_DONE, self._path, ScopeDone(status="succeeded", output=fate))


def _refuse(action: Action, _: Scope) -> Awaitable[object]:
    step = paths.shown(action.paths[0]) if action.paths else "the action"
    raise StepError(f"{step} took effect but gave no result to undo it with; undo it by hand", code="no_result")


def _refuse_as_missing(_: Scope) -> Awaitable[object]:
    raise StepError("today's code gives no undo for this step; restore it, or undo the step by hand", code="no_undo")
