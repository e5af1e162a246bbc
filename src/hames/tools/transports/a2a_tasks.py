"""A call to an A2A agent, which may take days and ask questions on the way.

- The step NAME stands for the whole call and has its output, so keys, forks and evals treat it as any other call. It is
  tried first, in case one of those has its outcome, and is taken in earnest once the remote task has ended.
- The message that starts the task is an effect of its own. In doubt, it is sent again only if the agent takes a
  repeated message for the same one, or the tool is declared idempotent.
- A task that has started is waited for, however long its agent is away. Only one that the agent has lost is in doubt.
- If the call is stopped, a saga cancels the task. A task that another run started is left alone.

The names of the steps are part of the stored format:

NAME:card#n       reads the agent's card, before the nth task
NAME:send#n       starts that task
NAME:status#n     waits until the task has ended or needs input
NAME:question#n   puts the agent's question to the run's user; NAME:confirm#n asks for an approval that the agent needs
NAME:answer#n     sends the answer
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar, cast

from hames.definitions.base import Effect
from hames.definitions.templates.engine import as_text
from hames.definitions.templates.render import off_loop, render
from hames.definitions.tools import ToolSpec
from hames.errors import UNCERTAIN, HamesError, OutcomeUnknown, StepError, ToolError
from hames.journal import paths
from hames.journal.secrets import shorten
from hames.journal.values import Json, JsonObject
from hames.kernel.scope import Scope
from hames.kernel.steps import Attempt, Step, Unfinished
from hames.kernel.together.sagas import Action, Saga, acting
from hames.retries import is_retryable
from hames.tools.contract import StepFor, UnusableReply, take_call
from hames.tools.transports.a2a import TASK_NOT_FOUND, Card, RemoteAgent, TaskStatus
from hames.tools.transports.http import HttpClient, header_value

T = TypeVar("T")

CONTEXT_ARGUMENT = "context_id"
QUICK_POLLS_S = (0.02, 0.05, 0.1, 0.2, 0.4, 0.8)  # A short task ends during these pauses, and its run does not park.
LONGEST_POLL_S = 300
_ENDED = ("completed", "failed", "cancelled", "rejected", "lost")
_STEP = "a2a"  # It is the type of the steps, and of the note which says that the call has reported a task's failure.
_TASK = "a2a_task"  # An output of NAME:send without this key comes from `resolve --done`, `reconcile` or an eval.


async def call_agent(http: HttpClient, spec: ToolSpec, place: Scope, args: JsonObject, step_for: StepFor) -> Json:
    return await _Call(http, spec, place, args, step_for).make()


class _Call:
    def __init__(self, http: HttpClient, spec: ToolSpec, place: Scope, args: JsonObject, step_for: StepFor) -> None:
        self._http = http
        self._spec = spec
        self._place = place
        self._run = place.run
        self._args = args
        self._step_for = step_for
        self._effect: Effect = spec.effect or "once"
        self._uses = Counter[str]()
        self._card: Card
        self._task: TaskStatus | None = None  # The latest task, from when it has started.

    async def make(self) -> Json:
        while True:
            if not self._place.was_reached(f":card#{self._uses[':card'] + 1}"):
                with suppress(Unfinished):
                    return await take_call(self._place, self._reporting_step())
            try:
                await self._run_a_task()
            except StepError as error:
                # The call's own step fails too, for the tool's health and figures. A retry must begin at the cause.
                with suppress(StepError):
                    await take_call(self._place, self._failing_step(error))
                raise

    # The call's own step

    def _reporting_step(self) -> Step:
        """It reports how the latest task ended. A failure is reported once, so that trying again starts a new task."""
        task, state = self._task, self._run.state
        is_in_doubt = self._place.path in state.intents

        @asynccontextmanager
        async def with_news() -> AsyncIterator[None]:
            if task is None or self._was_reported(task):
                raise Unfinished
            yield

        step = self._step_for(self._report)
        step.slot, step.reconcile = with_news, None
        if task is None or self._was_reported(task):
            step.effect = "once" if is_in_doubt else step.effect
        elif self._effect == "read" or task["state"] == "rejected":
            step.effect, step.key = "read", None
        else:
            step.effect = "once" if task["state"] == "lost" else "idempotent"
        return step

    async def _report(self, attempt: Attempt, _: JsonObject) -> object:
        task = self._task
        assert task
        if task["state"] == "completed":
            return task["output"]
        ending = "failed" if task["state"] == "failed" else f"was {task['state']}"
        message = f"task {task['id']} of {self._spec.name} {ending}: {shorten(task['text'], 2000)}".removesuffix(": ")
        details = {"task": task["id"]}
        if self._effect != "read" and task["state"] in ("failed", "cancelled"):
            raise UnusableReply(message, code="tool_failed", details=details | {UNCERTAIN: True})
        attempt.note({"type": _STEP, "data": details})
        if self._effect != "read" and task["state"] == "lost":
            raise OutcomeUnknown(message, code="a2a_error")
        raise ToolError(message, details=details)

    def _was_reported(self, task: TaskStatus) -> bool:
        notes = self._run.state.notes.get(_STEP, ())
        return any(note.path == self._place.path and note.data["data"]["task"] == task["id"] for note in notes)

    def _failing_step(self, error: StepError) -> Step:
        async def fail(*_: object) -> None:
            raise ToolError(error.message, code=error.code, details=error.details)

        return replace(self._step_for(fail), effect="read", key=None, slot=None, retries=0)

    # One task

    async def _run_a_task(self) -> None:
        place, self._task = self._place, None
        card_step = self._exchange({"tool": self._spec.name}, self._read_card, "read")
        self._card = await place.step(self._next(":card"), card_step)
        name = self._next(":send")
        async with Saga(place) as saga:
            with acting(place, Action()) as scope:  # A stop waits for the reply, which names the task to cancel.
                sent = await scope.step(name, self._starting_step(name))
            if not (isinstance(sent, dict) and _TASK in sent):
                self._task = cast(TaskStatus, {"id": "", "state": "completed", "output": sent})
                return
            task = self._task = sent[_TASK]
            if task["state"] not in _ENDED and self._is_own(name):
                # The start is no part of the action. A retry after the undo must not start the work a second time.
                saga.add(Action("task", [paths.join(place.path, ":task")], partial(self._cancel, task["id"])))
            self._task = await self._follow(task)

    async def _read_card(self, _: Attempt) -> Card:
        return await (await self._agent()).card()

    def _starting_step(self, name: str) -> Step:
        args, context = dict(self._args), ""
        # A model that could name any context could read what other users have told the agent.
        if CONTEXT_ARGUMENT in (*self._spec.bind, *(self._spec.schemas.input or {}).get("properties", ())):
            context = as_text(args.pop(CONTEXT_ARGUMENT, None) or "")

        async def start(attempt: Attempt) -> JsonObject:
            return {_TASK: await (await self._agent()).send(self._card, attempt, args, effect, context=context)}

        effect, whole = self._effect_of_messages(), self._step_for(self._report)
        step = self._exchange({"tool": self._spec.name, "args": self._args}, start, effect)
        if self._place.was_reached(paths.REDO):  # A fork asks about requests that are alike, and it has asked already.
            step.request["name"] = "approved again"
        step.key, step.reconcile = whole.key and whole.key + name, whole.reconcile
        step.output_schema, in_its_turn = whole.output_schema, step.slot
        is_in_doubt = partial(self._run.state.intents.__contains__, paths.join(self._place.path, name))
        once_reachable = partial(self._once_reachable, name, self._shows_its_card)
        step.slot = lambda: in_its_turn() if in_its_turn and not is_in_doubt() else once_reachable()
        return step

    def _effect_of_messages(self) -> Effect:
        return "idempotent" if self._effect == "once" and self._card["is_hames"] else self._effect

    def _is_own(self, name: str) -> bool:
        state = self._run.state
        sent = state.outcomes[paths.join(self._place.path, name)]
        is_inherited = sent.seq < state.started.data.get("fork", {}).get("inherited", 0)
        return not (is_inherited or {"done_by_run", "answer"} & sent.data.get("detail", {}).keys())

    async def _cancel(self, task: str, scope: Scope) -> None:
        async def cancel(_: Attempt) -> str:
            """Returns the task's state. A cancel that comes after the task's end is no failure."""
            agent = await self._agent()
            try:
                return (await agent.cancel(self._card, task))["state"]
            except HamesError as error:
                latest, _trouble = await self._poll(cast(TaskStatus, {"id": task, "state": "working"}))
                if latest["state"] in _ENDED:
                    return latest["state"]
                message = f"task {task} of {self._spec.name} could not be cancelled, and may go on: {error.message}"
                raise ToolError(message, code=error.code, retryable=is_retryable(error)) from None

        await scope.step("cancel", replace(self._exchange({"name": task}, cancel, "read"), slot=None))

    # Following a task

    async def _follow(self, task: TaskStatus) -> TaskStatus:
        answered, refusal, draft = None, "", ""
        while task["state"] not in _ENDED:
            if not self._asks_us(task) or task["mark"] == answered:
                task = await self._watch(self._next(":status"), task, self._place, answered=answered)
                continue
            draft = task["draft"]
            # Someone may answer at the agent's end, so the task is watched while its question is open here.
            asking = self._next(":confirm" if self._needs_approval(task) else ":question")
            async with self._place.branches() as branches:
                branches.start(partial(self._ask, asking, task, refusal))
                branches.start(partial(self._watch, self._next(":status"), task, is_asking=True))
                first = await branches.next()
            if "state" in first:
                task, refusal = cast(TaskStatus, first), ""
            elif not (refusal := await self._send_answer(task, first)):
                answered = task["mark"]
        if task["state"] == "completed" and task["text"] and draft and draft == task["draft"]:
            # The artifact is older than the last answer, so only the closing message says what became of it.
            task["output"] = [task["output"], task["text"]]
        return task

    def _asks_us(self, task: TaskStatus) -> bool:
        """Another Hames says whether this caller may answer. If not, somebody there must."""
        return task["state"] == "input-required" and (task["wait"] is not None or not self._card["is_hames"])

    def _needs_approval(self, task: TaskStatus) -> bool:
        return task["wait"] is not None and task["wait"]["kind"] == "approval"

    async def _ask(self, name: str, task: TaskStatus, refusal: str, scope: Scope) -> JsonObject:
        """Returns the arguments of the answering message. An approval stays one, since a run's user may not give it."""
        wait, agent, again = task["wait"] or {}, self._spec.name, refusal and f" (The last answer failed: {refusal})"
        if not self._needs_approval(task):
            question = wait.get("message") or task["text"] or "It needs more input."
            question += f"\n\nIts work so far: {task['draft']}" if task["draft"] else ""
            text = (await scope.wait_for_answer(name, f"{agent} asks: {question}{again}"))["text"]
            return {"message": text} | ({"wait": wait["id"]} if wait else {})
        message = f"{agent} needs an approval of {wait.get('tool') or wait['path']}. {wait.get('message') or ''}"
        permission = self._spec.approval and self._spec.approval.permission
        answer = await scope.wait_for_approval(
            name, wait.get("args"), message=message.strip() + again, permission=permission
        )
        return {"wait": wait["id"], "approved": answer["approved"], "comment": answer.get("comment")}

    async def _send_answer(self, task: TaskStatus, answer: JsonObject) -> str:
        """Returns why the agent refused it, if it did."""
        name, effect = self._next(":answer"), self._effect_of_messages()

        latest = task

        async def check() -> bool:
            nonlocal latest
            latest, trouble = await self._poll(task)
            return not trouble

        async def send(attempt: Attempt) -> bool:
            # If the question was answered at the other end, this answer would be taken for that of the next one.
            if is_open := (latest["state"], latest["mark"]) == (task["state"], task["mark"]):
                agent = await self._agent()
                await agent.send(self._card, attempt, answer, effect, context=task["context"], task=task["id"])
            return is_open

        step = self._exchange({"name": task["id"], "args": answer}, send, effect)
        try:
            await self._place.step(name, replace(step, slot=partial(self._once_reachable, name, check)))
        except StepError as error:
            return error.message
        return ""

    async def _watch(
        self, name: str, task: TaskStatus, scope: Scope, *, answered: str | None = None, is_asking: bool = False
    ) -> TaskStatus:
        """Polls are no steps, so that a long task does not fill the journal. Only the news is recorded."""
        latest, trouble = task, ""

        async def has_news() -> bool:
            nonlocal latest, trouble
            latest, trouble = await self._poll(latest)
            if is_asking:
                return (latest["state"], latest["mark"]) != (task["state"], task["mark"])
            return latest["state"] in _ENDED or (self._asks_us(latest) and latest["mark"] != answered)

        def why() -> str:
            # What other agents say while they work may change at every poll, and each change would be journaled.
            is_steady = self._card["is_hames"] or latest["state"].endswith("-required")
            reason = trouble or (latest["text"] if is_steady and not is_asking else "")
            return f"task {task['id']} of {self._spec.name} has not ended: {shorten(reason, 500)}".removesuffix(": ")

        async def ends_soon() -> bool:
            for pause_s in QUICK_POLLS_S:
                await self._run.clock.sleep(pause_s)
                if await has_news():
                    return True
            return False

        @asynccontextmanager
        async def with_news() -> AsyncIterator[None]:
            was_parked = paths.join(scope.path, f"{name}:poll") in self._run.state.waits
            if is_asking or was_parked or not await ends_soon():
                await scope.wait_until(f"{name}:poll", has_news, why, longest_pause_s=LONGEST_POLL_S)
            yield

        async def tell(_: Attempt) -> TaskStatus:
            return latest

        news: TaskStatus = await scope.step(name, Step(_STEP, {"name": task["id"]}, tell, slot=with_news))
        return news

    async def _poll(self, task: TaskStatus) -> tuple[TaskStatus, str]:
        """The task's status, or the one that was known and why there is no newer one."""
        try:
            return await self._in_time(lambda agent: agent.status(self._card, task["id"])), ""
        except UnusableReply as error:
            return task | {"state": "failed", "text": error.message}, ""
        except HamesError as error:
            if error.details.get("rpc_code") == TASK_NOT_FOUND:
                return task | {"state": "lost", "text": "its agent no longer knows it"}, ""
            return task, f"it cannot be asked ({error.code} {error.details.get('status', '')}".rstrip() + ")"

    # What they share

    @asynccontextmanager
    async def _once_reachable(self, name: str, answers: Callable[[], Awaitable[bool]]) -> AsyncIterator[None]:
        """A message to an agent that is away would use up its retries, and then need a person."""
        message = f"its message is sent once {self._spec.name} can be reached"
        await self._place.wait_until(f"{name}:offline", answers, message, longest_pause_s=LONGEST_POLL_S)
        yield

    async def _shows_its_card(self) -> bool:
        with suppress(HamesError):
            return bool(await self._in_time(RemoteAgent.card))
        return False

    async def _in_time(self, request: Callable[[RemoteAgent], Awaitable[T]]) -> T:
        try:
            async with asyncio.timeout(self._step_for(self._report).timeout_s):
                return await request(await self._agent())
        except TimeoutError:
            raise OutcomeUnknown("no reply came in time", code="timeout") from None

    def _exchange(self, request: JsonObject, execute: Callable[[Attempt], Awaitable[object]], effect: Effect) -> Step:
        """A step with the tool's timeout, retries and limits."""
        whole = self._step_for(self._report)
        return Step(
            _STEP, request, execute, effect, whole.timeout_s, whole.retries, slot=whole.slot, error_class=ToolError
        )

    async def _agent(self) -> RemoteAgent:
        headers = await off_loop(render, self._spec.headers, {"args": self._args, "run": self._run.facts()})
        sent = {name: header_value(name, value) for name, value in headers.items() if value is not None}
        return RemoteAgent(self._http, self._spec, sent)

    def _next(self, name: str) -> str:
        """Branches count names on their own, so the numbers are given here."""
        self._uses[name] += 1
        return f"{name}#{self._uses[name]}"
