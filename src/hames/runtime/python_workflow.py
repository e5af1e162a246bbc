"""`@hames.workflow`, which turns an async function into a durable program."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Mapping
from types import SimpleNamespace
from typing import Any, Concatenate, Generic, NotRequired, TypeAlias, TypedDict, get_origin, get_type_hints, overload

from typing_extensions import ParamSpec, TypeVar

from hames.context import Context, Duration
from hames.definitions.flow import FlowKeys
from hames.definitions.keywords import from_keywords
from hames.errors import HamesError, UsageError
from hames.journal.values import JsonObject
from hames.kernel.halts import Finish
from hames.kernel.scope import Scope
from hames.services import Services
from hames.tools.contract import BadArguments, describe_call
from hames.tools.python import Signature
from hames.typed_call import TypedCall, load_files

Function: TypeAlias = Callable[..., Awaitable[Any]]
P = ParamSpec("P", default=...)
R = TypeVar("R", default=Any)


class Concurrency(TypedDict):
    limit: int
    key: NotRequired[str]


class Rate(Concurrency):
    per: Duration


class Debounce(TypedDict):
    period: Duration
    key: NotRequired[str]


class PythonWorkflow(Generic[P, R]):
    """A decorated workflow function. Called with another workflow's context, it runs inline like any function."""

    def __init__(
        self,
        function: Callable[Concatenate[Context, P], Awaitable[R]],
        name: str | None,
        version: str | None,
        limits: Mapping[str, object] | None = None,
    ) -> None:
        if not inspect.iscoroutinefunction(function) or not inspect.signature(function).parameters:
            raise UsageError(
                f"a workflow is an async function that takes a hames.Context first, and {function!r} is not",
                code="bad_definition",
            )
        functools.update_wrapper(self, function)
        self.function: Function = function
        self.name = name or function.__name__
        self.version = version
        self.description = inspect.getdoc(function) or ""
        self.flow = from_keywords(FlowKeys, limits, f"workflow {self.name}") if limits else None

    def __call__(self, ctx: Context, *args: P.args, **kwargs: P.kwargs) -> Awaitable[R]:
        return self.function(ctx, *args, **kwargs)

    def with_args(self, *args: P.args, **kwargs: P.kwargs) -> TypedCall[R]:
        """A call of this workflow, whose result arrives as the function's return type."""
        return self.signature.typed_call(self, self.function, args, kwargs)

    # This is computed on first use, since an annotation may name a class that is defined later in the file.
    @functools.cached_property
    def signature(self) -> Signature:
        """The signature of the workflow's params, which are the function's parameters after the context."""
        whole = inspect.signature(self.function)
        first, *params = whole.parameters.values()
        if not _takes_context(self.function, first):
            message = f"the workflow {self.name} lacks its ctx: put `ctx: hames.Context` first, before `{first}`"
            raise UsageError(message, code="bad_definition")
        stand_in: Any = functools.wraps(self.function)(lambda: None)
        stand_in.__signature__ = whole.replace(parameters=params)
        stand_in.__annotations__ = {each.name: each.annotation for each in params if each.annotation is not each.empty}
        return Signature(stand_in)

    async def run(self, services: Services, scope: Scope, request: JsonObject) -> Finish:
        run, signature, params = scope.run, self.signature, request["params"]
        try:
            values = await load_files(params, run.read_file) if signature.takes_files else params
            keywords = signature.keywords(values, describe_call(run, self.name, params))
            return Finish(await self.function(Context(services, scope, signature.input_schema), **keywords))
        except Exception as error:
            is_bug = isinstance(error, BadArguments) or not isinstance(error, HamesError)
            if is_bug and not run.state.retries and scope.has_history():
                # The run once got further than this, so the code has changed. Fixing the code lets the run continue.
                scope.diverge(f"the code now fails before its recorded steps: {error!r}")
            raise


def _takes_context(function: Function, parameter: inspect.Parameter) -> bool:
    if parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD):
        return False
    holder = SimpleNamespace(__annotations__={"first": parameter.annotation})
    try:
        hint = get_type_hints(holder, getattr(inspect.unwrap(function), "__globals__", {}))["first"]
    except NameError:  # The annotation names something that is imported only for type checkers.
        return True
    return hint in (parameter.empty, Any, Context, Context | None) or get_origin(hint) is Context


@overload
def workflow(function: Callable[Concatenate[Context, P], Awaitable[R]], /) -> PythonWorkflow[P, R]: ...
@overload
def workflow(
    *,
    name: str | None = None,
    version: str | None = None,
    concurrency: int | Concurrency | None = None,
    rate: Rate | None = None,
    debounce: Debounce | None = None,
) -> Callable[[Callable[Concatenate[Context, P], Awaitable[R]]], PythonWorkflow[P, R]]: ...
def workflow(
    function: Function | None = None,
    /,
    *,
    name: str | None = None,
    version: str | None = None,
    concurrency: int | Concurrency | None = None,
    rate: Rate | None = None,
    debounce: Debounce | None = None,
) -> PythonWorkflow | Callable[[Function], PythonWorkflow]:
    """Make an async function a durable workflow. Its parameters after the context are the run's params."""
    given = {"concurrency": concurrency, "rate": rate, "debounce": debounce}
    limits = {key: value for key, value in given.items() if value is not None}
    if function is None:
        return lambda function: PythonWorkflow(function, name, version, limits)
    return PythonWorkflow(function, name, version, limits)
