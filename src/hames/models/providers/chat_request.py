"""The body of a Chat Completions request."""

import base64
from collections.abc import Mapping

from hames.definitions.models import ModelSpec
from hames.journal.values import File, Json, JsonObject
from hames.models.exchange import Request
from hames.models.messages import Message, Tool
from hames.models.outputs import json_text
from hames.models.tool_calls import wire_name, wire_schema


def build_body(spec: ModelSpec, request: Request) -> JsonObject:
    body: JsonObject = {"model": spec.model, "messages": [_message(each, request.files) for each in request.messages]}
    if request.tools:
        body["tools"] = [_tool(tool) for tool in request.tools]
    if request.output_schema is not None:
        body["response_format"] = _response_format(request.output_schema, request.dialect.output_mode)
    if request.temperature is not None:
        body["temperature"] = request.temperature
    if request.live:
        body["stream"] = True
        if request.dialect.stream_options:
            body["stream_options"] = {"include_usage": True}
    body |= spec.extra_body
    if request.max_tokens is not None:
        body[request.dialect.max_tokens_field] = request.max_tokens
    return body


def _message(message: Message, files: Mapping[str, File]) -> JsonObject:
    if len(message) == 2:  # a role and content are the same on the wire, and most messages have no more
        return message
    wire = {"role": message["role"], "content": message["content"]}
    if message["role"] == "tool":
        wire["tool_call_id"] = message["tool_call_id"]
    if attached := message.get("files"):
        wire["content"] = [
            *(_file(files[each["file"]]) for each in attached),
            {"type": "text", "text": wire["content"]},
        ]
    private = message.get("private", {})
    if calls := message.get("tool_calls"):
        extras = private.get("calls") or [{}] * len(calls)
        wire["content"] = wire["content"] or None
        wire["tool_calls"] = [_call(call) | extra for call, extra in zip(calls, extras, strict=True)]
    fields: JsonObject = private.get("fields", {})
    return wire | fields


def _call(call: JsonObject) -> JsonObject:
    function = {"name": wire_name(call["name"]), "arguments": json_text(call["args"])}
    return {"id": call["id"], "type": "function", "function": function}


def _file(file: File) -> JsonObject:
    url = f"data:{file.content_type};base64,{base64.b64encode(file.data).decode()}"
    if file.content_type.startswith("image/"):
        return {"type": "image_url", "image_url": {"url": url}}
    return {"type": "file", "file": {"filename": file.name, "file_data": url}}


def _tool(tool: Tool) -> JsonObject:
    parameters = wire_schema(tool["input_schema"])
    function = {"name": wire_name(tool["name"]), "description": tool["description"], "parameters": parameters}
    return {"type": "function", "function": function}


def _response_format(schema: JsonObject, mode: str) -> JsonObject:
    if mode == "json":
        return {"type": "json_object"}
    strict = schema.get("type") == "object" and _is_closed(schema)
    return {"type": "json_schema", "json_schema": {"name": "output", "schema": schema, "strict": strict}}


def _is_closed(node: Json) -> bool:
    """Strict mode refuses an object that has optional fields or allows others."""
    if isinstance(node, list):
        return all(map(_is_closed, node))
    if not isinstance(node, dict):
        return True
    kind = node.get("type")
    if kind == "object" or (isinstance(kind, list) and "object" in kind):
        required = set(node.get("required", ()))
        if node.get("additionalProperties") is not False or required != set(node.get("properties", ())):
            return False
    return all(map(_is_closed, node.values()))
