"""LangGraph, entered through a middleware. Every resume runs the graph again, with checkpoints in memory."""

import asyncio
import inspect
import json
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain_core.callbacks import AsyncCallbackHandler
from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    ToolMessage,
    messages_from_dict,
)
from langchain_core.outputs import LLMResult
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from langgraph.channels import BaseChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_config
from langgraph.errors import GraphInterrupt
from langgraph.prebuilt import ToolNode
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.pregel import Pregel
from langgraph.runtime import get_runtime
from langgraph.types import Command, Interrupt, Send, TracePolicy, interrupt, omit_payload
from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python
from typing_extensions import TypedDict

from hames.agents.context.memory import describe_failure
from hames.definitions.schema.checks import explain, violations
from hames.definitions.templates.engine import as_text
from hames.errors import StepError, UsageError
from hames.integrations.turn import (
    Adapter,
    Completion,
    Declined,
    Turn,
    current_turn,
    describe_rejection,
    reply_message,
    result_message,
    with_remark,
)
from hames.journal.values import Json, JsonObject, Usage, to_json
from hames.models.live import LiveOutput
from hames.models.messages import Message

Hook = TypeVar("Hook", bound=Callable[..., Any])

STEP_KEY = "hames_step"  # In a reply's metadata, the key of the model call that made it.
TAG = "langgraph"  # Marks a stored value that is one of the framework's own objects.

_live: ContextVar[LiveOutput | None] = ContextVar("live", default=None)
_state_types: ContextVar[Mapping[str, Any]] = ContextVar("state_types")
_in_model_step: ContextVar[bool] = ContextVar("in_model_step", default=False)


def adapter_for(graph: object) -> Adapter | None:
    return _LangGraph(graph) if isinstance(graph, Pregel) else None


class _LangGraph(Adapter):
    def __init__(self, graph: Pregel[Any, Any, Any, Any]) -> None:
        self._graph, self.name = graph, graph.name
        graphs = [graph, *(inner for _, inner in graph.get_subgraphs(recurse=True) if isinstance(inner, Pregel))]
        if any(each.interrupt_before_nodes or each.interrupt_after_nodes for each in graphs):
            raise UsageError("hames.adapt: interrupt_before and interrupt_after ask nobody; call interrupt() in a node")
        nodes = [node.bound for each in graphs for node in each.nodes.values()]
        self.tool_names = [name for node in nodes if isinstance(node, ToolNode) for name in node.tools_by_name]
        self._state_types = {
            key: each.ValueType
            for inner in graphs[::-1]
            for key, each in inner.channels.items()
            if isinstance(each, BaseChannel)
        }
        self.knows_all_tools = len(graphs) == 1 and graph.nodes.keys() == {"__start__", "model", "tools"}

    async def run(self, turn: Turn, history: list[Message], text: str, params: JsonObject) -> object:
        graph = self._graph.copy({"checkpointer": InMemorySaver(serde=_ByReference())})
        thread_id = turn.thread_id or turn.next_id()  # Tools and nodes may keep a user's data under it.
        _state_types.set(self._state_types)
        config: RunnableConfig = {"configurable": {"thread_id": thread_id}, "callbacks": [_Watcher(turn)]}
        has_messages, turn.locate = "messages" in graph.channels, _locate
        given: Any = params | {"messages": [*map(_to_native, history), HumanMessage(text)]} if has_messages else params
        context = turn.deps if graph.context_schema or not isinstance(turn.deps, dict) else None
        while True:
            result = await graph.ainvoke(given, config, context=context, durability="exit", version="v2")
            if not result.interrupts:
                break
            answers = await asyncio.gather(*(_answer(turn, each) for each in result.interrupts))
            given = Command(resume={each.id: answer for each, answer in zip(result.interrupts, answers, strict=True)})
            turn.expect_repeats()
        state = result.value if isinstance(result.value, dict) or not has_messages else vars(result.value)
        if not has_messages:
            return state
        if state.get("structured_response") is not None:
            return state["structured_response"]
        last = state["messages"][-1]
        return str(last.text) if isinstance(last, BaseMessage) else last


class _ByReference:
    """Checkpoints only carry a graph over its pauses, within one execution. So its state need not be serializable."""

    def dumps_typed(self, obj: Any) -> tuple[str, Any]:
        return "object", _copied(obj)

    def loads_typed(self, data: tuple[str, Any]) -> Any:
        return _copied(data[1])


def _copied(value: Any) -> Any:
    """LangGraph goes on changing the containers that it has saved or loaded."""
    if type(value) in (dict, defaultdict):
        return {key: _copied(item) for key, item in value.items()}
    return type(value)(map(_copied, value)) if type(value) in (list, set, tuple) else value


async def _answer(turn: Turn, pause: Interrupt) -> Json:
    value = to_jsonable_python(pause.value, fallback=str)
    if isinstance(value, dict) and "action_requests" in value:  # This is from HumanInTheLoopMiddleware.
        reviews = zip(value["action_requests"], value["review_configs"], strict=True)
        return {"decisions": await asyncio.gather(*(_decide(turn, *each) for each in reviews))}
    if isinstance(pause.response_schema, dict) and pause.response_schema.get("type") == "boolean":
        return (await turn.ask_approval(value, message=as_text(value)))["approved"]
    question, schema = as_text(value), pause.response_schema
    while True:
        readings: list[Json] = [text := await turn.ask_person(question)]
        with suppress(ValueError):
            parsed = json.loads(text)
            readings.insert(0 if isinstance(parsed, bool | dict | list) else 1, parsed)
        faults = [violations(schema if isinstance(schema, dict) else True, each) for each in readings]
        if not all(faults):
            return next(each for each, found in zip(readings, faults, strict=True) if not found)
        question = f"{as_text(value)}\n(The last answer did not fit: {explain(faults[-1])})"


async def _decide(turn: Turn, action: JsonObject, review: JsonObject) -> JsonObject:
    schema = {"type": "object"} if "edit" in review["allowed_decisions"] else None
    shown = {"tool": action["name"], "message": action.get("description"), "schema": schema}
    answer = await turn.ask_approval(action["args"], **shown)
    while answer["approved"] and answer.get("args") is not None and schema is None:
        again = "The arguments of this call cannot be changed. Approve it as it is, or reject it."
        answer = await turn.ask_approval(action["args"], **shown | {"message": again})
    if not answer["approved"]:
        return {"type": "reject", "message": describe_rejection(answer)}
    if answer.get("args") is None:
        return {"type": "approve"}
    return {"type": "edit", "edited_action": {"name": action["name"], "args": answer["args"]}}


def _with_kept_signature(hook: Hook) -> Hook:
    """LangSmith asks for a hook's signature twice in every call, which is slow unless it is stored."""
    hook.__dict__["__signature__"] = inspect.signature(hook)
    return hook


class HamesMiddleware(AgentMiddleware[Any, Any]):
    """Pass this to `create_agent`, last in the list. Outside `hames.adapt` it does nothing."""

    # LangSmith wraps each hook. Even with tracing off, it costs a coroutine function two trips to a thread and a task,
    # so the async hooks are plain functions that return a coroutine. Their own spans have nothing to show.
    trace_policy = TracePolicy(process_inputs=omit_payload, process_outputs=omit_payload)

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[[Any], Any]) -> Any:
        _require_async()
        return handler(request)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[Any], Any]) -> Any:
        _require_async()
        return handler(request)

    @staticmethod
    @_with_kept_signature
    def awrap_model_call(
        request: ModelRequest[Any], handler: Callable[[Any], Awaitable[Any]]
    ) -> Coroutine[Any, Any, Any]:
        return _call_model(request, handler)

    @staticmethod
    @_with_kept_signature
    def awrap_tool_call(request: ToolCallRequest, handler: Callable[[Any], Awaitable[Any]]) -> Coroutine[Any, Any, Any]:
        return _call_tool(request, handler)


async def _call_model(
    request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
) -> ModelResponse[Any]:
    if (turn := current_turn.get()) is None:
        return await handler(request)
    fresh: list[ModelResponse[Any]] = []

    async def send(live: LiveOutput | None) -> Completion:
        _live.set(live)
        _in_model_step.set(True)
        streaming = request.override(model_settings=request.model_settings | {"stream": True}) if live else request
        response = await handler(streaming)
        reply = next(each for each in response.result if isinstance(each, AIMessage))
        fresh.append(response)
        stored = {"result": _store(response.result), "structured": _store(response.structured_response)}
        return Completion(_from_native(reply), stored, _usage_of(reply))

    sent = [*filter(None, [request.system_message]), *request.messages]
    model = getattr(request.model, "model_name", None) or getattr(request.model, "model", None)
    # The namespace is `node:task|node:task`. Task ids differ on resume, and the last node is the agent's own.
    nodes = [part.partition(":")[0] for part in _namespace().split("|")[:-1]]
    key, output = await turn.ask_model(
        model if isinstance(model, str) else type(request.model).__name__,
        list(map(_from_native, sent)),
        list(_offered(turn, request)),
        send,
        lane=".".join(node for node in nodes if not node.isdigit()),
    )
    response = fresh.pop() if fresh else _recorded_response(output, request)
    for message in response.result:
        message.response_metadata[STEP_KEY] = key
    return response


async def _call_tool(request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]) -> Any:
    if (turn := current_turn.get()) is None or request.tool is None:
        return await handler(request)
    call, paused = request.tool_call, list[GraphInterrupt]()

    async def invoke(args: JsonObject) -> Json:
        try:
            result = await handler(request.override(tool_call={**call, "args": args}))
        except GraphInterrupt as pause:
            if (inner := current_turn.get()) and inner is not turn:
                inner.refuse("interrupt() cannot pause a tool that delegates; name its tools in `approval`")
            paused.append(pause)
            first = pause.args[0][0]
            raise Declined(
                "paused", "it asked a person", value=_store(first.value), schema=first.response_schema
            ) from None
        if isinstance(result, ToolMessage) and result.status == "error":
            raise Declined("tool_failed", str(result.text))
        is_plain = isinstance(result, ToolMessage) and result.artifact is None
        return _store(result.content if is_plain else result)

    messages = request.state["messages"] if isinstance(request.state, dict) else request.state.messages
    asking = next((each for each in reversed(messages) if isinstance(each, AIMessage)), None)
    reply = asking.response_metadata.get(STEP_KEY) if asking else None
    try:
        result = await turn.call_tool(call["name"], call["id"], call["args"], invoke, reply=reply)
    except StepError as error:
        if paused:
            raise paused[0] from None
        while error.code == "paused":  # The pause is replayed. Each call uses up one earlier answer, or raises.
            interrupt(_restore(error.details["value"]), response_schema=error.details["schema"])
        said = error.message if request.tool.return_direct else describe_failure(error)
        return ToolMessage(said, tool_call_id=call["id"], name=call["name"], status="error")
    output = _restore(result.output)
    if any(isinstance(each, ToolMessage | Command) for each in (output if isinstance(output, list) else [output])):
        return output
    content = with_remark(result) if result.remark and not request.tool.return_direct else output
    content = content if isinstance(content, list) else as_text(content)
    return ToolMessage(content, tool_call_id=call["id"], name=call["name"])


class _Watcher(AsyncCallbackHandler):
    """Streams tokens, counts the model calls inside steps, and refuses the calls that are in no step."""

    raise_error = run_inline = True
    ignore_chain = True

    def __init__(self, turn: Turn) -> None:
        self._turn = turn

    async def on_chat_model_start(self, *_: Any, **__: Any) -> None:
        self._require_step("a model")

    async def on_llm_start(self, *_: Any, **__: Any) -> None:
        self._require_step("a model")

    async def on_tool_start(self, serialized: dict[str, Any], *_: Any, **__: Any) -> None:
        turn = current_turn.get()
        if not (turn and turn.delegating_tool == serialized.get("name")):
            self._require_step(f"the tool {serialized.get('name')}")

    async def on_llm_new_token(self, token: Any, *, chunk: Any = None, **_: Any) -> None:
        if live := _live.get():
            live.text(chunk.text if chunk else str(token))

    async def on_llm_end(self, response: LLMResult, **_: Any) -> None:
        if (attempt := self._turn.attempt) and not _in_model_step.get():
            for reply in (getattr(each[0], "message", None) for each in response.generations):
                if isinstance(reply, AIMessage):
                    await self._turn.charge(attempt, reply.response_metadata.get("model_name", ""), _usage_of(reply))

    def _require_step(self, what: str) -> None:
        if self._turn.attempt is None:
            self._turn.refuse(
                f"the graph calls {what} outside any step, so a resume would call it again. Pass "
                "hames.integrations.langgraph.HamesMiddleware() to create_agent; in a node of your own, make the "
                "call through `await hames.integrations.step(...)`"
            )


def _require_async() -> None:
    if turn := current_turn.get():
        turn.refuse("under hames.adapt, a node or a tool must run an agent with `await agent.ainvoke(...)`")


def _namespace() -> str:
    return str(get_config()["configurable"].get("checkpoint_ns", ""))


def _locate() -> tuple[str, int]:
    """A node that its retry policy runs again gets the first results of its finished steps."""
    execution = get_runtime().execution_info
    return _namespace(), execution.node_attempt if execution else 1


def _offered(turn: Turn, request: ModelRequest[Any]) -> Iterator[JsonObject]:
    for tool in request.tools:
        if isinstance(tool, BaseTool):
            yield {"name": tool.name, "description": tool.description, "input_schema": {"properties": tool.args}}
        else:
            turn.require_read_only(str(tool.get("name") or tool.get("type") or next(iter(tool))))


def _recorded_response(output: JsonObject, request: ModelRequest[Any]) -> ModelResponse[Any]:
    if "native" not in output:
        return ModelResponse([_to_native(output["message"])])
    return ModelResponse(_restore(output["native"]["result"]), _typed(output["native"]["structured"], request))


def _typed(structured: Json, request: ModelRequest[Any]) -> object:
    schema: Any = getattr(request.response_format, "schema", None)
    return (
        structured
        if structured is None or isinstance(schema, dict)
        else TypeAdapter(schema).validate_python(structured)
    )


def _usage_of(reply: AIMessage) -> Usage:
    if not (used := reply.usage_metadata):
        return Usage()
    cache = used.get("input_token_details", {})
    read, written = cache.get("cache_read") or 0, cache.get("cache_creation") or 0
    return Usage(used["input_tokens"], used["output_tokens"], None, read, written)


def _store(value: object) -> Json:
    if isinstance(value, BaseMessage):
        fields = to_jsonable_python(value.model_dump(exclude_defaults=True))
        return {TAG: "message", "value": {"type": value.type, "data": fields}}
    if isinstance(value, Command):
        update = value.update if isinstance(value.update, dict) else {}
        typed = [key for key, item in update.items() if _restore(to_json(_store(item))) != item]
        fields = _store({"graph": value.graph, "update": value.update, "goto": value.goto})
        return {TAG: "command", "value": fields} | ({"typed": typed} if typed else {})
    if isinstance(value, Send):
        return {TAG: "send", "value": _store({"node": value.node, "arg": value.arg})}
    if isinstance(value, dict):
        fields = dict(zip(to_jsonable_python(dict.fromkeys(value)), map(_store, value.values()), strict=True))
        return {TAG: "plain", "value": fields} if TAG in fields else fields  # Outside data must not pass for a command.
    return list(map(_store, value)) if isinstance(value, list | tuple) else to_jsonable_python(value)


def _restore(stored: Json) -> Any:
    match stored:
        case {"langgraph": "message", "value": message}:
            return messages_from_dict([message])[0]
        case {"langgraph": "command", "value": fields}:
            command: Command[Any] = Command(**_restore(fields))
            for key in stored.get("typed", ()):
                command.update[key] = _as_in_the_state(key, command.update[key])  # type: ignore[index]
            return command
        case {"langgraph": "plain", "value": fields}:
            return {key: _restore(item) for key, item in fields.items()}
        case {"langgraph": "send", "value": fields}:
            return Send(**_restore(fields))
        case dict():
            return {key: _restore(item) for key, item in stored.items()}
    return list(map(_restore, stored)) if isinstance(stored, list) else stored


def _as_in_the_state(key: str, value: Json) -> object:
    """JSON has lost the value's type, and the state's schema gives it back."""
    if key == "messages":
        return value
    try:
        # The type may be marked `NotRequired`, which only a TypedDict can read.
        holder = cast(Any, TypedDict)("Holder", {"value": _state_types.get()[key]})
        return TypeAdapter(holder).validate_python({"value": value})["value"]
    except (KeyError, ValidationError, PydanticUserError) as error:
        message = f"a tool sets {key} to a value that is not JSON, and the state's schema cannot rebuild it: {error}"
        raise UsageError(message, code="not_durable") from None


def _from_native(message: BaseMessage) -> Message:
    text = str(message.text)
    if isinstance(message, AIMessage):
        return reply_message(text, [(call["id"] or "", call["name"], call["args"]) for call in message.tool_calls])
    if isinstance(message, ToolMessage):
        return result_message(message.tool_call_id, message.name or "", text)
    return {"role": "system" if message.type == "system" else "user", "content": text}


def _to_native(message: Message) -> BaseMessage:
    if message["role"] == "assistant":
        return AIMessage(message["content"], tool_calls=message.get("tool_calls", []))
    if message["role"] == "tool":
        return ToolMessage(message["content"], tool_call_id=message["tool_call_id"], name=message["name"])
    return HumanMessage(message["content"])
