"""`@hames.workflow`: an async function as a program."""

import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, overload

from hames.context import Context
from hames.errors import HamesError, UsageError
from hames.journal.values import Json, JsonObject
from hames.kernel.scope import Scope
from hames.services import Services
from hames.tools.contract import BadArguments, describe_call
from hames.tools.files import read_files
from hames.tools.signatures import Signature

Function = Callable[..., Awaitable[Any]]


class PythonWorkflow:
    """Calling it with another workflow's context runs it inline, as any function."""

    def __init__(self, function: Function, name: str | None, version: str | None) -> None:
        if not inspect.iscoroutinefunction(function) or not inspect.signature(function).parameters:
            raise UsageError(
                f"a workflow is an async function that takes a hames.Context first, and {function!r} is not",
                code="bad_definition",
            )
        functools.update_wrapper(self, function)
        self.function = function
        self.name = name or function.__name__
        self.version = version
        self.description = inspect.getdoc(function) or ""

    def __call__(self, ctx: Context, *args: Any, **kwargs: Any) -> Awaitable[Any]:
        result: Awaitable[Any] = self.function(ctx, *args, **kwargs)
        return result

    # Read on first use, since an annotation may name a class that is defined further down.
    @functools.cached_property
    def signature(self) -> Signature:
        """Of its params, which are the parameters after the context."""
        whole = inspect.signature(self.function)
        params = list(whole.parameters.values())[1:]
        described: Any = functools.wraps(self.function)(lambda: None)
        described.__signature__ = whole.replace(parameters=params)
        described.__annotations__ = {each.name: each.annotation for each in params if each.annotation is not each.empty}
        return Signature(described)

    async def run(self, services: Services, scope: Scope, params: JsonObject) -> Json:
        run, signature = scope.run, self.signature
        try:
            values = await read_files(scope, params) if signature.takes_files else params
            keywords = signature.keywords(values, describe_call(run, self.name, params))
            return await self.function(Context(services, scope), **keywords)
        except Exception as error:
            is_bug = isinstance(error, BadArguments) or not isinstance(error, HamesError)
            if is_bug and not run.state.retries and run.order.has_history_in(scope.path):
                # The run got further than this before, so the code has changed. Mending it lets the run go on.
                run.diverge(scope.path, f"the code now fails before its recorded steps: {error!r}")
            raise


@overload
def workflow(function: Function, /) -> PythonWorkflow: ...
@overload
def workflow(*, name: str | None = None, version: str | None = None) -> Callable[[Function], PythonWorkflow]: ...
def workflow(
    function: Function | None = None, /, *, name: str | None = None, version: str | None = None
) -> PythonWorkflow | Callable[[Function], PythonWorkflow]:
    """Make an async function a durable workflow. Its parameters after the context are the run's params."""
    if function is None:
        return lambda function: PythonWorkflow(function, name, version)
    return PythonWorkflow(function, name, version)
