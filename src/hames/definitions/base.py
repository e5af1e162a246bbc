"""What every kind of definition is made of."""

import math
import re
from datetime import timedelta
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from hames.definitions.schema_shapes import written_schema_mistake
from hames.journal.values import JsonObject

NAME = r"^\w[\w.-]{0,127}$"
VERSION = r"^[\w.+-]{1,64}$"
_UNITS_S = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_DURATION_PART = r"(\d+(?:\.\d+)?)\s*(ms|[smhdw])\s*"
MAX_DURATION_S = 100 * 365 * 86400


def header_value(text: str) -> str:
    text = text.strip()
    if not (text.isascii() and text.isprintable()):
        raise ValueError("holds a character that an HTTP header cannot carry")
    return text


class Spec(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


def written_fields(model: type[BaseModel]) -> dict[str, Any]:
    """Each key as users write it, with its type."""
    return {field.alias or name: field.annotation for name, field in model.model_fields.items()}


def seconds(duration: Any) -> float:
    """Read a number of seconds, a timedelta, or text such as "500ms", "3d" or "1h30m"."""
    text = str(duration).strip()
    total = math.nan
    if isinstance(duration, timedelta):
        total = duration.total_seconds()
    elif type(duration) in (int, float) or re.fullmatch(r"\d+(\.\d+)?", text):
        total = float(text)
    elif re.fullmatch(f"(?:{_DURATION_PART})+", text):
        total = sum(float(amount) * _UNITS_S[unit] for amount, unit in re.findall(_DURATION_PART, text))
    if not 0 <= total <= MAX_DURATION_S:
        raise ValueError(f'{duration!r} is not a duration; write seconds, or text such as "500ms", "10m" or "3d"')
    return total


def _check_schema(schema: JsonObject) -> JsonObject:
    if mistake := written_schema_mistake(schema):
        raise ValueError(f"not a valid JSON Schema: {mistake}")
    return schema


def _as_text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


def as_list(given: Any) -> Any:
    """Where a list of texts is expected, one may stand alone."""
    return [given] if isinstance(given, str) else given


Text: TypeAlias = Annotated[str, BeforeValidator(_as_text, json_schema_input_type=str | float)]
Duration: TypeAlias = Annotated[float, BeforeValidator(seconds, json_schema_input_type=float | str)]
Schema: TypeAlias = Annotated[JsonObject, AfterValidator(_check_schema)]
HeaderName: TypeAlias = Annotated[str, Field(pattern=r"^[A-Za-z0-9!#$%&'*+.^_`|~-]+$")]
HeaderValue: TypeAlias = Annotated[str, AfterValidator(header_value)]
Effect: TypeAlias = Literal["read", "idempotent", "once"]


class BudgetSpec(Spec):
    tokens: int | None = Field(None, gt=0)
    usd: float | None = Field(None, gt=0)
