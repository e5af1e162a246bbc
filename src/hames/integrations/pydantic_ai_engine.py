"""Hames as an engine on Pydantic AI's base for durable execution.

The base turns the durable operations of capabilities and workspaces into steps, and notes what a tool emits and
enqueues. It would also wrap models and toolsets, but only if each was registered or given an id, which an agent that
was not written for it lacks. So it is shown no toolset of the agent's, and `pydantic_ai.py` wraps both by itself.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai import durable_exec as base
from pydantic_ai.agent import AbstractAgent, WrapperAgent
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models import Model
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset, ToolsetTool
from pydantic_ai.usage import UsageBase

from hames.integrations.turn import current_turn
from hames.journal.values import Json, JsonObject, Usage
from hames.kernel.steps import Attempt, Step

ToolBody = Callable[[RunContext[Any]], Awaitable[None]]
ASIDES = "asides"  # In a tool step's detail, what the tool emitted and enqueued.


class Engine(base.BaseDurabilityCapability[Any]):
    engine_spec = base.DurabilityEngineSpec(
        engine_name="Hames",
        durable_unit_noun="step",
        durable_container_noun="run",
        codec=base.JSON_CODEC,
        wrapped_toolset_kinds=frozenset({"function"}),
        # Model calls are numbered as they start. Saying so turns off work that would race them, as background tools do.
        steps_identified_by_start_order=True,
    )

    # The base would put its own model in place with these hooks. Pydantic AI skips a hook that is the default one.
    wrap_model_request = AbstractCapability.wrap_model_request
    before_model_request = AbstractCapability.before_model_request
    prepare_model_request = AbstractCapability.prepare_model_request
    before_node_run = AbstractCapability.before_node_run
    prepare_tools = AbstractCapability.prepare_tools
    prepare_output_tools = AbstractCapability.prepare_output_tools

    def __init__(self, *, models: Mapping[str, Model] | None = None) -> None:
        """`models` names any models but the agent's own that are in use when a durable operation is called."""
        super().__init__(models=models, name="hames")
        self._backend = _Backend()
        self._relay: AbstractToolset[Any] | None = None

    @property
    def in_durable_context(self) -> bool:
        return current_turn.get() is not None

    @property
    def operation_names(self) -> Sequence[str]:
        return self._backend.names

    def get_durable_operation_backend(self) -> base.DurableOperationBackend[None]:
        return self._backend

    def for_agent(self, agent: AbstractAgent[Any, Any]) -> AbstractCapability[Any]:
        """Each run binds the capabilities that it is given, which is slow, so a bound engine stays as it is."""
        if isinstance(self.agent, _WithRelay) and self.agent.wrapped is agent:
            return self
        return super().for_agent(_WithRelay(agent))

    def get_default_run_id(self) -> str | None:
        return turn.next_id() if (turn := current_turn.get()) else None

    def get_default_conversation_id(self, run_id: str) -> str | None:
        return base.conversation_id_from_run_id(turn.thread_id or run_id) if (turn := current_turn.get()) else None

    async def durable_sleep(self, seconds: float) -> None:
        turn = current_turn.get()
        await (turn.sleep(max(seconds, 0)) if turn and not turn.attempt else super().durable_sleep(seconds))

    async def run_noting_asides(self, body: ToolBody, ctx: RunContext[Any], tool: ToolsetTool[Any]) -> None:
        """Run a tool inside its step. Its context refuses whatever else a resume could not repeat."""
        await self._through_relay({"body": body}, ctx, tool)

    async def repeat_asides(self, asides: Json, ctx: RunContext[Any], tool: ToolsetTool[Any]) -> None:
        await self._through_relay({ASIDES: asides}, ctx, tool)

    async def _through_relay(self, task: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]) -> None:
        self._relay = self._relay or super().get_wrapper_toolset(_RELAY)
        assert self._relay
        await self._relay.call_tool(tool.tool_def.name, task, ctx, tool)


class _Relay(FunctionToolset[Any]):
    """The one toolset that the base wraps. It runs the body that it is given in place of arguments."""

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> None:
        await tool_args["body"](ctx)


_RELAY = _Relay(id="hames-relay")


class _WithRelay(WrapperAgent[Any, Any]):
    @property
    def toolsets(self) -> Sequence[AbstractToolset[Any]]:
        return [_RELAY]

    @property
    def model(self) -> Model | str:
        return self.wrapped.model or "unset"  # An agent inside a tool may get its model with each run.


class _Backend(base.DurableOperationBackend[None]):
    def __init__(self) -> None:
        self.names: list[str] = []

    def bind(self, operation: base.DurableOperation[Any, Any, Any]) -> base.BoundDurableOperation[Any, Any, Any]:
        if not isinstance(id := operation.operation_id, base.CapabilityOperationId):
            return _RelayedCall(operation)
        self.names.append(name := f"{id.capability_id}.{id.operation}")
        return _OperationStep(operation, name)

    def config_for_tool(self, operation: object, *, tool: object | None, tool_name: str) -> None:
        return None

    def registrations(self) -> Sequence[Callable[..., object]]:
        return ()


@dataclass
class _RelayedCall:
    operation: base.DurableOperation[Any, Any, Any]

    async def __call__(self, params: base.ToolsetCallToolParams, *, config: object = None) -> object:
        codec = self.operation.result_codec
        if ASIDES in params.tool_args:
            return codec.load(params.tool_args[ASIDES])
        with base.durable_unit_scope():
            result = await self.operation.handler(params)
        if result.side_effects and (turn := current_turn.get()) and turn.attempt:
            turn.attempt.detail[ASIDES] = codec.dump(result)
        return result


@dataclass
class _OperationStep:
    operation: base.DurableOperation[Any, Any, Any]
    name: str

    async def __call__(
        self, params: base.CapabilityOperationParams | base.WorkspaceCallParams, *, config: object = None
    ) -> object:
        turn, ctx, codec = current_turn.get(), params.run_context, self.operation.result_codec
        if turn is None or turn.attempt:
            return await self.operation.handler(params)

        async def execute(attempt: Attempt) -> object:
            with base.durable_unit_scope():
                result = await self.operation.handler(params)
            if (used := getattr(result, "usage_delta", None)) and used.total_tokens:
                await turn.charge(attempt, ctx.model.model_name, usage_of(used))
            return codec.dump(result)

        # The arguments are left out, since they often hold times and ids that differ on resume.
        place: JsonObject = {"run_step": ctx.run_step, "tool_call_id": ctx.tool_call_id}
        call = Step("function", place, execute, turn.effect_of_operation(self.name), wraps_values=True)
        return codec.load(await turn.take_step(self.name, call))


def usage_of(used: UsageBase) -> Usage:
    return Usage(used.input_tokens, used.output_tokens, None, used.cache_read_tokens, used.cache_write_tokens)
