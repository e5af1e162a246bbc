"""Pydantic AI, entered through a capability that wraps the model and the toolset of a run."""

import asyncio
import traceback
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_ai import (
    DeferredToolRequests,
    DeferredToolResults,
    RunContext,
    ToolApproved,
    ToolDefinition,
    ToolDenied,
    UsageLimits,
)
from pydantic_ai import messages as native
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability, ReinjectSystemPrompt
from pydantic_ai.exceptions import (
    ApprovalRequired,
    CallDeferred,
    ModelAPIError,
    ModelHTTPError,
    ModelRetry,
    ToolFailed,
    ToolRetryError,
)
from pydantic_ai.models import CompletedStreamedResponse, Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.output import NativeOutput, OutputContext, PromptedOutput, TextOutput, ToolOutput
from pydantic_ai.settings import ModelSettings
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset, ToolsetTool, WrapperToolset
from pydantic_core import to_jsonable_python

from hames.agents.context.memory import describe_failure
from hames.definitions.templates.engine import as_text
from hames.errors import ModelError, OutcomeUnknown, StepError
from hames.integrations.pydantic_ai_engine import ASIDES, Engine, usage_of
from hames.integrations.turn import (
    Adapter,
    Completion,
    Declined,
    Turn,
    current_turn,
    describe_rejection,
    reply_message,
    result_message,
    streamed_if_possible,
    with_remark,
)
from hames.journal.values import Json, JsonObject
from hames.models.live import LiveOutput
from hames.models.messages import Message, system_message, user_message

LEFT_TO_GATE = {"approval": "hames"}  # The metadata of a call that is let through so that the gate can ask.

_RESPONSE = TypeAdapter(native.ModelResponse)
_RETURN: TypeAdapter[native.ToolReturn] = TypeAdapter(native.ToolReturn)


def adapter_for(agent: object) -> Adapter | None:
    return _PydanticAi(agent) if isinstance(agent, AbstractAgent) else None


class _PydanticAi(Adapter):
    def __init__(self, agent: AbstractAgent[Any, Any]) -> None:
        self._agent = agent
        self.name, self.output_type = agent.name, agent.output_type
        plain = [toolset for toolset in agent.toolsets if isinstance(toolset, FunctionToolset)]
        tools = {name: tool for toolset in plain for name, tool in toolset.tools.items()}
        self.tool_names = [*tools, *_output_functions(agent.output_type)]
        self.tools_that_run_again = [name for name, tool in tools.items() if tool.durable is False]
        capabilities: list[AbstractCapability[Any]] = []
        agent.root_capability.apply(capabilities.append)
        hosted = [tool for each in capabilities for tool in each.get_native_tools() if not _is_tool_search(tool)]
        may_add_tools = hosted or any(each.get_toolset() for each in capabilities)
        self.knows_all_tools = len(plain) == len(agent.toolsets) and not may_add_tools
        own = HamesCapability.from_agent(agent)
        engine = own or HamesCapability()
        self._added = [] if own else [engine.for_agent(agent)]
        self.operation_names = engine.operation_names

    async def run(self, turn: Turn, history: list[Message], text: str, params: JsonObject) -> object:
        try:
            result = await self._agent.run(
                text,
                message_history=list(map(_to_native, history)),
                deps=turn.deps,
                capabilities=[*self._added, ReinjectSystemPrompt()] if history else self._added,
                usage_limits=UsageLimits(request_limit=None),
                infer_name=False,
            )
        except ModelAPIError as error:
            raise error.__cause__ or error from None
        return result.output


class HamesCapability(Engine):
    """Give this to an agent that an adapted agent's tool delegates to. Outside Hames it does nothing."""

    def get_wrapper_model(self, model: Model) -> Model | None:
        return _RecordedModel(model, turn) if (turn := current_turn.get()) else None

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any] | None:
        return _GatedToolset(toolset, turn, self) if (turn := current_turn.get()) else None

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: native.ToolCallPart,
        tool_def: ToolDefinition,
        args: dict[str, Any],
        handler: Callable[[dict[str, Any]], Awaitable[object]],
    ) -> object:
        """Another capability may add a tool of its own around the gated ones, as one that runs scripts does."""
        if (turn := current_turn.get()) and call.tool_name not in turn.gated_tools:
            turn.require_unguarded(call.tool_name)
        return await handler(args)

    async def wrap_output_process(
        self,
        ctx: RunContext[Any],
        *,
        output_context: OutputContext,
        output: object,
        handler: Callable[[object], Awaitable[object]],
    ) -> object:
        """An output function is a tool. That of an inner agent keeps its result's type, unless it is declared."""
        turn, name = current_turn.get(), output_context.function_name or "output_function"
        if not (turn and output_context.has_function) or ctx.partial_output or (turn.parent and not turn.names(name)):
            return await handler(output)
        call = output_context.tool_call
        asked = call.args_as_dict() if call else {"output": to_jsonable_python(output)}

        async def invoke(args: JsonObject) -> Json:
            if args != asked:
                raise Declined("bad_arguments", f"the arguments of an output function cannot be changed to {args}")
            try:
                return to_jsonable_python(await handler(output))
            except (ModelRetry, ToolRetryError) as error:
                raise Declined("retry", str(error)) from None

        try:
            return (await turn.call_tool(name, None, asked, invoke)).output
        except StepError as error:
            raise ModelRetry(_worded(error)) from error

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        if (turn := current_turn.get()) is None:
            return None
        results = DeferredToolResults()

        async def approve(call: native.ToolCallPart) -> None:
            id = call.tool_call_id
            if call.tool_name in turn.gated_tools:
                results.approvals[id], results.metadata[id] = True, LEFT_TO_GATE
                return
            answer = await turn.ask_approval(call.args_as_dict(), tool=call.tool_name, schema={"type": "object"})
            approved = ToolApproved(override_args=answer.get("args"))
            results.approvals[id] = approved if answer["approved"] else ToolDenied(describe_rejection(answer))

        async def ask(call: native.ToolCallPart) -> None:
            results.calls[call.tool_call_id] = await _ask_for_result(turn, call.tool_name, call.args_as_dict())

        await asyncio.gather(*map(approve, requests.approvals), *map(ask, requests.calls))
        return results


class _RecordedModel(WrapperModel):
    def __init__(self, wrapped: Model, turn: Turn) -> None:
        super().__init__(wrapped)
        self._turn = turn

    async def request(
        self,
        messages: list[native.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> native.ModelResponse:
        parameters = model_request_parameters
        for hosted in parameters.native_tools:
            if not _is_tool_search(hosted):
                self._turn.require_read_only(hosted.kind)
        tools = [
            {"name": tool.name, "description": tool.description or "", "input_schema": tool.parameters_json_schema}
            for tool in (*parameters.function_tools, *parameters.output_tools)
        ]
        send = partial(self._send, messages, model_settings, parameters)
        try:
            _, output = await self._turn.ask_model(self.model_name, list(_from_native(messages)), tools, send)
        except ModelError as error:  # A fallback model goes by the class of the error.
            if status := error.details.get("status"):
                raise ModelHTTPError(status, self.model_name, error.message) from error
            if error.code == "provider_failed":
                raise ModelAPIError(self.model_name, error.message) from error
            raise
        if "native" not in output:
            return native.ModelResponse([native.TextPart(output["message"]["content"])])
        return _RESPONSE.validate_json(as_text(output["native"]))

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[native.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        response = await self.request(messages, model_settings, model_request_parameters)
        yield CompletedStreamedResponse(response, model_request_parameters=model_request_parameters, replay_events=True)

    async def _send(
        self,
        messages: list[native.ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
        live: LiveOutput | None,
    ) -> Completion:
        async def stream(live: LiveOutput) -> native.ModelResponse:
            async with self.wrapped.request_stream(messages, settings, parameters) as events:
                async for event in events:
                    if isinstance(event, native.PartStartEvent) and isinstance(event.part, native.TextPart):
                        live.text(event.part.content)
                    elif isinstance(event, native.PartDeltaEvent) and isinstance(event.delta, native.TextPartDelta):
                        live.text(event.delta.content_delta)
            return events.get()

        whole = partial(self.wrapped.request, messages, settings, parameters)
        try:
            response = await streamed_if_possible(partial(stream, live) if live else None, whole)
        except ModelAPIError as error:
            details = {"status": error.status_code} if isinstance(error, ModelHTTPError) else {}
            raise ModelError(str(error), code="provider_failed", details=details) from error
        return Completion(_reply_of(response), _RESPONSE.dump_python(response, mode="json"), usage_of(response.usage))


@dataclass
class _GatedToolset(WrapperToolset[Any]):
    turn: Turn
    engine: Engine

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await super().get_tools(ctx)
        self.turn.gated_tools.update(tools)
        return tools

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> object:
        asked = _as_asked(tool_args, ctx, tool)

        async def invoke(args: JsonObject) -> Json:
            try:
                checked = tool_args if args == asked else _validated(args, ctx, tool)
            except ValidationError as error:
                raise Declined("bad_arguments", str(error)) from None
            return await self._perform(name, checked, ctx, tool)

        async def on_resume(detail: JsonObject) -> None:
            if ASIDES in detail:
                await self.engine.repeat_asides(detail[ASIDES], ctx, tool)

        try:
            result = await self.turn.call_tool(
                name,
                ctx.tool_call_id,
                asked,
                invoke,
                needs_approval=ctx.tool_call_approved and ctx.tool_call_metadata == LEFT_TO_GATE,
                timeout_s=tool.tool_def.timeout,
                runs_again=tool.tool_def.durable is False,
                on_resume=on_resume,
            )
        except StepError as error:
            if error.code == "deferred":
                return await _ask_for_result(self.turn, name, asked)
            signals = {"retry": ModelRetry(error.message), "needs_approval": ApprovalRequired()}
            raise signals.get(error.code, ToolFailed(_worded(error))) from error
        output = with_remark(result)
        if isinstance(output, dict) and output.get("kind") == "tool-return":
            return _RETURN.validate_json(as_text(output))
        if isinstance(output, dict | list):  # It may hold images or files.
            return _RETURN.validate_json(as_text({"return_value": output})).return_value
        return output

    async def _perform(self, name: str, args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]) -> Json:
        outcomes: list[Json | Exception] = []

        async def body(ctx: RunContext[Any]) -> None:
            try:
                outcomes.append(_stored(await self.wrapped.call_tool(name, args, ctx, tool)))
            except Exception as error:  # The base would take some errors for proof that nothing happened.
                outcomes.append(_judged(error))

        if self.turn.attempt and tool.tool_def.durable is not False:
            await self.engine.run_noting_asides(body, ctx, tool)
        else:
            await body(ctx)
        if isinstance(outcome := outcomes.pop(), Exception):
            raise outcome
        return outcome


def _stored(result: object) -> Json:
    if isinstance(result, native.ToolReturn):
        return _RETURN.dump_python(result, mode="json")
    return _RETURN.dump_python(native.ToolReturn(result), mode="json")["return_value"]


def _judged(error: Exception) -> Exception:
    """The tool's own signals say that nothing happened. Those that stand for a timeout or a lost server do not."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_translated = frame.f_globals["__name__"] in ("pydantic_ai.toolsets.function", "pydantic_ai.mcp")
    cause = error.__context__
    match error:
        case ModelRetry() | ToolFailed() if is_translated and cause and type(cause).__name__ != "ToolError":
            return OutcomeUnknown(error.message, code="timeout" if isinstance(cause, TimeoutError) else "exception")
        case ModelRetry():
            return Declined("retry", error.message)
        case ToolFailed():
            return Declined("tool_failed", error.message)
        case ApprovalRequired():
            return Declined("needs_approval", "the tool asked for an approval")
        case CallDeferred():
            return Declined("deferred", "the tool left its result to a person")
    return error


def _worded(error: StepError) -> str:
    """Pydantic AI puts a failure's text inside JSON of its own."""
    return describe_failure(error) if error.happened or "approval" in error.details else error.message


def _output_functions(spec: object) -> Iterator[str]:
    match spec:
        case ToolOutput(output=inner) | TextOutput(output_function=inner):
            yield from _output_functions(inner)
        case NativeOutput(outputs=several) | PromptedOutput(outputs=several):
            yield from _output_functions(several)
        case list() | tuple():
            yield from (name for each in spec for name in _output_functions(each))
        case FunctionType() | MethodType():
            yield spec.__name__


def _validated(args: JsonObject, ctx: RunContext[Any], tool: ToolsetTool[Any]) -> Any:
    return tool.args_validator.validate_json(as_text(args), context=ctx.validation_context)


def _as_asked(tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]) -> Json:
    """The model's own JSON, unless a capability has changed it. A parsed value, such as a set, may dump differently."""
    reply = next((each for each in reversed(ctx.messages) if isinstance(each, native.ModelResponse)), None)
    for call in reply.tool_calls if reply else ():
        with suppress(ValidationError):
            if call.tool_call_id == ctx.tool_call_id and _validated(call.args_as_dict(), ctx, tool) == tool_args:
                return call.args_as_dict()
    return to_jsonable_python(tool_args, bytes_mode="base64")


async def _ask_for_result(turn: Turn, tool: str, args: JsonObject) -> str:
    return await turn.ask_person(f"What is the result of {tool} {as_text(args)}?")


def _is_tool_search(hosted: object) -> bool:
    """Every agent has the framework's own tool search, which only finds function tools."""
    return getattr(hosted, "kind", None) == "tool_search"


def _reply_of(response: native.ModelResponse) -> Message:
    calls = [(call.tool_call_id, call.tool_name, call.args_as_dict()) for call in response.tool_calls]
    return reply_message(response.text or "", calls)


def _from_native(messages: Sequence[native.ModelMessage]) -> Iterator[Message]:
    """Times and run ids are left out, since they differ on resume."""
    if instructions := getattr(messages[-1], "instructions", None):
        yield system_message(instructions)
    for message in messages:
        if isinstance(message, native.ModelResponse):
            yield _reply_of(message)
            continue
        for part in message.parts:
            if isinstance(part, native.SystemPromptPart):
                yield system_message(part.content)
            elif isinstance(part, native.UserPromptPart):
                pieces = [part.content] if isinstance(part.content, str) else part.content
                yield user_message("\n".join(map(_text_of, pieces)))
            elif isinstance(part, native.ToolReturnPart):
                yield result_message(part.tool_call_id, part.tool_name, part.model_response_str())
            elif isinstance(part, native.RetryPromptPart):
                said = part.model_response()
                yield result_message(part.tool_call_id, part.tool_name, said) if part.tool_name else user_message(said)


def _text_of(piece: native.UserContent) -> str:
    if isinstance(piece, native.TextContent):
        return piece.content
    return piece if isinstance(piece, str) else f"[{piece.kind}]"


def _to_native(message: Message) -> native.ModelMessage:
    content = message["content"]
    if message["role"] == "assistant":
        calls = [native.ToolCallPart(call["name"], call["args"], call["id"]) for call in message.get("tool_calls", ())]
        return native.ModelResponse([native.TextPart(content), *calls] if content else calls)
    if message["role"] == "tool":
        return native.ModelRequest([native.ToolReturnPart(message["name"], content, message["tool_call_id"])])
    return native.ModelRequest([native.UserPromptPart(content)])
