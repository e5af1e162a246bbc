"""`hames.adapt`: another framework's agent as a `hames.Agent`."""

import importlib
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import TypedDict, Unpack, get_args

from hames.agents.context.conversation import Conversation
from hames.agents.hooks import HookedModel
from hames.api.agent import Agent
from hames.definitions.base import Effect
from hames.definitions.keywords import from_keywords
from hames.definitions.models import Price
from hames.definitions.templates.engine import as_text
from hames.definitions.wording import suggest
from hames.errors import StepError, UsageError
from hames.extras import needs_extra
from hames.integrations.turn import DELEGATE, Adapter, Rules, ToolEffect, Turn
from hames.journal.values import JsonObject
from hames.kernel.halts import Finish
from hames.kernel.scope import Scope
from hames.models.messages import user_message
from hames.services import Services

# Each framework's top-level package, with its adapter's module and its extra.
FRAMEWORKS = {
    "pydantic_ai": ("pydantic_ai", "pydantic-ai"),
    "agents": ("openai_agents", "openai-agents"),
    "langgraph": ("langgraph", "langgraph"),
}
LIMITS = {"budget_exceeded": "budget", "max_steps": "max_steps"}


class AdaptOptions(TypedDict, total=False):
    description: str
    version: str | float | None
    params: JsonObject | None  # A JSON Schema for its params.
    max_steps: int  # The most model calls in one turn.
    budget: Mapping[str, float | None]  # The most `tokens` or `usd` for one turn.


def adapt(
    agent: object,
    *,
    name: str | None = None,
    effects: Mapping[str, ToolEffect] | None = None,
    approval: Sequence[str] = (),
    permissions: Mapping[str, str] | None = None,
    untrusted: Sequence[str] = (),
    price: Mapping[str, float] | None = None,
    **options: Unpack[AdaptOptions],
) -> Agent:
    """Make an agent of Pydantic AI or the OpenAI Agents SDK, or a compiled LangGraph graph, durable.

    Args:
        agent: The framework's own object. It is not changed.
        name: By default, the agent's own name.
        effects: Each tool's effect class, or "delegate" if it only runs another agent. The default is "once".
        approval: The tools whose calls a person must approve.
        permissions: The permission that a run needs, for each tool that needs one.
        untrusted: The tools whose output outsiders can write.
        price: Dollars for a million `input` and `output` tokens, if the model is not a well-known one.
    """
    adapter = _adapter_for(agent)
    for option, names in (("approval", approval), ("untrusted", untrusted)):
        if isinstance(names, str) or not isinstance(names, Collection):
            raise UsageError(f"hames.adapt: {option} must be a list of tool names, not {names!r}")
    for option, table in (("effects", effects), ("permissions", permissions)):
        if not isinstance(table, Mapping | None):
            raise UsageError(f"hames.adapt: {option} must be a dict whose keys are tool names, not {table!r}")
    for tool, effect in (effects or {}).items():
        if effect not in (*get_args(Effect), DELEGATE):
            raise UsageError(f"hames.adapt: the effect of {tool} must be read, idempotent, once or delegate")
    if not (name := name or re.sub(r"[^\w-]+", "_", adapter.name or "", flags=re.ASCII).strip("_")):
        raise UsageError("hames.adapt: the agent has no name of its own, so pass name=")
    pricing = None if price is None else from_keywords(Price, dict(price), "hames.adapt: price")
    rules = Rules(dict(effects or {}), set(approval), dict(permissions or {}), set(untrusted), pricing)
    return AdaptedAgent(name, adapter, rules, options)


class AdaptedAgent(Agent):
    def __init__(self, name: str, adapter: Adapter, rules: Rules, options: AdaptOptions) -> None:
        if unknown := options.keys() - AdaptOptions.__annotations__.keys():
            raise UsageError(f"hames.adapt has no option {min(unknown)!r}")
        output = adapter.output_type
        super().__init__(name, output=output if isinstance(output, type) and output is not str else None, **options)
        self._adapter, self._rules = adapter, rules
        self.own_turn = self._take_turn
        self.own_tools = sorted({*adapter.tool_names, *rules.named_tools()})
        if adapter.knows_all_tools and DELEGATE not in rules.effects.values():
            known = {*adapter.tool_names, *(rules.effects.keys() & adapter.operation_names)}
            for tool in sorted(rules.named_tools() - known):  # A misspelt guard would be off.
                raise UsageError(f"hames.adapt: {name} has no tool {tool!r}{suggest(tool, adapter.tool_names)}")
        rules.known_tools.update(adapter.tool_names)
        for tool in adapter.tool_names:
            rules.warn_of_misspelling(tool)
            if tool not in adapter.tools_that_run_again and rules.is_newly_undeclared(tool):
                warnings.warn(rules.advice_on(tool), stacklevel=3)

    async def _take_turn(self, services: Services, scope: Scope, request: JsonObject) -> Finish:
        agent, params = self.spec.agent, request["params"]
        if not scope.has_history():
            self._refuse_unsupported(services, scope)
        scope.limit_budget(tokens=agent.budget.tokens, usd=agent.budget.usd)
        conversation = await Conversation.open(scope, services.tools, remember="remember" in request)
        history = [message for block in conversation.memory.window for message in block.messages()]
        text = as_text(request.get("message") or params or "Begin.")
        await conversation.change(scope, add={"message": user_message(text), "by_user": True})
        turn = Turn(services, scope, self._rules, agent.max_steps, conversation)
        try:
            output = await turn.run(lambda: self._adapter.run(turn, history, text, params))
        except StepError as error:
            if error.code not in LIMITS:
                raise
            return Finish(turn.work_so_far(), error, LIMITS[error.code])
        output = scope.run.to_json(output, "the agent's output")
        await turn.remember_answer(as_text(output))
        return Finish(output, stop_reason="answered")

    def _refuse_unsupported(self, services: Services, scope: Scope) -> None:
        name = self.spec.name
        if HookedModel(services, name, self.spec.model).is_guarded(scope):
            message = f"model hooks cannot guard the adapted agent {name}; use its framework's own guardrails"
            raise UsageError(message, code="not_durable")
        if scope.run.state.started.data.get("model"):
            raise UsageError(f"the adapted agent {name} brings its own model, which cannot be replaced")


def _adapter_for(agent: object) -> Adapter:
    for package in (cls.__module__.partition(".")[0] for cls in type(agent).__mro__):
        if package in FRAMEWORKS:
            module, extra = FRAMEWORKS[package]
            with needs_extra(extra, "hames.adapt"):
                adapter: Adapter | None = importlib.import_module(f"hames.integrations.{module}").adapter_for(agent)
            if adapter:
                return adapter
    raise UsageError(
        "hames.adapt takes an Agent of Pydantic AI or of the OpenAI Agents SDK, or a compiled LangGraph graph, "
        f"and not a {type(agent).__name__}"
    )
