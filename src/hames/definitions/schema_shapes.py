"""JSON Schema ignores keys that it does not know, so fields written outside `properties` would check nothing."""

from collections.abc import Iterator

from hames.definitions.schemas import schema_mistake
from hames.journal.values import Json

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


def written_schema_mistake(schema: Json) -> str | None:
    """As `schema_mistake`, but stricter: for a schema that a user wrote, and so can mend."""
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
