"""What `with_args` returns: a call of a workflow, a tool or an agent that knows the type of its result."""

import contextlib
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar, cast

from pydantic import TypeAdapter, ValidationError

from hames.definitions.keywords import explain_invalid
from hames.errors import StepError
from hames.journal.values import File, Json, JsonObject, encode, is_file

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
