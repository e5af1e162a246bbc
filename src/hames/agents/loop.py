"""The agent loop: take a new user message if there is one, or else make the next move, until a move ends the turn.

`moves.next_move` chooses each move. The step paths are part of the stored format: `turn#n` is a model call and
`turn#n/tool#m` is a tool call that it requested. The `compaction`, `wait` and `limit` paths are siblings of `turn#n`.
"""

from contextlib import suppress
from functools import partial
from itertools import count
from typing import assert_never

from hames.agents import moves
from hames.agents.builtins.contract import AgentTurn, Feature
from hames.agents.builtins.features import open_features
from hames.agents.builtins.handoffs import PREFIX, reachable_agent
from hames.agents.calls import CallResult, ToolCalls
from hames.agents.context.conversation import Conversation
from hames.agents.context.keeper import ContextKeeper
from hames.agents.context.memory import describe_failure
from hames.agents.context.window import Window
from hames.agents.hooks import HookedModel, guard_scope
from hames.agents.toolbox import Toolbox
from hames.definitions.agents import REDIRECT_SIGNAL, AgentSpec, Reminder, Stage, StageWait
from hames.definitions.schema.checks import check_params
from hames.definitions.templates.engine import as_text
from hames.definitions.templates.render import off_loop, render, render_text
from hames.errors import StepError, UsageError
from hames.journal.values import Json, JsonObject
from hames.kernel.halts import Finish
from hames.kernel.limits import BudgetExceeded
from hames.kernel.scope import Scope
from hames.models.media.files import pictures_in
from hames.models.messages import Reply, assistant_message, user_message
from hames.services import Services
from hames.tools.gate import Gate

CLOSING = "The goal is reached. Call no more tools. Reply with a short summary of what was done."
LOOP_WARNING = "Warning: you are repeating the same calls with the same results. Do something else, or answer."
SUPERSEDED = describe_failure(StepError("It was not made, since the user sent a new message.", code="not_made"))


async def run_agent(
    services: Services, scope: Scope, spec: AgentSpec, params: JsonObject, message: Json, *, remember: bool = False
) -> Finish:
    """Run one turn of an agent. The caller has already validated `spec` and `params`."""
    agent = _Agent(services, scope, spec, params, await Conversation.open(scope, services.tools, remember=remember))
    await agent.add_user_message(as_text(message or params or "Begin."), params)
    return await agent.run()


class _Agent:
    def __init__(
        self, services: Services, scope: Scope, spec: AgentSpec, params: JsonObject, conversation: Conversation
    ) -> None:
        self._scope = scope
        self._first = spec  # The turn's limits, budget and output schema are this agent's, whoever takes over.
        self._first_services = services
        self._first_params = params
        self._conversation = conversation
        self._memory = conversation.memory
        self._progress = moves.TurnState()
        self._allowances = scope.limit_budget(tokens=spec.agent.budget.tokens, usd=spec.agent.budget.usd)
        self._become(self._agent_in_charge())
        self._features: Feature
        self._toolbox: Toolbox
        self._turn: Scope  # The scope of the latest model call.
        self._window: Window

    async def run(self) -> Finish:
        if (handoff := self._memory.handoff) and self._spec.name != handoff["to"].partition("@")[0]:
            await self._conversation.change(self._scope, handoff=None, stage=None)
        await self._equip()
        move_numbers = count(1)
        while True:
            if (message := await _poll_user_message(self._scope, next(move_numbers))) is not None:
                await self.add_user_message(message)
            elif finish := await self._make_move(await self._next_move()):
                return finish

    def _agent_in_charge(self) -> AgentSpec:
        """A thread stays with the agent that it was handed to, unless a turn is started with a third one."""
        handoff = self._memory.handoff
        if handoff is None or handoff["first"] != self._first.name:
            return self._first
        return reachable_agent(self._first_services, self._first, handoff["to"]) or self._first

    def _become(self, spec: AgentSpec) -> None:
        self._spec, self._services, self._params = spec, self._first_services, self._first_params
        if spec is not self._first:
            if agent := self._services.agent_objects.get(spec.name):
                self._services = self._services.including(agent)
            with suppress(UsageError):  # The params were checked for the first agent, and only gain defaults.
                self._params = check_params(spec.params, self._params)
        guard_scope(self._scope, self._first.name, spec.name)
        self._context = ContextKeeper(self._services, self._scope, spec, self._conversation)

    async def _equip(self) -> None:
        services, spec = self._services, self._spec
        turn = AgentTurn(services, spec, self._scope, self._conversation, self._params, self._first.name)
        self._features = await open_features(turn)
        self._toolbox = Toolbox(services, spec, spec.stage(self._memory.stage), self._features)

    @property
    def _output_schema(self) -> JsonObject | None:
        return self._first.agent.output_schema or self._spec.agent.output_schema

    async def _next_move(self) -> moves.Move:
        stage, names = self._toolbox.stage, self._template_names()
        return await off_loop(moves.next_move, self._spec, stage, self._progress, names, self._first)

    async def _make_move(self, move: moves.Move) -> Finish | None:
        match move:
            case moves.Think():
                return await self._think()
            case moves.Act():
                await self._act(move)
            case moves.Enter():
                await self._enter(move.stage)
            case moves.WaitForSignal():
                await self._wait(move.wait)
            case moves.Close():
                return await self._close(move.then)
            case moves.Conclude():
                return Finish(move.output, stop_reason="answered")
            case moves.Limit():
                return await self._stop_or_ask(move)
            case _:
                assert_never(move)
        return None

    async def add_user_message(self, message: str, params: Json = None) -> None:
        """Tool calls that have not started are dropped, because the user may have changed their mind."""
        progress = self._progress
        if progress.calls:
            dropped = dict.fromkeys(self._memory.blocks[-1].calls, SUPERSEDED)
            await self._conversation.change(self._scope, amend={"results": dropped})
        progress.calls, progress.answer, progress.repeats = (), None, 0
        said = user_message(message, self._images_in(params))
        await self._conversation.add_user_message(self._scope, said, self._context.budget)

    async def _think(self) -> Finish | None:
        progress = self._progress
        try:
            reply = await self._ask_model(self._toolbox)
        except StepError as error:
            return await self._stop_or_ask(self._as_limit(error))
        await self._conversation.add(self._turn, reply.message)
        progress.calls, progress.words = reply.tool_calls, reply.text or progress.words
        progress.answer, progress.has_news = (None, False) if reply.tool_calls else (reply, True)
        if progress.answer and (objection := self._review(reply)) and progress.steps < self._first.agent.max_steps:
            progress.answer, progress.has_news = None, False
            await self._conversation.note(self._turn, objection)
        return None

    def _review(self, answer: Reply) -> str:
        return " ".join(filter(None, [review(answer.text) for review in self._features.reviews]))

    async def _act(self, move: moves.Act) -> None:
        progress, toolbox, scope = self._progress, self._toolbox, self._scope
        calls = ToolCalls(
            self._services, self._spec, self._conversation, self._context.archive, toolbox, self._window, move.calls
        )
        handoff = self._memory.handoff
        outcomes, progress.calls = await calls.make(self._turn), ()
        results, toolbox.script_results = toolbox.script_results, {}
        await self._add_results(results | {each.call.name: each.output for each in outcomes if each.is_result})
        polling = {name for name, tool in toolbox.tools.items() if tool.polling}
        counted = [each for each in outcomes if not (each.is_result and each.call.name in polling)]
        progress.count_repeats(map(_identity, counted))
        if images := self._images_in([[outcome.output, outcome.attachments] for outcome in outcomes]):
            await self._conversation.add(self._turn, user_message("[The images in those results]", images))
        if progress.repeats == moves.WARN_AT_REPEATS:
            await self._conversation.note(self._turn, LOOP_WARNING)
        if self._first.agent.timeout:
            progress.worked_s = self._turn.decide(":worked", scope.worked_s)
        if self._memory.handoff is not handoff:
            progress.has_news = progress.was_signalled = False
            self._become(self._agent_in_charge())
            await self._equip()

    async def _enter(self, stage: Stage) -> None:
        progress, self._toolbox = self._progress, Toolbox(self._services, self._spec, stage, self._features)
        stale = {*self._toolbox.refs, *([stage.wait.signal] if stage.wait else [])}
        self._scope.decide(":stage", lambda: stage.name)
        await self._conversation.change(self._scope, stage=stage.name, results=_without(self._memory.results, stale))
        progress.results = _without(progress.results, stale)
        progress.has_news = progress.was_signalled = False
        if progress.answer and (stage.instructions or stage.tools):
            progress.answer = None
            await self._conversation.note(self._scope, f"Go on with the next stage: {stage.name}.")

    async def _wait(self, wait: StageWait) -> None:
        names, scope = self._template_names(), self._scope.within("wait")
        async with scope.branches() as branches:
            if wait.remind:
                args = await off_loop(render, wait.remind.args, names)
                branches.start(partial(_keep_reminding, self._services.tools, wait.remind, args))
            data = await scope.wait_for_signal("", wait.signal, schema=wait.data_schema, timeout_s=wait.timeout)
        await self._conversation.note(self._scope, f"The signal {wait.signal} has come: {as_text(data)}")
        await self._add_results({wait.signal: data})
        self._progress.answer, self._progress.was_signalled, self._progress.repeats = None, True, 0

    async def _close(self, then: Stage | None) -> Finish:
        await self._conversation.note(self._scope, CLOSING)
        try:
            reply = await self._ask_model(None)
        except StepError as error:
            if self._output_schema or error.code not in ("empty_reply", "bad_reply"):
                limit = self._as_limit(error)
                if self._output_schema:
                    return await self._stop_or_ask(limit) or await self._close(then)
            self._scope.mark("degraded")  # The work is done, and only its summary is missing.
            return Finish(self._work_so_far(), stop_reason="goal")
        await self._conversation.add(self._turn, assistant_message(reply.text) if reply.tool_calls else reply.message)
        self._review(reply)  # The work is done, so an objection is only recorded.
        if then:
            self._progress.answer = None
            await self._enter(then)
        return Finish(reply.output, stop_reason="goal")

    async def _stop_or_ask(self, limit: moves.Limit) -> Finish | None:
        """End the turn at a limit, or return None if a person allows the agent to continue."""
        progress, reason = self._progress, limit.reason
        if self._first.agent.on_limit == "ask" and limit.can_go_on:
            request = {"agent": self._spec.name, "limit": limit.reason}
            message = f"The agent {self._spec.name} has stopped: {limit.message}. Let it go on?"
            if (await self._scope.wait_for_approval("limit", request, message=message))["approved"]:
                for allowance in self._allowances:
                    allowance.limit += allowance.limit / progress.rounds
                progress.rounds, progress.repeats = progress.rounds + 1, 0
                return None
            reason = "user"
        work = self._work_so_far()
        error = StepError(f"the agent {self._spec.name} stopped: {limit.message}", code=limit.reason, details=work)
        return Finish(work, error, reason)

    async def _ask_model(self, toolbox: Toolbox | None) -> Reply:
        agent, names = self._spec.agent, self._template_names()
        self._progress.steps += 1
        self._turn = self._scope.within(f"turn#{self._progress.steps}")
        texts = self._spec.instructions, self._toolbox.stage.instructions
        parts = [(await off_loop(render_text, text, names)).strip() for text in texts]
        parts.append(self._features.instructions)
        self._window = await self._context.prepare(self._scope, self._turn, "\n\n".join(filter(None, parts)), toolbox)
        layout = self._window.lay_out(self._memory)
        return await HookedModel(self._services, agent.name, agent.model).chat(
            self._turn,
            "",  # With no name of its own, the step has the path of its scope, such as `turn#1`.
            layout.messages,
            tools=self._window.tools,
            output_schema=self._output_schema,
            temperature=agent.temperature,
            max_tokens=agent.max_tokens,
            detail={"context": layout.spent},
        )

    async def _add_results(self, results: JsonObject) -> None:
        self._progress.results |= results
        self._progress.has_news = True
        if results:
            await self._conversation.change(self._scope, results=self._memory.results | results)

    def _as_limit(self, error: StepError) -> moves.Limit:
        """Convert an exceeded budget to a limit, and raise any other error again."""
        if error.code != BudgetExceeded.code:
            raise error
        is_own_budget = error.details.get("scope") == self._scope.path and bool(self._allowances)
        return moves.Limit("budget", error.message, can_go_on=is_own_budget)

    def _images_in(self, value: Json) -> list[JsonObject]:
        return pictures_in(value) if self._spec.agent.context.images else []

    def _work_so_far(self) -> JsonObject:
        return {"text": self._progress.words, "results": self._progress.results}

    def _template_names(self) -> JsonObject:
        return {"params": self._params, "results": self._memory.results, "run": self._scope.run.facts()}


def _identity(outcome: CallResult) -> Json:
    """What makes two calls the same. A transfer takes no arguments, so any that the model adds do not count."""
    call = outcome.call
    is_transfer = call.name.startswith(PREFIX) and not outcome.is_result
    return [call.name, {} if is_transfer else call.args, outcome.text]


def _without(results: JsonObject, names: set[str]) -> JsonObject:
    return {name: value for name, value in results.items() if name not in names}


async def _keep_reminding(gate: Gate, reminder: Reminder, args: JsonObject, scope: Scope) -> None:
    pause_s: float | None = reminder.after
    while pause_s:
        await scope.sleep(":remind", pause_s, hidden=True)
        try:
            await gate.call(scope, "reminder", reminder.tool, args)
        except StepError:  # The failure is in the journal, and the wait continues.
            scope.mark("degraded")
        pause_s = reminder.every


async def _poll_user_message(scope: Scope, move_number: int) -> str | None:
    """Return a message that the user sent to the run's top-level agent while it worked, if there is one.

    Most moves find no message and record nothing. So until a resumed run has caught up with its journal, it polls only
    at the moves where it found a message before.
    """
    name = f":message#{move_number}"
    if scope.path:
        return None
    if not scope.was_reached(name) and (scope.has_history() or not await scope.has_signal(REDIRECT_SIGNAL)):
        return None
    signal = await scope.poll_signal(name, REDIRECT_SIGNAL)
    return as_text(signal["data"]) if signal else None
