"""Converts tool definitions to the form that providers accept, and normalizes the tool calls in their replies."""

import contextlib
import functools
import hashlib
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from hames.definitions.schema.decoding import alternatives, decode_mistyped, map_subschemas, resolve
from hames.journal.frozen import once_if_frozen
from hames.journal.secrets import shorten
from hames.journal.values import Json, JsonObject, decode, encode
from hames.models.digits import with_all_digits
from hames.models.messages import Message, ToolDefinition
from hames.models.outputs import candidates, is_balanced, strict_json
from hames.models.provider import Completion, RawCall
from hames.models.quirks import Quirk
from hames.models.tokens import MAX_SCHEMA_TOKENS, estimate

MAX_NAME_CHARS = 64
MAX_INLINED_REFERENCES = 200
# How many levels to keep, and whether to shorten descriptions, in the order that they are tried.
_OUTLINES = ((6, False), (4, False), (3, False), (3, True), (2, True), (1, True))
_BRIEF_CHARS = 80
ID_CHARS = 9  # Mistral accepts no other length.

_UNSAFE = re.compile(r"[^A-Za-z0-9_-]")
_PLAIN_PROPERTY = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_COMBINERS = ("allOf", "anyOf", "oneOf")
_DEFINITIONS = ("$defs", "definitions")


def wire_name(name: str) -> str:
    """Providers allow only ASCII letters, digits, `_` and `-`."""
    plain = name.replace(".", "__")
    if 0 < len(plain) <= MAX_NAME_CHARS and not _UNSAFE.search(plain):
        return plain
    digest = hashlib.sha256(name.encode("utf-8", "surrogatepass")).hexdigest()[:8]
    return f"{_UNSAFE.sub('_', plain)[: MAX_NAME_CHARS - 9]}_{digest}"


def wire_schema(schema: JsonObject, quirks: Collection[Quirk] = ()) -> JsonObject:
    """Return a tool's input schema in the form that most servers accept, or that one with these quirks does."""
    whole = inline_references(schema)
    if len(encode(whole)) > MAX_SCHEMA_TOKENS and estimate(whole) > MAX_SCHEMA_TOKENS:
        whole = _outlined(encode(schema))
    whole = {"type": "object", "properties": {}} | {key: value for key, value in whole.items() if key != "$schema"}
    whole = _with_plain_names(whole) if "plain_property_names" in quirks else whole
    is_combined = any(key in whole for key in (*_COMBINERS, "$ref", "not"))
    return _with_plain_root(whole) if "plain_tool_roots" in quirks and is_combined else whole


@functools.lru_cache(maxsize=256)
def _outlined(encoded: bytes) -> JsonObject:
    """A schema with as many of its levels as fit in `MAX_SCHEMA_TOKENS`."""
    schema = decode(encoded)
    for depth, brief in _OUTLINES:
        with contextlib.suppress(OverflowError):
            cut: JsonObject = _Outliner(schema, brief).outline(schema, depth)
            if estimate(cut) <= MAX_SCHEMA_TOKENS:
                return cut
    # Even its top level is too wide. The required properties come first, and then as many others as fit.
    parts = list(alternatives(schema, schema))
    required, properties = list(schema.get("required", ())), dict[str, Json]()
    declared = {name: each for part in parts for name, each in part.get("properties", {}).items()}
    room = MAX_SCHEMA_TOKENS - estimate(required) - 50
    for name in sorted(declared, key=lambda name: name not in required):
        outline = _type_alone(declared[name], schema)
        if (room := room - estimate({name: outline})) > 0:
            properties[name] = outline
    return {"type": "object", "properties": properties, "required": required}


class _Outliner:
    """Copies the upper levels of a schema with its references inlined. It gives up once the copy cannot fit."""

    def __init__(self, root: JsonObject, brief: bool) -> None:
        self._root = root
        self._brief = brief
        self._nodes_left = MAX_SCHEMA_TOKENS // 4

    def outline(self, node: Json, depth: int, hops: int = 0) -> Any:
        if not isinstance(node, dict):
            return node
        if (nodes_left := self._nodes_left - 1) < 0:
            raise OverflowError
        self._nodes_left = nodes_left
        if hops > 10:  # References and combiners can form a cycle that never reaches a property.
            return {}
        if isinstance(node.get("$ref"), str):
            target = resolve(self._root, node["$ref"])
            rest = {key: value for key, value in node.items() if key != "$ref"}
            return self.outline((target if isinstance(target, dict) else {}) | rest, depth, hops + 1)
        left_out = {*_DEFINITIONS, *(() if depth else ("properties", "required", "additionalProperties", *_COMBINERS))}
        kept = {key: value for key, value in node.items() if key not in left_out}
        if self._brief and isinstance(kept.get("description"), str):
            kept["description"] = shorten(kept["description"], _BRIEF_CHARS)
        deeper = map_subschemas(kept, lambda each: self.outline(each, depth, hops + 1), skipping="properties")
        if "properties" in kept:
            deeper["properties"] = {name: self.outline(each, depth - 1) for name, each in kept["properties"].items()}
        return deeper if depth else _type_alone(node, self._root) | deeper


def _type_alone(schema: Json, root: JsonObject) -> JsonObject:
    kinds = {str(part["type"]): part["type"] for part in alternatives(schema, root) if "type" in part}
    return {"type": kinds.popitem()[1]} if len(kinds) == 1 else {}


def _with_plain_root(schema: JsonObject) -> JsonObject:
    """Offer the properties of all branches. The call's arguments are still checked against the real schema."""
    forms: dict[str, list[Json]] = {}
    for part in alternatives(schema, schema):
        for name, each in part.get("properties", {}).items():
            forms[name] = [*(known for known in forms.get(name, ()) if known != each), each]
    plain = {key: value for key, value in schema.items() if key not in (*_COMBINERS, "$ref", "not")}
    plain["properties"] = {name: each[0] if len(each) == 1 else {"anyOf": each} for name, each in forms.items()}
    always = [schema, resolve(schema, schema.get("$ref", "")), *schema.get("allOf", ())]
    required = [name for part in always if isinstance(part, dict) for name in part.get("required", ())]
    plain |= {"type": "object", "required": list(dict.fromkeys(required))}
    branches = [*schema.get("oneOf", ()), *schema.get("anyOf", ())]
    if needs := [", ".join(each["required"]) for each in branches if isinstance(each, dict) and each.get("required")]:
        plain["description"] = f"{plain.get('description', '')} Give one of these sets: {'; '.join(needs)}.".strip()
    return plain


def _with_plain_names(schema: Json) -> Any:
    if not isinstance(schema, dict):
        return schema
    renamed = map_subschemas(schema, _with_plain_names)
    if "properties" in renamed:
        renamed["properties"] = {plain_property(name): each for name, each in renamed["properties"].items()}
    return renamed | {"required": list(map(plain_property, renamed["required"]))} if "required" in renamed else renamed


def plain_property(name: str) -> str:
    """`DateSent<` and `DateSent>` must stay apart, so a changed name ends in a hash of the real one."""
    return name if _PLAIN_PROPERTY.fullmatch(name) else wire_name(name.replace("<", "_lt").replace(">", "_gt") + "?")


def property_aliases(tools: Sequence[ToolDefinition]) -> dict[str, str]:
    """For each property name that `plain_property` changes, the name that is sent."""
    return {name: alias for tool in tools for name, alias in _aliases_of(tool).items()}


@once_if_frozen
def _aliases_of(tool: ToolDefinition) -> dict[str, str]:
    aliases: dict[str, str] = {}
    schemas = [tool["input_schema"]]
    for schema in schemas:
        if isinstance(schema, dict):
            names = schema.get("properties", ())
            aliases |= {name: plain_property(name) for name in names if not _PLAIN_PROPERTY.fullmatch(name)}
            map_subschemas(schema, schemas.append)
    return aliases


def with_keys(value: Json, names: Mapping[str, str]) -> Json:
    """A copy of a call's arguments with some keys renamed, at any depth."""
    if isinstance(value, dict) and names:
        return {names.get(key, key): with_keys(item, names) for key, item in value.items()}
    return [with_keys(item, names) for item in value] if isinstance(value, list) and names else value


def without_descriptions(request: JsonObject) -> JsonObject:
    """A model step's request, without the words that describe its tools and their arguments."""

    def bare(schema: Json) -> Json:
        if not isinstance(schema, dict):
            return schema
        return map_subschemas({key: value for key, value in schema.items() if key != "description"}, bare)

    return request | {"tools": [[tool["name"], bare(tool["input_schema"])] for tool in request.get("tools", ())]}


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
    """Give each call its tool's real name, a unique id, and either complete, decoded arguments or an error."""
    names = {wire_name(tool["name"]): tool["name"] for tool in tools} | {tool["name"]: tool["name"] for tool in tools}
    taken = {call["id"] for message in history for call in message.get("tool_calls", ())}
    settled = []
    for call in completion.calls:
        call_id = call.id if call.id and call.id not in taken else new_id()[:ID_CHARS]
        taken.add(call_id)
        cut_off = completion.stop_reason == "length" and call is completion.calls[-1]
        made = {"id": call_id, "name": names.get(call.name, call.name), **_arguments(call, cut_off)}
        if "error" not in made and (tool := next((each for each in tools if each["name"] == made["name"]), None)):
            real_names = {sent: real for real, sent in property_aliases([tool]).items()}
            made["args"], notes = decode_mistyped(tool["input_schema"], with_keys(made["args"], real_names))
            source = call.arguments if isinstance(call.arguments, str) else completion.raw
            made["args"] = with_all_digits(tool["input_schema"], made["args"], source)
            completion.mended += [f"{made['name']}.{note}" for note in notes]
        settled.append(made)
    return settled


def _arguments(call: RawCall, cut_off: bool) -> JsonObject:
    """Arguments that were cut off may parse all the same, since some servers close the object and drop the rest."""
    args = call.arguments
    if isinstance(args, str):
        args = _parse(args) if args.strip() else None
    if isinstance(args, dict | None) and not cut_off:
        return {"args": args or {}}
    reason = "were cut off by the length limit" if cut_off else "are not one complete JSON object"
    return {"args": {}, "error": f"The call did not run, since its arguments {reason}."}


def _parse(text: str) -> Json:
    """Return the one JSON value in `text`, or `text` itself if there is not exactly one."""
    try:
        value = strict_json(text)
        return strict_json(value) if isinstance(value, str) else value  # Some servers encode twice.
    except ValueError:
        found = list(candidates(text)) if is_balanced(text) else []
        return found[0] if found and all(each == found[0] for each in found) else text
