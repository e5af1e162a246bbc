"""The `output` that Python callers ask for: a JSON Schema, or any type that pydantic knows."""

import functools
from dataclasses import dataclass
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from hames.definitions.keywords import list_invalid
from hames.definitions.schema_shapes import written_schema_mistake
from hames.errors import UsageError
from hames.journal.values import Json, JsonObject, encode


@dataclass(frozen=True, slots=True)
class OutputType:
    schema: JsonObject | None = None  # None: plain text
    _adapter: TypeAdapter[Any] | None = None

    def build(self, value: Json) -> Any:
        """The instance that checked JSON stands for."""
        return self._adapter.validate_json(encode(value)) if self._adapter else value

    def problems(self, value: Json) -> list[str]:
        """What the type's own validators find, beyond its schema. Pass this as a model call's `check`."""
        try:
            self.build(value)
        except ValidationError as error:
            return list_invalid(error)
        return []


def output_type(output: Any) -> OutputType:
    if output is None or output is str:
        return OutputType()
    if isinstance(output, type):
        return _of_class(output)
    if not isinstance(output, dict):
        return _of_type(output)
    if mistake := written_schema_mistake(output):
        raise UsageError(f"output is not a valid JSON Schema: {mistake}")
    return OutputType(output)


def _of_type(output: Any) -> OutputType:
    try:
        adapter = TypeAdapter(output)
        return OutputType(adapter.json_schema(), adapter)
    except PydanticUserError as error:
        raise UsageError(f"output must be a JSON Schema or a type that has one, and {output!r} is neither") from error


# Classes only. Literal["a", "b"] equals Literal["b", "a"], so a cache would give both the schema of whichever came
# first, and a resumed run might make another request than it recorded.
_of_class = functools.lru_cache(maxsize=256)(_of_type)
