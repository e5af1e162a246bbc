"""A Python function's annotations, as a tool's schema and as checks on what goes in and out."""

import contextlib
import functools
import inspect
import typing
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import core_schema

from hames.definitions.keywords import explain_invalid
from hames.errors import UsageError
from hames.journal.values import File, JsonObject
from hames.tools.contract import BadArguments, ToolCall, UnusableReply
from hames.tools.files import FILE_SCHEMA
from hames.tools.hooks import Function


class Signature:
    def __init__(self, function: Function) -> None:
        self.takes_files = False
        self._call_parameter: str | None = None
        try:
            hints = typing.get_type_hints(function, include_extras=True)
            self._arguments = self._model(inspect.signature(function), hints)
            self.input_schema = self._input_schema()
            self._result: TypeAdapter[Any] | None = TypeAdapter(hints["return"]) if "return" in hints else None
        except (NameError, TypeError, PydanticUserError) as error:
            reason = str(error).partition(". ")[0]
            message = f"the signature of {getattr(function, '__name__', function)} has no JSON form: {reason}"
            raise UsageError(message, code="bad_definition") from None

    @property
    def takes_call(self) -> bool:
        return self._call_parameter is not None

    @functools.cached_property
    def result_schema(self) -> JsonObject | None:
        """Of the return type as it is stored. None if the function declares none, or returns nothing."""
        with contextlib.suppress(PydanticUserError):
            schema = self._result and self._result.json_schema(mode="serialization", schema_generator=_StoredSchema)
            return None if schema == {"type": "null"} else schema or None
        return None

    def keywords(self, args: JsonObject, call: ToolCall) -> dict[str, Any]:
        """The arguments as the types that the function declares."""
        try:
            parsed = self._arguments.model_validate(args)
        except ValidationError as error:
            raise BadArguments(f"bad arguments for {call.tool}: {explain_invalid(error)}") from None
        keywords = {name: getattr(parsed, field) for field, name in self._names.items()} | (parsed.model_extra or {})
        return keywords | {self._call_parameter: call} if self._call_parameter else keywords

    def check_result(self, result: object) -> object:
        try:
            return self._result.validate_python(result, by_name=True) if self._result else result
        except ValidationError as error:
            raise UnusableReply(f"the result does not fit the return type: {explain_invalid(error)}") from None

    def _model(self, signature: inspect.Signature, hints: dict[str, Any]) -> type[BaseModel]:
        # Fields are numbered and aliased, so that a parameter may be called `json`, `schema` or `_id`.
        self._names: dict[str, str] = {}
        fields: dict[str, Any] = {}
        config = ConfigDict(extra="forbid")
        for index, parameter in enumerate(signature.parameters.values()):
            if parameter.kind is parameter.VAR_KEYWORD:
                config["extra"] = "allow"
            elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
                raise TypeError(f"{parameter.name} cannot be passed by name")
            elif hints.get(parameter.name) is ToolCall:
                self._call_parameter = parameter.name
            else:
                self._names[f"field{index}"] = parameter.name
                fields[f"field{index}"] = _field(parameter, hints.get(parameter.name, Any))
        return create_model("Arguments", __config__=config, **fields)

    def _input_schema(self) -> JsonObject:
        schema = self._arguments.model_json_schema(schema_generator=_UntitledSchema)
        del schema["title"]
        for name, definition in schema.get("$defs", {}).items():
            if definition.get("description") == File.__doc__:
                schema["$defs"][name] = FILE_SCHEMA
                self.takes_files = True
        return schema


def _field(parameter: inspect.Parameter, annotation: Any) -> tuple[Any, Any]:
    named = Field(alias=parameter.name)
    if isinstance(parameter.default, FieldInfo):
        return typing.Annotated[annotation, parameter.default], named
    return typing.Annotated[annotation, named], ... if parameter.default is parameter.empty else parameter.default


class _UntitledSchema(GenerateJsonSchema):
    """A title that repeats a field's name only costs tokens."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


class _StoredSchema(_UntitledSchema):
    """For the types that a journal stores otherwise than pydantic writes them."""

    def bytes_schema(self, schema: object) -> JsonObject:
        return dict(FILE_SCHEMA)

    def dataclass_schema(self, schema: core_schema.DataclassSchema) -> JsonObject:
        return dict(FILE_SCHEMA) if schema["cls"] is File else super().dataclass_schema(schema)

    def timedelta_schema(self, schema: object) -> JsonObject:
        return {"type": "number"}

    def datetime_schema(self, schema: object) -> JsonObject:
        return {"type": "string"}

    def time_schema(self, schema: object) -> JsonObject:
        return {"type": "string"}
