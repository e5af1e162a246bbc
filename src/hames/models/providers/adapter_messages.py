"""Converts messages, replies and stream events between the formats of Hames and pydantic-ai."""

import json
from collections.abc import Mapping

from pydantic import TypeAdapter
from pydantic_ai import messages as ai
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.tools import ToolDefinition

from hames.journal.values import File, JsonObject
from hames.models.failures import MALFORMED, failure
from hames.models.live import LiveOutput
from hames.models.mending import MALFORMED_CALL
from hames.models.messages import Message
from hames.models.outputs import json_text
from hames.models.provider import Completion, RawCall, Request
from hames.models.quirks import adapt_history
from hames.models.tool_calls import property_aliases, wire_name, wire_schema, with_keys

_RESPONSE = TypeAdapter(ai.ModelResponse)
_PRIVATE_FIELDS = {"parts", "model_name", "provider_name", "provider_url", "provider_response_id", "canonical_system"}
_BAD_CALLS = ("malformed", "unexpected_tool_call", "too_many_tool_calls")  # In Gemini's and Bedrock's stop reasons.
_GAVE_UP = ("other", "image_other", "cancelled")  # pydantic-ai has no finish reason for these.


def to_messages(request: Request) -> list[ai.ModelMessage]:
    converted: list[ai.ModelMessage] = []
    quirks = request.dialect.quirks
    aliases = property_aliases(request.tools) if "plain_property_names" in quirks else {}
    for message in adapt_history(request.messages, quirks, has_tools=bool(request.tools)):
        if message["role"] == "assistant":
            converted.append(_response(message, aliases))
        elif converted and isinstance(last := converted[-1], ai.ModelRequest):
            last.parts = [*last.parts, _request_part(message, request.files)]
        else:
            converted.append(ai.ModelRequest([_request_part(message, request.files)]))
    return converted


def _request_part(message: Message, files: Mapping[str, File]) -> ai.ModelRequestPart:
    if message["role"] == "system":
        return ai.SystemPromptPart(message["content"])
    if message["role"] == "tool":
        return ai.ToolReturnPart(wire_name(message["name"]), message["content"], message["tool_call_id"])
    attached = [files[each["file"]] for each in message.get("files", ())]
    contents = [ai.BinaryContent(file.data, media_type=file.content_type) for file in attached]
    return ai.UserPromptPart([*contents, message["content"]] if contents else message["content"])


def _response(message: Message, aliases: Mapping[str, str]) -> ai.ModelResponse:
    calls = [
        ai.ToolCallPart(wire_name(call["name"]), with_keys(call["args"], aliases), call["id"])
        for call in message.get("tool_calls", ())
    ]
    if "private" not in message:
        return ai.ModelResponse([ai.TextPart(message["content"]), *calls] if message["content"] else calls)
    response = _RESPONSE.validate_json(json_text(message["private"]["response"]))
    if calls and not response.tool_calls:  # They came as text, which the real calls replace.
        response.parts = [*(part for part in response.parts if not isinstance(part, ai.TextPart)), *calls]
    settled = iter(calls)
    for part in response.parts:
        if isinstance(part, ai.ToolCallPart):
            call = next(settled)
            part.tool_call_id, part.args = call.tool_call_id, call.args
    return response


def to_parameters(request: Request) -> ModelRequestParameters:
    """These providers share only schema mode. In JSON mode, the prompt already describes the output."""
    tools = [
        ToolDefinition(
            name=wire_name(tool["name"]),
            description=tool["description"],
            parameters_json_schema=wire_schema(tool["input_schema"], request.dialect.quirks),
            strict=False,
        )
        for tool in request.tools
    ]
    if request.output_schema is None or request.dialect.output_mode != "schema":
        return ModelRequestParameters(function_tools=tools)
    output = OutputObjectDefinition(request.output_schema, name="output")
    return ModelRequestParameters(output_mode="native", output_object=output)


def dump(response: ai.ModelResponse) -> JsonObject:
    dumped: JsonObject = _RESPONSE.dump_python(response, mode="json", exclude_none=True)
    return dumped


def to_completion(response: ai.ModelResponse, request: Request) -> Completion:
    """If the request went on with a paused reply, the completion holds all of that reply, and the new usage."""
    if is_continued := request.messages[-1]["role"] == "assistant" and "private" in request.messages[-1]:
        response.parts = [*_response(request.messages[-1], {}).parts, *response.parts]
    reason = str((response.provider_details or {}).get("finish_reason")).lower()
    is_malformed = reason.startswith(_BAD_CALLS)
    if (response.finish_reason == "error" or reason in _GAVE_UP) and not is_malformed:
        raise failure("overloaded", f"the provider gave up in the middle of its reply: {response.provider_details}")
    if not (response.parts or response.finish_reason or response.usage.input_tokens):
        raise failure("bad_reply", "the reply holds no message")
    completion, finish = _read(response), response.finish_reason
    if is_malformed:
        completion.calls, completion.unusable = [], MALFORMED_CALL
    elif response.state == "suspended" and not completion.calls:
        completion.stop_reason = "paused"
    elif finish == "tool_call" and not completion.calls:
        completion.stop_reason = "tool_calls"
    if is_continued:
        completion.was_rewritten = True
        completion.mended.append("the reply was paused, and went on in another request")
    if completion.stop_reason == "paused" or not all(map(_is_plain, response.parts)):
        kept = {key: value for key, value in dump(response).items() if key in _PRIVATE_FIELDS}
        completion.private = {"response": kept}
    return completion


def billed_part(response: ai.ModelResponse) -> Completion | None:
    """What a reply has used, should it fail. It is None if nothing shows that the model began to work."""
    if not (response.parts or response.usage.input_tokens):
        return None
    billed = _read(response)
    billed.text += "".join(part.content for part in response.parts if isinstance(part, ai.ThinkingPart))
    if not response.finish_reason and billed.output_tokens in (0, 1):  # Claude counts its output in the last event.
        billed.output_tokens = None
    return billed


def billed_in_raw_reply(request: Request) -> Completion | None:
    """pydantic-ai raises for a Responses reply that has `failed`, and drops its usage."""
    try:
        usage = json.loads(request.raw_reply or "")["usage"]
        billed = Completion("", input_tokens=int(usage["input_tokens"]), output_tokens=int(usage["output_tokens"]))
        billed.cached_tokens = int((usage.get("input_tokens_details") or {}).get("cached_tokens") or 0)
    except MALFORMED:
        return None
    return billed


def _read(response: ai.ModelResponse) -> Completion:
    usage, finish = response.usage, response.finish_reason
    return Completion(
        "".join(part.content for part in response.parts if isinstance(part, ai.TextPart)),
        [RawCall(call.tool_call_id, call.tool_name, call.args) for call in response.tool_calls],
        finish if finish in ("length", "content_filter") else "stop",
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cached_tokens=usage.cache_read_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        hour_write_tokens=usage.cache_write_1h_tokens,
        reasoning_tokens=usage.output_reasoning_tokens,
        model=response.model_name,
    )


def _is_plain(part: ai.ModelResponsePart) -> bool:
    return isinstance(part, ai.TextPart | ai.ToolCallPart) and not (part.provider_details or part.id)


def show(event: ai.ModelResponseStreamEvent, live: LiveOutput, names: dict[int, str]) -> None:
    """Forward a stream event to `live`. `names` holds each part's tool name, which later deltas do not repeat."""
    match event:
        case ai.PartStartEvent(part=ai.TextPart(content=text)):
            live.text(text)
        case ai.PartDeltaEvent(delta=ai.TextPartDelta(content_delta=text)):
            live.text(text)
        case ai.PartStartEvent(part=ai.ThinkingPart(content=text)):
            live.reasoning(text)
        case ai.PartDeltaEvent(delta=ai.ThinkingPartDelta(content_delta=str(text))):
            live.reasoning(text)
        case ai.PartStartEvent(part=ai.ToolCallPart() as call):
            names[event.index] = call.tool_name
            live.tool_call(call.tool_name, call.args_as_json_str() if call.args else "")
        case ai.PartDeltaEvent(delta=ai.ToolCallPartDelta(args_delta=str(text))) if event.index in names:
            live.tool_call(names[event.index], text)
