"""Runs one task. The keys that all task types share wrap the task's performer in this order, outermost first:

    for_each > on_error > retries > condition > timeout > assert > repeat_until > undo > approval > remind

The paths are part of the stored format: `name`, then `[index]`, `:try` and `:round` where they apply.
"""

import math
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, takewhile

from hames.definitions.templates.engine import as_text
from hames.definitions.templates.render import guard, off_loop, render, render_text
from hames.definitions.tools import Approval
from hames.definitions.workflow.graph import Graph
from hames.definitions.workflow.tasks import MAX_ITEMS, Task, TaskReminder, ToolTask, WaitTask
from hames.errors import StepError
from hames.journal import paths
from hames.journal.events import Event
from hames.journal.secrets import shorten
from hames.journal.state import RunState
from hames.journal.summary import describe_error
from hames.journal.values import Json, JsonObject
from hames.kernel.scope import Body, Finished, Scope
from hames.services import Services
from hames.tools.approvals import require_approval
from hames.tools.gate import editable_schema
from hames.workflows.performers import PERFORMERS, STEP, TaskInput, only_reads
from hames.workflows.undo import perform_undoably

TRY = ":try"  # The inner scope that a task's `fallback` and `retries` apply to.


async def skip(scope: Scope) -> None:
    scope.mark("skipped")


@dataclass(slots=True)
class TaskRun:
    services: Services
    graph: Graph
    task: Task
    names: JsonObject
    remind: Callable[[Scope, str, JsonObject], Awaitable[None]]  # Runs a reminder, given the wait's item and index.

    def run(self, scope: Scope, name: str) -> Awaitable[Finished]:
        return self._in_child_scope(scope, name, self._with_fallback if self.task.for_each is None else self._for_each)

    async def _in_child_scope(self, scope: Scope, name: str, body: Body[Json]) -> Finished:
        tolerated = self.task.on_error == "continue"
        try:
            return await scope.child(name, body, type=self.task.type, tolerated=tolerated)
        except StepError:
            if not tolerated:
                raise
            scope.mark("degraded")
            return Finished(None, "failed")

    async def _for_each(self, scope: Scope) -> Json:
        items = await off_loop(render, self.task.for_each, self.names)
        if not isinstance(items, list):
            raise StepError(f"for_each must give a list, not {shorten(as_text(items), 100)}", code="template")
        if len(items) > MAX_ITEMS:
            raise StepError(f"for_each gave {len(items):,} items; the limit is {MAX_ITEMS:,}", code="too_many_items")
        bodies = (partial(self._item, index, item) for index, item in enumerate(items))
        return await scope.gather(bodies, concurrency=self.task.concurrency)

    async def _item(self, index: int, item: Json, scope: Scope) -> Json:
        item_run = replace(self, names=self.names | {"item": item, "index": index})
        return (await self._in_child_scope(scope, f"[{index}]", item_run._with_fallback)).value

    async def _with_fallback(self, scope: Scope) -> Json:
        task = self.task
        retries = 0 if PERFORMERS[task.type].is_call else task.retries or 0
        if not retries and task.fallback is None:
            return await self._unless_skipped(scope)
        try:
            tried = await scope.child(TRY, self._unless_skipped, type="try", retries=retries)
        except StepError:
            if task.fallback is None:
                raise
            scope.mark("degraded")
            return await off_loop(render, task.fallback, self.names)
        scope.mark(tried.status)
        return tried.value

    async def _unless_skipped(self, scope: Scope) -> Json:
        task = self.task
        if task.condition is not None and not await off_loop(guard, task.condition, self.names):
            return await skip(scope)
        if task.resource_type:
            scope.use_resource(task.resource_type)
        try:
            return await scope.limit_time(None if PERFORMERS[task.type].is_call else task.timeout, self._asserted)
        except StepError as error:
            # An error with a path comes from a failed step, such as a tool whose own error code is "rejected".
            if error.code != "rejected" or error.path is not None:
                raise
            return await skip(scope)

    async def _asserted(self, scope: Scope) -> Json:
        task = self.task
        for tries in count(1):
            output = await (self._perform(scope, self.names) if task.repeat_until is None else self._repeat(scope))
            if task.assertion is None or await off_loop(guard, task.assertion, self._with_output(output)):
                return output
            if tries >= self._tries_allowed(scope):
                break
        message = task.assert_message and await off_loop(render_text, task.assert_message, self._with_output(output))
        raise StepError(message or f"assert failed: {as_text(task.assertion)}", code="assert_failed")

    def _tries_allowed(self, scope: Scope) -> int:
        """A read-only task that fails its `assert` gets `retries` more tries. Retrying the run renews its tries."""
        if not only_reads(self.services, self.task):
            return 1
        errors = [event.data["error"] for event in retries_around(scope.run.state, scope.path)]
        retried = sum((error["code"], error["path"]) == ("assert_failed", scope.path) for error in errors)
        return (1 + (self.task.retries or 0)) * (1 + retried)

    async def _repeat(self, scope: Scope) -> Json:
        task, output = self.task, None
        for _ in range(task.max_repeats):
            output = await self._perform(scope.within(":round"), self.names | {task.name: output})
            if await off_loop(guard, task.repeat_until, self._with_output(output)):
                return output
        until = as_text(task.repeat_until)
        message = f"after {task.max_repeats} rounds (max_repeats) it is still not true that {until}"
        raise StepError(message, code="max_repeats")

    def _with_output(self, output: Json) -> JsonObject:
        return self.names | {"output": output, self.task.name: output}

    def _perform(self, scope: Scope, names: JsonObject) -> Awaitable[Json]:
        if undo := self.task.undo:
            return perform_undoably(scope, self.task, undo, names, partial(self._approve_and_perform, names))
        return self._approve_and_perform(names, scope)

    async def _approve_and_perform(self, names: JsonObject, scope: Scope) -> Json:
        task = self.task
        given = await off_loop(render, task.input_templates(), names)
        if task.approval:
            given = await self._approve(scope, task.approval, names, given)
        call = TaskInput(self.services, scope, self.graph, task, given, names.get("item"))
        perform = partial(PERFORMERS[task.type].perform, call)
        if not (isinstance(task, WaitTask) and task.remind):
            return await perform()
        async with scope.branches() as branches:
            branches.start(partial(self._keep_reminding, task.remind))
            return await perform()

    async def _approve(self, scope: Scope, approval: Approval, names: JsonObject, given: JsonObject) -> JsonObject:
        """Return the task's inputs, with any arguments that the approver gave. The gate checks those as usual."""
        shown: JsonObject
        if isinstance(self.task, ToolTask):
            args, shown = given["args"], {"tool": self.task.tool}
            if self.services.tools.has(self.task.tool):
                shown["schema"] = editable_schema(self.services.tools.find(self.task.tool))
        else:
            args, shown = {key: value for key, value in given.items() if value is not None}, {}
        consent = await require_approval(scope, approval, names | {"args": args}, args, **shown)
        return given if consent.args is None else given | {"args": consent.args}

    async def _keep_reminding(self, reminder: TaskReminder, scope: Scope) -> None:
        item: JsonObject = {name: self.names[name] for name in ("item", "index") if name in self.names}
        pause_s = reminder.after or reminder.every
        while pause_s:
            await scope.sleep(":remind", pause_s, hidden=True)
            # If no worker was running for a while, a reminder can come due just as its wait times out.
            if scope.decide(":due", partial(_still_waits, scope)):
                await self.remind(scope, reminder.task, item)
            pause_s = reminder.every


def _still_waits(scope: Scope) -> bool:
    wait = scope.run.state.waits.get(scope.path + STEP)
    return wait is not None and scope.run.clock.now() < (wait.data["until"] or math.inf)


def describe_task(state: RunState, path: str) -> JsonObject:
    """What templates see as `run.tasks.NAME`. A task that began and has no outcome was stopped by a failure."""
    outcome = state.outcomes.get(path)
    if outcome is None:
        return {"status": "cancelled" if path in state.scopes else "pending", "error": None}
    status = outcome.data.get("status", "failed")
    error = next(_errors(state, path), None) if status in ("failed", "degraded") else None
    return {"status": status, "error": error and describe_error(error)}


def retries_around(state: RunState, path: str) -> list[Event]:
    """The retry events of this scope, the scopes around it and the whole run."""
    return [event for scope in {"", *paths.ancestors(path), path} for event in state.retries.get(scope, ())]


def _errors(state: RunState, path: str) -> Iterator[JsonObject]:
    items = takewhile(state.scopes.__contains__, (f"{path}[{index}]" for index in count()))
    for place in (path, *items):
        for outcome in map(state.outcomes.get, (place, place + TRY)):
            if outcome and "error" in outcome.data:
                yield outcome.data["error"]
