"""Decodes the parts of a value that a model sent in the wrong JSON type, where the schema leaves one reading."""

import contextlib
import json
from collections.abc import Callable, Iterator
from urllib.parse import unquote

from hames.definitions.schema.checks import violations
from hames.journal.values import BadValue, Json, JsonObject, to_json

MAX_DEPTH = 30
_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
_HOLD_NAMED_SCHEMAS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_HOLD_SCHEMAS = {"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "items", "prefixItems", "contains"}
_HOLD_SCHEMAS |= {
    "additionalItems",
    "unevaluatedItems",
    "additionalProperties",
    "unevaluatedProperties",
    "propertyNames",
}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def decode_mistyped(schema: JsonObject, value: JsonObject) -> tuple[JsonObject, list[str]]:
    """Return the value, and a note for each change. A value that fits the schema is never changed."""
    if not violations(schema, value):
        return value, []
    decoder = _Decoder(schema)
    return decoder.decode([schema], value, "", MAX_DEPTH), decoder.notes


def resolve(root: Json, reference: str) -> Json:
    """The target of a `$ref` within the same schema, or None."""
    target = root if reference == "#" or reference.startswith("#/") else None
    for key in unquote(reference).split("/")[1:]:
        target = target.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def alternatives(schema: Json, root: JsonObject) -> Iterator[JsonObject]:
    """Yield a schema and all that it reaches through `$ref`, `allOf`, `anyOf` and `oneOf`."""
    pending, seen = [schema], set()
    while pending:
        part = {} if (part := pending.pop(0)) is True else part
        if isinstance(part, dict) and id(part) not in seen:
            seen.add(id(part))
            yield part
            pending += [resolve(root, part["$ref"])] if isinstance(part.get("$ref"), str) else []
            pending += [each for key in ("allOf", "anyOf", "oneOf") for each in part.get(key, ())]


def map_subschemas(schema: JsonObject, change: Callable[[Json], Json], skipping: str = "") -> JsonObject:
    """A copy of a schema in which `change` has replaced each schema directly inside it."""
    changed = dict(schema)
    for key, value in schema.items():
        if key in _HOLD_NAMED_SCHEMAS and key != skipping and isinstance(value, dict):
            changed[key] = {name: change(each) for name, each in value.items()}
        elif key in _HOLD_SCHEMAS:
            changed[key] = list(map(change, value)) if isinstance(value, list) else change(value)
    return changed


class _Decoder:
    def __init__(self, root: JsonObject) -> None:
        self.notes: list[str] = []
        self._root = root

    def decode(self, schemas: list[Json], value: Json, field: str, depth: int) -> Json:
        parts = [part for schema in schemas for part in alternatives(schema, self._root)]
        if not (parts and depth):
            return value
        if (allowed := _allowed_types(parts)) and not _fits(value, allowed):
            for reading in _readings(value):
                if _fits(reading, allowed):
                    self.notes.append(f"{field}: {_type_of(value)} read as {_type_of(reading)}")
                    value = reading
                    break
        if isinstance(value, dict):
            return self._decode_object(parts, value, field, depth)
        if isinstance(value, list):
            return [
                self.decode([_item_schema(part, index) for part in parts], item, f"{field}[{index}]", depth - 1)
                for index, item in enumerate(value)
            ]
        return value

    def _decode_object(self, parts: list[JsonObject], value: JsonObject, field: str, depth: int) -> JsonObject:
        decoded = {}
        for name, item in value.items():
            inner = f"{field}.{name}".removeprefix(".")
            schemas = [part["properties"][name] for part in parts if name in part.get("properties", ())]
            schemas = schemas or [part.get("additionalProperties") for part in parts]
            if item is None and not any(name in part.get("required", ()) for part in parts):
                allowed = _allowed_types([part for schema in schemas for part in alternatives(schema, self._root)])
                if allowed and "null" not in allowed:
                    self.notes.append(f"{inner}: null read as left out")
                    continue
            decoded[name] = self.decode(schemas, item, inner, depth - 1)
        return decoded


def _allowed_types(parts: list[JsonObject]) -> set[str]:
    """The types that any of the parts names. It is empty if any type will do."""
    allowed: set[str] = set()
    for part in parts:
        if not part:
            return set()
        named = part.get("type", [])
        allowed.update([named] if isinstance(named, str) else named)
        allowed.update(map(_type_of, [part["const"]] if "const" in part else part.get("enum", ())))
    return allowed


def _item_schema(part: JsonObject, index: int) -> Json:
    listed = part.get("prefixItems", ())
    return listed[index] if index < len(listed) else part.get("items")


def _type_of(value: Json) -> str:
    return _TYPES.get(type(value), "object")


def _fits(value: Json, allowed: set[str]) -> bool:
    kind = _type_of(value)
    is_whole = kind == "integer" or (kind == "number" and value.is_integer())
    return kind in allowed or (is_whole and not allowed.isdisjoint(("integer", "number")))


def _readings(value: Json) -> list[Json]:
    """A number is not read as text, since it may have lost zeros at either end."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError, BadValue):
            return [to_json(json.loads(_PYTHON_WORDS.get(value.strip(), value)))]
    return []
