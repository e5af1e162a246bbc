"""The params that a run starts with."""

import copy
from collections.abc import Iterator

from hames.definitions.schemas import explain, violations
from hames.errors import UsageError
from hames.journal.values import MAX_DEPTH, Json, JsonObject, encode


def check_params(schema: JsonObject | None, params: Json) -> JsonObject:
    """`params` with the schema's defaults applied, or a `UsageError` that names each bad field."""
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
    """A schema that the value of one param must meet; true if it may be anything."""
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
    """A schema, and those that it takes in through `allOf` and a local `$ref`."""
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
