"""Converts tool definitions to the form that providers accept, and normalizes the tool calls in their replies."""

import hashlib
import re
from collections.abc import Callable, Sequence
from urllib.parse import unquote

from hames.journal.values import Json, JsonObject
from hames.models.messages import Message, ToolDefinition
from hames.models.outputs import candidates, is_balanced, strict_json
from hames.models.provider import Completion, RawCall

MAX_NAME_CHARS = 64
MAX_INLINED_REFERENCES = 200
ID_CHARS = 9  # Mistral accepts no other length.

_UNSAFE = re.compile(r"[^A-Za-z0-9_-]")
_DEFINITIONS = ("$defs", "definitions")


def wire_name(name: str) -> str:
    """Providers allow only ASCII letters, digits, `_` and `-`."""
    plain = name.replace(".", "__")
    if 0 < len(plain) <= MAX_NAME_CHARS and not _UNSAFE.search(plain):
        return plain
    digest = hashlib.sha256(name.encode("utf-8", "surrogatepass")).hexdigest()[:8]
    return f"{_UNSAFE.sub('_', plain)[: MAX_NAME_CHARS - 9]}_{digest}"


def wire_schema(schema: JsonObject) -> JsonObject:
    """Return a tool's input schema in the form that most servers accept."""
    whole = {key: value for key, value in inline_references(schema).items() if key != "$schema"}
    return {"type": "object", "properties": {}} | whole


def inline_references(schema: JsonObject) -> JsonObject:
    """Inline each `$ref`, which many servers ignore. A recursive or very large schema is returned unchanged."""
    inlined = 0

    def expand(node: Json) -> Json:
        nonlocal inlined
        if isinstance(node, list):
            return [expand(item) for item in node]
        if not isinstance(node, dict):
            return node
        if not isinstance(node.get("$ref"), str):
            return {key: expand(value) for key, value in node.items()}
        if (inlined := inlined + 1) > MAX_INLINED_REFERENCES:
            raise RecursionError
        return expand(_target(schema, node["$ref"]) | {key: value for key, value in node.items() if key != "$ref"})

    try:
        expanded: JsonObject = expand({key: value for key, value in schema.items() if key not in _DEFINITIONS})
    except (RecursionError, LookupError, TypeError):
        return schema
    return expanded


def _target(schema: Json, reference: str) -> Json:
    if not reference.startswith("#/"):
        raise LookupError(reference)
    for part in unquote(reference).split("/")[1:]:
        schema = schema[part.replace("~1", "/").replace("~0", "~")]
    return schema


def settle_calls(
    completion: Completion, tools: Sequence[ToolDefinition], history: Sequence[Message], new_id: Callable[[], str]
) -> list[JsonObject]:
    """Give each call its tool's real name, a unique id, and either complete arguments or an error."""
    names = {wire_name(tool["name"]): tool["name"] for tool in tools} | {tool["name"]: tool["name"] for tool in tools}
    taken = {call["id"] for message in history for call in message.get("tool_calls", ())}
    settled = []
    for call in completion.calls:
        call_id = call.id if call.id and call.id not in taken else new_id()[:ID_CHARS]
        taken.add(call_id)
        cut_off = completion.stop_reason == "length" and call is completion.calls[-1]
        settled.append({"id": call_id, "name": names.get(call.name, call.name), **_arguments(call, cut_off)})
    return settled


def _arguments(call: RawCall, cut_off: bool) -> JsonObject:
    args = call.arguments
    if isinstance(args, str):
        args = _parse(args, lenient=not cut_off) if args.strip() else None
    if isinstance(args, dict):
        return {"args": args}
    if args is None and not cut_off:
        return {"args": {}}
    reason = "were cut off by the length limit" if cut_off else "are not one complete JSON object"
    return {"args": {}, "error": f"The call did not run, since its arguments {reason}."}


def _parse(text: str, *, lenient: bool) -> Json:
    """Return the one JSON value in `text`, or `text` itself if there is not exactly one."""
    try:
        value = strict_json(text)
        return strict_json(value) if isinstance(value, str) else value  # Some servers encode twice.
    except ValueError:
        found = list(candidates(text)) if lenient and is_balanced(text) else []
        return found[0] if found and all(each == found[0] for each in found) else text
