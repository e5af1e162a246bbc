"""Definitions that are written as keyword arguments in Python."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from hames.definitions.base import Spec, written_fields
from hames.definitions.wording import unknown
from hames.errors import UsageError

S = TypeVar("S", bound=Spec)


def from_keywords(spec: type[S], keywords: Mapping[str, Any], owner: str) -> S:
    """Build a spec from keyword arguments. A mistake raises a `UsageError` whose message starts with `owner`."""
    keys = written_fields(spec)
    if unknown_keys := sorted(keywords.keys() - keys.keys()):
        raise UsageError(f"{owner}: {unknown('key', unknown_keys[0], keys)}", code="bad_definition")
    try:
        return spec.model_validate(keywords)
    except ValidationError as error:
        raise UsageError(f"{owner}: {explain_invalid(error)}", code="bad_definition") from None


def explain_invalid(error: ValidationError) -> str:
    return "; ".join(list_invalid(error))


def list_invalid(error: ValidationError) -> list[str]:
    """Describe each validation error, leaving out the input values because they may be secrets."""
    mistakes = [(".".join(map(str, each["loc"])), each["msg"].removeprefix("Value error, ")) for each in error.errors()]
    return [f"{place}: {message}" if place else message for place, message in mistakes]
