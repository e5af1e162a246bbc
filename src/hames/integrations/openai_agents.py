"""The OpenAI Agents SDK, entered through a copy of each agent that has a wrapped model and wrapped tools."""

import copy
import functools
import inspect
import json
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from agents.models import get_default_model
from agents.tool import resolve_function_tool_failure_error_function, set_function_tool_failure_error_function
from agents.tool_context import ToolContext
from openai.types.responses import Response
from pydantic_core import to_jsonable_python

from agents import (
    Agent,
    FunctionTool,
    Handoff,
    Model,
    ModelBehaviorError,
    ModelResponse,
    ModelSettings,
    MultiProvider,
    RunContextWrapper,
    Runner,
    Tool,
    default_tool_error_function,
)
from agents import Usage as NativeUsage
from hames.agents.context.memory import describe_failure
from hames.definitions.templates.engine import as_text
from hames.errors import StepError
from hames.integrations.turn import (
    Adapter,
    Completion,
    Declined,
    Turn,
    current_turn,
    reply_message,
    result_message,
    streamed_if_possible,
    with_remark,
)
from hames.journal.values import Json, JsonObject, Usage
from hames.models.live import LiveOutput
from hames.models.messages import Message, system_message

AnyAgent = TypeVar("AnyAgent", bound=Agent[Any])


def adapter_for(agent: object) -> Adapter | None:
    return _OpenAiAgents(agent) if isinstance(agent, Agent) else None


class _OpenAiAgents(Adapter):
    def __init__(self, agent: Agent[Any]) -> None:
        self._agent, self.name = agent, agent.name
        team = [agent]
        for member in team:
            team += [each for each in member.handoffs if isinstance(each, Agent) and not any(each is t for t in team)]
        has_hidden_members = any(isinstance(each, Handoff) for member in team for each in member.handoffs)
        tools = [tool for member in team for tool in member.tools]
        self.tool_names = [tool.name for tool in tools if isinstance(tool, FunctionTool)]
        has_other_tools = len(tools) > len(self.tool_names) or any(member.mcp_servers for member in team)
        self.knows_all_tools = not (has_hidden_members or has_other_tools)
        if not has_hidden_members and all(member.output_type is agent.output_type for member in team):
            self.output_type = agent.output_type

    async def run(self, turn: Turn, history: list[Message], text: str, params: JsonObject) -> object:
        items: Any = [*(item for each in history for item in _to_native(each)), {"role": "user", "content": text}]
        result = await Runner.run(durable(self._agent), items, context=turn.deps, max_turns=turn.max_steps + 1)
        if result.interruptions:
            turn.refuse(
                f"the tool {result.interruptions[0].name} needs an approval inside an agent that Hames cannot see. "
                'Use `durable(agent).as_tool(...)`, from hames.integrations.openai_agents, with the effect "delegate"'
            )
        return result.final_output


def durable(agent: AnyAgent) -> AnyAgent:
    """A copy whose calls Hames records, as in `durable(billing).as_tool(...)`. Elsewhere it acts as the original."""
    return _durable(agent, {})


def _durable(agent: AnyAgent, copies: dict[int, tuple[object, Any]]) -> AnyAgent:
    """`copies` keeps each original too, so that its id cannot be reused."""
    if isinstance(agent, _GatedTools):
        return agent
    if id(agent) not in copies:
        twin = copy.copy(agent)
        copies[id(agent)] = agent, twin
        cls: type = type(agent)
        twin.__class__ = _with_gated_tools(cls)
        twin.model = _RecordedModel(agent.model)
        # A verdict that came after the model's reply could come after a wait, or after an effect.
        twin.input_guardrails = [replace(each, run_in_parallel=False) for each in agent.input_guardrails]
        twin.handoffs = [
            _durable(each, copies) if isinstance(each, Agent) else _durable_handoff(each, copies)
            for each in agent.handoffs
        ]
    found: AnyAgent = copies[id(agent)][1]
    return found


def _durable_handoff(handoff: Handoff[Any, Any], copies: dict[int, tuple[object, Any]]) -> Handoff[Any, Any]:
    async def hand_off(context: RunContextWrapper[Any], arguments: str) -> Agent[Any]:
        target: Agent[Any] = await handoff.on_invoke_handoff(context, arguments)
        return _durable(target, copies)

    return replace(handoff, on_invoke_handoff=hand_off)


class _GatedTools(Agent[Any]):
    async def get_all_tools(self, run_context: RunContextWrapper[Any]) -> list[Tool]:
        """This is also where the tools of MCP servers appear."""
        tools = await super().get_all_tools(run_context)
        if (turn := current_turn.get()) is None:
            return tools
        for tool in tools:
            if not isinstance(tool, FunctionTool):
                turn.require_read_only(tool.name)
        return [_gated(each, turn, self._ends_with(each)) if isinstance(each, FunctionTool) else each for each in tools]

    def _ends_with(self, tool: FunctionTool) -> bool:
        stops = self.tool_use_behavior
        return tool.name in stops["stop_at_tool_names"] if isinstance(stops, dict) else stops == "stop_on_first_tool"


@functools.cache
def _with_gated_tools(cls: type) -> Any:
    return type(cls.__name__, (_GatedTools, cls), {})


def _gated(tool: FunctionTool, turn: Turn, is_final: bool) -> FunctionTool:
    """The result of a tool that `is_final` goes to the user, and so has no notes for a model."""

    async def invoke(context: ToolContext[Any], args: JsonObject) -> Json:
        inner = copy.copy(tool)
        # The SDK turns any exception into a message, though the effect may have happened.
        is_worded = resolve_function_tool_failure_error_function(inner) is not default_tool_error_function
        if not (is_worded and turn.only_reads(tool.name)):
            set_function_tool_failure_error_function(inner, None)
        try:
            return to_jsonable_python(await inner.on_invoke_tool(context, json.dumps(args)), fallback=str)
        except ModelBehaviorError as error:
            if not str(error).startswith("Invalid JSON input"):
                raise
            raise Declined("bad_arguments", str(error)) from None

    async def on_invoke_tool(context: ToolContext[Any], arguments: str) -> object:
        if (args := _parsed(arguments)) is None:
            return describe_failure(StepError("the arguments must be a JSON object", code="bad_arguments"))
        asks: Any = tool.needs_approval
        asks = asks(context, args, context.tool_call_id) if callable(asks) else asks
        try:
            result = await turn.call_tool(
                tool.name,
                context.tool_call_id,
                args,
                functools.partial(invoke, context),
                needs_approval=bool(await asks if inspect.isawaitable(asks) else asks),
                timeout_s=tool.timeout_seconds,
            )
        except StepError as error:
            return error.message if is_final else describe_failure(error)
        return result.output if is_final else with_remark(result)

    gated = copy.copy(tool)
    gated.on_invoke_tool, gated.needs_approval, gated.timeout_seconds = on_invoke_tool, False, None
    return gated


class _RecordedModel(Model):
    def __init__(self, model: str | Model | None) -> None:
        self._given = model

    @functools.cached_property
    def _wrapped(self) -> Model:
        """A replay never gets here, so it needs no API key."""
        return self._given if isinstance(self._given, Model) else MultiProvider().get_model(self._given)

    @property
    def model(self) -> str:
        if isinstance(self._given, Model):
            return str(getattr(self._given, "model", type(self._given).__name__))
        return self._given or get_default_model()

    def get_default_model_settings(self) -> ModelSettings | None:
        given = self._given
        return given.get_default_model_settings() if isinstance(given, Model) else super().get_default_model_settings()

    def stream_response(self, *args: Any, **keywords: Any) -> AsyncIterator[Any]:
        if turn := current_turn.get():
            turn.refuse("an agent that a tool delegates to cannot be run with on_stream or Runner.run_streamed")
        return self._wrapped.stream_response(*args, **keywords)

    async def get_response(self, *args: Any, **keywords: Any) -> ModelResponse:
        if (turn := current_turn.get()) is None:
            return await self._wrapped.get_response(*args, **keywords)
        call = dict(_GET_RESPONSE.bind(self, *args, **keywords).arguments)
        del call["self"]
        tools = [(each.name, each.description, each.params_json_schema) for each in call["tools"] if _is_function(each)]
        tools += [(each.tool_name, each.tool_description, each.input_json_schema) for each in call["handoffs"]]
        offered = [dict(zip(("name", "description", "input_schema"), each, strict=True)) for each in tools]
        messages = [system_message(call["system_instructions"])] if call["system_instructions"] else []
        messages += _from_native(call["input"])
        _, output = await turn.ask_model(self.model, messages, offered, functools.partial(self._send, call))
        edited = [{"type": "output_text", "text": output["message"]["content"], "annotations": []}]
        said = {"type": "message", "id": "edited", "role": "assistant", "status": "completed", "content": edited}
        used = Usage(**output["usage"])
        usage = NativeUsage(
            1, input_tokens=used.input_tokens, output_tokens=used.output_tokens, total_tokens=used.tokens
        )
        # The items are rebuilt as the client builds them, without validation, since some servers leave fields out.
        return ModelResponse(Response.construct(output=output.get("native", [said])).output, usage, None)

    async def _send(self, call: dict[str, Any], live: LiveOutput | None) -> Completion:
        async def stream(live: LiveOutput) -> Any:
            settings, response = ModelSettings(include_usage=True).resolve(call["model_settings"]), None
            streaming: dict[str, Any] = call | {"model_settings": settings}
            async for event in self._wrapped.stream_response(**streaming):
                if event.type == "response.output_text.delta":
                    live.text(event.delta)
                elif event.type == "response.completed":
                    response = event.response
            if response is None:
                raise ModelBehaviorError("the model's stream ended before its reply was complete")
            return response

        can_stream = live and not inspect.iscoroutinefunction(self._wrapped.stream_response)
        whole = functools.partial(self._wrapped.get_response, **call)
        response = await streamed_if_possible(functools.partial(stream, live) if live and can_stream else None, whole)
        items = [item.model_dump(mode="json", exclude_none=True, by_alias=True) for item in response.output]
        usage = Usage()
        if used := response.usage:
            cached, reasoning = used.input_tokens_details.cached_tokens, used.output_tokens_details.reasoning_tokens
            usage = Usage(used.input_tokens, used.output_tokens, None, cached or 0, 0, reasoning or 0)
        text = "".join(_text_of(item["content"]) for item in items if item["type"] == "message")
        calls = [_call_of(item) for item in items if item["type"] == "function_call"]
        return Completion(reply_message(text, calls), items, usage)


_GET_RESPONSE = inspect.signature(Model.get_response)


def _is_function(tool: Tool) -> bool:
    return isinstance(tool, FunctionTool)


def _parsed(arguments: str) -> JsonObject | None:
    try:
        args = json.loads(arguments or "{}")
    except ValueError:
        return None
    return args if isinstance(args, dict) else None


def _call_of(item: JsonObject) -> tuple[str, str, JsonObject]:
    return item["call_id"], item["name"], _parsed(item["arguments"]) or {}


def _text_of(content: Json) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _from_native(items: str | list[JsonObject]) -> list[Message]:
    messages: list[Message] = []
    names: dict[str, str] = {}
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        if item.get("type") == "function_call":
            names[item["call_id"]] = item["name"]
            if not messages or messages[-1]["role"] != "assistant":
                messages.append(reply_message("", ()))
            messages[-1].setdefault("tool_calls", []).extend(reply_message("", [_call_of(item)])["tool_calls"])
        elif item.get("type") == "function_call_output":
            messages.append(result_message(item["call_id"], names.get(item["call_id"], ""), _text_of(item["output"])))
        elif role := item.get("role"):
            messages.append({"role": "system" if role == "developer" else role, "content": _text_of(item["content"])})
    return messages


def _to_native(message: Message) -> Iterator[JsonObject]:
    if message["role"] == "tool":
        yield {"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}
    elif message["content"]:
        yield {"role": message["role"], "content": message["content"]}
    for call in message.get("tool_calls", ()):
        yield {"type": "function_call", "call_id": call["id"], "name": call["name"], "arguments": as_text(call["args"])}
