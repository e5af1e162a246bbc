"""Checks values and params against JSON Schemas, and checks users' schemas. Remote references are never fetched."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jsonschema_rs

from hames.errors import UsageError
from hames.journal.values import MAX_DEPTH, Json, JsonObject, decode, encode

MAX_VIOLATIONS = 10
MAX_REASON_CHARS = 300

_RIGHT_SHAPE = "fields go under properties, as in {type: object, properties: {amount: {type: number}}}"
_TYPES = ("array", "boolean", "integer", "null", "number", "object", "string")
_HOLD_SCHEMAS = {
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
}
_HOLD_NAMED_SCHEMAS = {"properties", "patternProperties", "dependentSchemas", "dependencies"}
_DEFINITIONS = {"$defs", "definitions"}
_CHECKS = {
    *_HOLD_SCHEMAS,
    *_HOLD_NAMED_SCHEMAS,
    *("type", "enum", "const", "$ref", "$dynamicRef", "$recursiveRef", "format", "pattern", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minItems", "maxItems", "uniqueItems", "required", "dependentRequired", "minProperties", "maxProperties"),
}
_HOLD_ANYTHING = {*_DEFINITIONS, "default", "example", "examples", "contentSchema"}


class Violation(NamedTuple):
    field: str  # Such as items[0].amount. It is empty for the value as a whole.
    reason: str

    def __str__(self) -> str:
        return f"{self.field}: {self.reason}" if self.field else self.reason


def violations(schema: Json, value: Json) -> list[Violation]:
    validator = _compile(encode(schema))
    try:
        return _collect(validator, value)
    except UnicodeEncodeError:
        # The validator rejects lone surrogates. Replacing each with one character keeps the same verdict.
        return _collect(validator, decode(encode(value).decode("utf-8", "surrogatepass").encode("utf-8", "replace")))


def explain(found: list[Violation]) -> str:
    return "; ".join(map(str, found))


def schema_mistake(schema: Json) -> str | None:
    """Return why `schema` is not a valid JSON Schema, or None if it is valid."""
    try:
        _compile(encode(schema))
    except jsonschema_rs.ValidationError as error:
        return str(_describe(error))
    except (jsonschema_rs.ReferencingError, ValueError) as error:
        return str(error)
    return None


@functools.lru_cache(maxsize=2048)
def _compile(schema: bytes) -> jsonschema_rs.Validator:
    return jsonschema_rs.validator_for(decode(schema), validate_formats=True, formats=_FORMATS, offline=True)


def _with_optional_offset(format: str) -> Callable[[str], bool]:
    """RFC 3339 demands an offset. Python, people and models often give a local time, which has none."""
    is_valid = jsonschema_rs.validator_for({"format": format}, validate_formats=True).is_valid
    return lambda text: is_valid(text) or is_valid(f"{text}Z") or is_valid(f"{text}:00Z")


_FORMATS = {format: _with_optional_offset(format) for format in ("date-time", "time")}


def _collect(validator: jsonschema_rs.Validator, value: Json) -> list[Violation]:
    if validator.is_valid(value):
        return []
    return [_describe(error) for error in itertools.islice(validator.iter_errors(value), MAX_VIOLATIONS)]


def _describe(error: jsonschema_rs.ValidationError) -> Violation:
    parts = list(error.instance_path)
    if isinstance(error.kind, jsonschema_rs.ValidationErrorKind.Required):
        parts.append(error.kind.property)
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts).removeprefix(".")
    reason = error.message
    if len(reason) > MAX_REASON_CHARS:
        reason = f"{reason[: MAX_REASON_CHARS // 2]} ... {reason[-MAX_REASON_CHARS // 2 :]}"
    return Violation(field, reason)


def written_schema_mistake(schema: Json) -> str | None:
    """A stricter `schema_mistake`, for schemas that a user wrote and can therefore fix."""
    if isinstance(schema, dict) and schema and _CHECKS.isdisjoint(schema):
        return f"it checks nothing; {_RIGHT_SHAPE}"
    if stray := next(_stray_fields(schema, ""), None):
        return f"{stray} is not a keyword that checks anything; {_RIGHT_SHAPE}"
    return schema_mistake(schema)


def _stray_fields(schema: Json, place: str) -> Iterator[str]:
    if isinstance(schema, list):
        for index, each in enumerate(schema):
            yield from _stray_fields(each, f"{place}{index}.")
    elif isinstance(schema, dict):
        for key, value in schema.items():
            if key in _HOLD_SCHEMAS:
                yield from _stray_fields(value, f"{place}{key}.")
            elif key in _HOLD_NAMED_SCHEMAS | _DEFINITIONS and isinstance(value, dict):
                for name, each in value.items():
                    yield from _stray_fields(each, f"{place}{key}.{name}.")
            elif _is_field(str(key), value):
                yield f"{place}{key}"


def _is_field(key: str, value: Json) -> bool:
    if key in _CHECKS or key in _HOLD_ANYTHING or key.startswith(("x-", "$")):
        return False
    if isinstance(value, dict):
        return not _CHECKS.isdisjoint(value)
    return value in _TYPES and key not in ("title", "description")


def check_params(schema: JsonObject | None, params: Json) -> JsonObject:
    """Return `params` with the schema's defaults applied, or raise a `UsageError` that names each bad field."""
    if not isinstance(params, dict):
        raise UsageError("bad params: they must be a JSON object", code="bad_params")
    if not schema:
        return params
    has_defaults = b'"default"' in encode(schema)
    filled: JsonObject = _with_defaults(schema, params, schema, MAX_DEPTH) if has_defaults else params
    if found := violations(schema, filled):
        details = {"violations": [violation._asdict() for violation in found]}
        raise UsageError(f"bad params: {explain(found)}", code="bad_params", details=details)
    return filled


def field_schema(schema: JsonObject | None, name: str) -> Json:
    """The schema for the value of one param, or True if any value is allowed."""
    root = schema or {}
    parts = list(_parts(root, root))
    declared = [part["properties"][name] for part in parts if name in part.get("properties", {})]
    declared = declared or [part["additionalProperties"] for part in parts if part.get("additionalProperties")]
    shared = {key: root[key] for key in ("$defs", "definitions") if key in root}
    return {**shared, "allOf": declared} if declared else True


def _with_defaults(schema: Json, value: Json, root: JsonObject, depth: int) -> Json:
    for part in _parts(schema, root) if depth and isinstance(value, dict | list) else ():
        if isinstance(value, list):
            value = [_with_defaults(part.get("items"), item, root, depth - 1) for item in value]
            continue
        value = dict(value)
        for name, field in part.get("properties", {}).items():
            defaults = [each["default"] for each in _parts(field, root) if "default" in each]
            if name in value or defaults:
                given = value[name] if name in value else copy.deepcopy(defaults[0])
                value[name] = _with_defaults(field, given, root, depth - 1)
    return value


def _parts(schema: Json, root: JsonObject) -> Iterator[JsonObject]:
    """Yield a schema and every schema that it includes through `allOf` or a local `$ref`."""
    pending, seen = [schema], set()
    while pending:
        part = pending.pop(0)
        if isinstance(part, dict) and id(part) not in seen:
            seen.add(id(part))
            yield part
            pending += [*part.get("allOf", ()), _resolve(part.get("$ref", ""), root)]


def _resolve(ref: str, root: JsonObject) -> Json:
    target: Json = root if ref == "#" or ref.startswith("#/") else None
    for key in ref.split("/")[1:]:
        target = target.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target
