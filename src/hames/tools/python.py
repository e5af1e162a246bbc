"""Tools written as Python functions."""

import contextlib
import functools
import inspect
import types
import typing
import uuid
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Concatenate, Literal, ParamSpec, Self, TypedDict, Unpack, cast, overload

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import core_schema
from typing_extensions import TypeVar

from hames.definitions.base import Effect
from hames.definitions.keywords import explain_invalid, from_keywords
from hames.definitions.tools import NamedTool, Schemas
from hames.errors import ToolError, UsageError
from hames.journal.values import File, JsonObject, encode, to_json
from hames.kernel.scope import refuse_in_workflow_body
from hames.kernel.steps import Attempt, current_attempt
from hames.tools.callables import as_function, collected, finished, listed_type, needs_instance, without_undeclared
from hames.tools.contract import (
    FILE_SCHEMA,
    BadArguments,
    ToolCall,
    Transport,
    UnusableReply,
    describe_call,
    preparing_to_send,
)
from hames.tools.hooks import Function
from hames.tools.untrusted import mark_step
from hames.tools.with_args import WithArgs
from hames.typed_call import TypedCall, as_argument, load_files, result_type_of

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Function)
F_co = TypeVar("F_co", bound=Function, covariant=True, default=Function)


class ToolOptions(TypedDict, total=False):
    """The keys of a tool's file. A table, such as that of `approval`, is a mapping."""

    name: str  # By default, the function's name.
    version: str | float | None
    description: str  # By default, the function's docstring.
    effect: Effect | None  # It decides what happens when the outcome of a call is unknown.
    key: str | None  # A template. Calls with the same key are one effect, across runs.
    reconcile: str | None  # The read tool that says whether an effect in doubt has happened.
    bind: Mapping[str, object]  # Arguments that the runtime sets, which no caller or model can.
    permission: str | None  # What a run needs in order to call the tool.
    approval: bool | str | Mapping[str, object] | None  # When a person must approve a call first.
    untrusted: bool  # Outsiders can write its output, as with mail or web pages.
    after_untrusted: Literal["ask", "allow"] | None  # Whether it needs approval once a model has read such output.
    group: str | None  # Related tools, for routing.
    timeout: float | str | timedelta | None  # For each attempt.
    retries: int
    concurrency: int | None  # Calls in flight, in each process.
    polling: bool  # An agent may repeat the same call without being stopped for a loop.
    schema: Mapping[str, JsonObject | None]  # JSON Schemas for `input` and `output`.
    ok_when: bool | str | None  # A guard that tells a failure from a success by the output.
    display: str | None  # A template for a caption that people see.
    sla: Mapping[str, float] | None
    health_check: Mapping[str, object] | None
    fallback: Mapping[str, object] | None  # Another `tool`, a `cache` or a `value`.
    offline: Literal["fail", "wait"]  # What a call does while its host cannot be reached.
    sandbox: bool | Mapping[str, object] | None  # Run the function in a confined process.
    env: Mapping[str, str]  # The variables of that process.


class PythonTool(WithArgs[F_co]):
    """A function declared as a tool. Outside a workflow it can be called directly, which bypasses the gate."""

    def __init__(self, function: F_co, options: Mapping[str, object]) -> None:
        if not callable(function):
            given = repr(function) if isinstance(function, str) else f"a {type(function).__name__}"
            message = f"@hames.tool goes on a function, and takes keywords such as name=; it was given {given}"
            raise UsageError(message, code="bad_definition")
        self.function: Function = as_function(function)
        functools.update_wrapper(self, self.function, updated=())
        self.is_async = inspect.iscoroutinefunction(self.function) or inspect.isasyncgenfunction(self.function)
        self._options = options
        self._has_state = self.function is not function or inspect.ismethod(function)
        defaults = {"name": self.function.__name__, "description": inspect.getdoc(self.function) or ""}
        self._declared = from_keywords(NamedTool, {**defaults, **options}, f"tool {defaults['name']}")
        if self._declared.env and not self._declared.sandbox:
            raise UsageError(f"tool {self._declared.name}: env goes with sandbox=True", code="bad_definition")
        if self._declared.sandbox and (self._has_state or needs_instance(function)):
            message = f"tool {self._declared.name}: only a function at the top of its file can run in a sandbox"
            raise UsageError(message, code="bad_definition")

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__(
        self: "PythonTool[Callable[Concatenate[Any, P], R]]", instance: object, owner: type
    ) -> "PythonTool[Callable[P, R]]": ...
    def __get__(self, instance: object, owner: type) -> "PythonTool[Any]":
        """On a method, each instance has a tool of its own."""
        if instance is None or not needs_instance(self.function):
            return self
        bound = PythonTool(types.MethodType(self.function, instance), self._options)
        with contextlib.suppress(AttributeError, TypeError):  # An object with slots gets a new tool each time.
            if inspect.getattr_static(instance, self.function.__name__) is self:
                vars(instance)[self.function.__name__] = bound
        return bound

    def __call__(self: "PythonTool[Callable[P, R]]", *args: P.args, **kwargs: P.kwargs) -> R:
        refuse_in_workflow_body(f"Calling the tool {self._declared.name}", "ctx.tool")
        if self._declared.untrusted:
            mark_step(current_attempt.get(), {"tool": self._declared.name, "was_read": False})
        return cast(R, self.function(*args, **kwargs))

    def _typed_call(self, args: Sequence[object], kwargs: JsonObject) -> TypedCall[Any]:
        return self.signature.typed_call(self, self.function, args, kwargs)

    # The signature is read on first use, because an annotation may name a class that is defined further down.
    @functools.cached_property
    def signature(self) -> "Signature":
        if needs_instance(self.function):
            name = self.function.__name__
            message = f"the tool {name} is a method, so take it from an object of its class, as in `client.{name}`"
            raise UsageError(message, code="bad_definition")
        return Signature(self.function)

    @functools.cached_property
    def spec(self) -> NamedTool:
        declared = self._declared.schemas
        schemas = Schemas(input=declared.input or self.signature.input_schema, output=declared.output)
        return self._declared.model_copy(update={"schemas": schemas})

    @functools.cached_property
    def identity(self) -> str:
        """Distinguishes same-named tools that may hold their own state, such as closures over users' tokens."""
        function = inspect.unwrap(self.function)
        if self._has_state or not inspect.isfunction(function) or function.__closure__:
            return uuid.uuid4().hex
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        is_plain = all(isinstance(each, str | int | float | None) for each in defaults)
        return repr(defaults) if is_plain else uuid.uuid4().hex


@overload
def tool(function: F, /, **options: Unpack[ToolOptions]) -> PythonTool[F]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[F], PythonTool[F]]: ...
def tool(function: F | None = None, /, **options: Unpack[ToolOptions]) -> PythonTool[F] | Callable[[F], PythonTool[F]]:
    """Make a function a tool. The options are the keys of a tool's file, such as `effect` and `permission`.

    Its name, docstring and annotations give the tool's name, description and schemas.
    """
    if function is None:
        return lambda function: PythonTool(function, options)
    return PythonTool(function, options)


def in_process(python: PythonTool, busy: set[object], max_threads: int) -> Transport:
    """Call the function in this process. `busy` holds one token for each thread that is running this tool."""
    signature, name = python.signature, python.spec.name

    def counted(keywords: dict[str, Any]) -> object:
        busy.add(token := object())
        try:
            return collected(python.function(**keywords))
        finally:
            busy.discard(token)

    async def on_the_loop(keywords: dict[str, Any]) -> object:
        return await finished(python.function(**keywords))

    async def send(attempt: Attempt, args: JsonObject) -> object:
        if signature.needs_deps and attempt.run.deps is None:
            message = f"{name} takes dependencies, and this process has none; pass deps= or mark a function @hames.deps"
            raise ToolError(message, code="no_deps")
        with preparing_to_send():
            call = describe_call(attempt.run, name, args)
            values = await load_files(args, attempt.run.read_file) if signature.takes_files else call.args
            keywords = signature.keywords(values, call)
        if python.is_async:
            return signature.check_result(await attempt.call(on_the_loop, keywords))
        # A thread outlives its call's timeout, so with only a cap on calls, a hung tool could take every thread.
        if len(busy) >= max_threads:
            raise ToolError(f"all {max_threads} threads of {name} are stuck in earlier calls", code="tool_busy")
        result = await attempt.call(counted, keywords)
        # A sync decorator around an async function returns a coroutine.
        return signature.check_result(await attempt.call(finished, result) if inspect.isawaitable(result) else result)

    return send


class Signature:
    def __init__(self, function: Function) -> None:
        self.takes_files = False
        self.needs_deps = False
        self.call_parameter: str | None = None  # The name of the parameter that takes a `ToolCall`.
        try:
            hints = typing.get_type_hints(function, include_extras=True)
            self._arguments = self._model(inspect.signature(function), hints)
            self.input_schema = self._input_schema()
            self._result: TypeAdapter[Any] | None = (
                TypeAdapter(listed_type(hints["return"])) if "return" in hints else None
            )
        except (NameError, TypeError, PydanticUserError) as error:
            reason = str(error).partition(". ")[0]
            message = f"the signature of {getattr(function, '__name__', function)} has no JSON form: {reason}"
            raise UsageError(message, code="bad_definition") from None

    @functools.cached_property
    def result_schema(self) -> JsonObject | None:
        """The schema of the result as it is stored, or None if the function declares no return type or returns None."""
        with contextlib.suppress(PydanticUserError):
            schema = self._result and self._result.json_schema(mode="serialization", schema_generator=_StoredSchema)
            return None if schema == {"type": "null"} else schema or None
        return None

    def keywords(self, args: JsonObject, call: ToolCall) -> dict[str, Any]:
        """Convert the arguments to the types that the function declares."""
        try:
            # A strict model would refuse JSON's form of an Enum or a date. The schema has checked the types already.
            parsed = self._arguments.model_validate(args, strict=False)
        except ValidationError as error:
            raise BadArguments(f"bad arguments for {call.tool}: {explain_invalid(error)}") from None
        keywords = {name: getattr(parsed, field) for field, name in self._names.items()} | (parsed.model_extra or {})
        return keywords | {self.call_parameter: call} if self.call_parameter else keywords

    def typed_call(
        self, target: object, function: Function, args: Sequence[object], kwargs: JsonObject
    ) -> TypedCall[Any]:
        """Name the positional arguments. Their values are checked when the call is made."""
        names, name = list(self._names.values()), getattr(function, "__name__", function)
        positional = dict(zip(names, args, strict=False))
        if len(args) > len(names) or positional.keys() & kwargs.keys():
            raise UsageError(f"{name} takes ({', '.join(names)}), each at most once", code="bad_arguments")
        given = positional | kwargs
        for field, parameter in self._names.items():
            if parameter in given:
                given[parameter] = as_argument(
                    given[parameter], self._arguments.model_fields[field].annotation, parameter
                )
        return TypedCall(target, given, result_type=result_type_of(function))

    def check_result(self, result: object) -> object:
        try:
            checked = self._result.validate_python(result, by_name=True) if self._result else result
        except ValidationError as error:
            if self._result and any(type(each["input"]).__module__ == "numpy" for each in error.errors()):
                return self.check_result(to_json(result, "the result"))
            raise UnusableReply(f"the result does not fit the return type: {explain_invalid(error)}") from None
        if self._result and self._declares_fields:
            with contextlib.suppress(TypeError):  # A set of objects cannot be dumped as a set.
                return without_undeclared(checked, self._result.dump_python(checked, by_alias=True, warnings=False))
        return checked

    @functools.cached_property
    def _declares_fields(self) -> bool:
        return b'"properties"' in encode(self.result_schema)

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
            elif ToolCall in (hint := hints.get(parameter.name), typing.get_origin(hint)):
                self.call_parameter = parameter.name
                self.needs_deps = typing.get_args(hint) not in ((), (Any,), (object,), (type(None),))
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
    """Leaves out field titles, which repeat the field's name and only cost tokens."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


class _StoredSchema(_UntitledSchema):
    """Describes the types that the journal stores in a different form than pydantic would."""

    def bytes_schema(self, schema: object) -> JsonObject:
        return dict(FILE_SCHEMA)

    def dataclass_schema(self, schema: core_schema.DataclassSchema) -> JsonObject:
        return dict(FILE_SCHEMA) if schema["cls"] is File else super().dataclass_schema(schema)

    def timedelta_schema(self, schema: object) -> JsonObject:
        return {"type": "number"}

    def datetime_schema(self, schema: object) -> JsonObject:
        return {"type": "string"}

    time_schema = datetime_schema
