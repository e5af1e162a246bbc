"""JSON Schema checks. A schema can make Hames fetch nothing."""

import functools
import itertools
from typing import NamedTuple

import jsonschema_rs

from hames.journal.values import Json, decode, encode

MAX_VIOLATIONS = 10
MAX_REASON_CHARS = 300


class Violation(NamedTuple):
    field: str  # such as items[0].amount; empty for the value as a whole
    reason: str

    def __str__(self) -> str:
        return f"{self.field}: {self.reason}" if self.field else self.reason


def violations(schema: Json, value: Json) -> list[Violation]:
    validator = _compile(encode(schema))
    try:
        return _collect(validator, value)
    except UnicodeEncodeError:
        # The validator takes no lone surrogate; a stand-in of the same length changes no verdict.
        return _collect(validator, decode(encode(value).decode("utf-8", "surrogatepass").encode("utf-8", "replace")))


def explain(found: list[Violation]) -> str:
    return "; ".join(map(str, found))


def schema_mistake(schema: Json) -> str | None:
    """Why this is no valid JSON Schema, if it is not."""
    try:
        _compile(encode(schema))
    except jsonschema_rs.ValidationError as error:
        return str(_describe(error))
    except (jsonschema_rs.ReferencingError, ValueError) as error:
        return str(error)
    return None


@functools.lru_cache(maxsize=2048)
def _compile(schema: bytes) -> jsonschema_rs.Validator:
    return jsonschema_rs.validator_for(decode(schema), validate_formats=True, offline=True)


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
