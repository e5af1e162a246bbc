"""What `with_args` returns: a call of a workflow, a tool or an agent that knows the type of its result."""

import contextlib
import inspect
import itertools
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, Generic, TypeVar, cast, get_type_hints

from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from hames.definitions.keywords import explain_invalid
from hames.errors import StepError, UsageError
from hames.journal.values import BadValue, File, Json, JsonObject, encode, is_file, to_json

Result_co = TypeVar("Result_co", covariant=True)
ReadFile = Callable[[JsonObject], Awaitable[File]]


@dataclass(frozen=True, slots=True)
class TypedCall(Generic[Result_co]):
    """It does nothing by itself. Pass it to `run` or `start` of a runtime, or to `ctx.run`."""

    target: object
    params: Mapping[str, object]
    message: str | None = None
    result_type: TypeAdapter[object] | None = None  # Without one, the result stays JSON.

    async def result_from(self, output: Json, read_file: ReadFile) -> Result_co:
        if self.result_type is None:
            return cast(Result_co, output)
        try:
            return cast(Result_co, self.result_type.validate_json(encode(output), by_name=True))
        except ValidationError as error:
            mistakes = explain_invalid(error)

        async def read_bytes(file: JsonObject) -> bytes:
            return (await read_file(file)).data

        for read in (read_file, read_bytes):  # A `File` and `bytes` are stored alike, as a file value.
            with contextlib.suppress(ValidationError):
                return cast(Result_co, self.result_type.validate_python(await load_files(output, read), by_name=True))
        raise StepError(f"the result does not fit its declared type: {mistakes}", code="bad_output")


async def load_files(value: Json, read: Callable[[JsonObject], Awaitable[object]]) -> Json:
    """A copy of `value` in which each file value is replaced by what `read` gives for it."""
    if is_file(value):
        return await read(value)
    if isinstance(value, dict):
        return {key: await load_files(item, read) for key, item in value.items()}
    return [await load_files(item, read) for item in value] if isinstance(value, list) else value


def result_type_of(function: Callable[..., object]) -> TypeAdapter[object]:
    """Raises if the function's return type cannot be rebuilt from JSON."""
    name = getattr(function, "__name__", function)
    holder = SimpleNamespace(__annotations__={"return": function.__annotations__.get("return", Any)})
    try:
        hints = get_type_hints(holder, inspect.unwrap(function).__globals__, include_extras=True)
        adapter: TypeAdapter[object] = TypeAdapter(hints["return"])
        schema = adapter.json_schema()
    except (NameError, PydanticUserError) as error:
        problem = f"has no JSON form: {str(error).partition('. ')[0]}"
    else:
        if not (twins := next(_twins_in(schema, schema.get("$defs", {})), None)):
            return adapter
        problem = f"has {twins}, which look alike as JSON; give each a field such as `kind: Literal[...]`"
    raise UsageError(f"the return type of {name} {problem}", code="bad_definition")


def as_argument(value: object, annotation: Any, name: str) -> object:
    """An argument reaches its function through JSON. An object that would arrive as another is refused."""
    if isinstance(value, timedelta):  # A journal stores seconds, but the parameter's schema asks for ISO 8601.
        return to_jsonable_python(value)
    items = value if isinstance(value, list) else [value]
    if annotation not in (Any, object) and any(isinstance(item, BaseModel) or is_dataclass(item) for item in items):
        with contextlib.suppress(BadValue, ValidationError):  # Files pass, and the call reports a misfit itself.
            arrived: object = TypeAdapter(annotation).validate_python(to_json(value))
            if _state_of(arrived) != _state_of(value):
                raise UsageError(
                    f"{name} would not survive being stored as JSON: {value!r:.200} would arrive as {arrived!r:.200}",
                    code="bad_arguments",
                )
    return value


def _state_of(value: object) -> object:
    """The value with each model and dataclass in it replaced by its class and fields, for comparing."""
    if isinstance(value, BaseModel):
        return type(value), _state_of(dict(value))
    if is_dataclass(value):
        return type(value), {each.name: _state_of(getattr(value, each.name)) for each in fields(value)}
    if isinstance(value, dict):
        return {key: _state_of(item) for key, item in value.items()}
    return list(map(_state_of, value)) if isinstance(value, list) else value


def _twins_in(schema: Json, definitions: JsonObject) -> Iterator[str]:
    """The members of a union that have the same fields."""
    if isinstance(schema, dict) and isinstance(members := schema.get("anyOf"), list):
        names = [member["$ref"].rpartition("/")[2] for member in members if "$ref" in member]
        for first, second in itertools.combinations(names, 2):
            if definitions[first].get("properties", first) == definitions[second].get("properties", second):
                yield f"{first} and {second}"
    for part in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from _twins_in(part, definitions)
