"""Tools written as Python functions."""

import functools
import inspect
import uuid
from collections.abc import Callable
from typing import Any, overload

from hames.definitions.keywords import from_keywords
from hames.definitions.tools import NamedTool, Schemas
from hames.errors import ToolError, UsageError
from hames.journal.values import JsonObject
from hames.kernel.steps import Attempt
from hames.kernel.workflow_body import refuse_in_workflow_body
from hames.tools.contract import Transport, describe_call, preparing_to_send
from hames.tools.files import read_files
from hames.tools.hooks import Function
from hames.tools.signatures import Signature


class PythonTool:
    """A function with a tool's contract. Outside a workflow, calling it calls the function, past the gate."""

    def __init__(self, function: Function, options: JsonObject) -> None:
        if not callable(function):
            message = f"@hames.tool goes on a function, and takes keywords such as name=; it was given {function!r}"
            raise UsageError(message, code="bad_definition")
        functools.update_wrapper(self, function)
        self.function = function
        defaults = {"name": getattr(function, "__name__", None), "description": inspect.getdoc(function) or ""}
        self._declared = from_keywords(NamedTool, defaults | options, f"tool {defaults['name']}")
        if self._declared.env and not self._declared.sandbox:
            raise UsageError(f"tool {self._declared.name}: env goes with sandbox=True", code="bad_definition")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        refuse_in_workflow_body(f"Calling the tool {self._declared.name}", "ctx.tool")
        return self.function(*args, **kwargs)

    # Read on first use, since an annotation may name a class that is defined further down.
    @functools.cached_property
    def signature(self) -> Signature:
        return Signature(self.function)

    @functools.cached_property
    def spec(self) -> NamedTool:
        declared = self._declared.schemas
        schemas = Schemas(input=declared.input or self.signature.input_schema, output=declared.output)
        return self._declared.model_copy(update={"schemas": schemas})

    @functools.cached_property
    def identity(self) -> str | None:
        """Tells apart tools of one name that may hold state of their own, such as closures over users' tokens."""
        function = inspect.unwrap(self.function)
        return None if inspect.isfunction(function) and not function.__closure__ else uuid.uuid4().hex

    @property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.function)


@overload
def tool(function: Function, /, **options: Any) -> PythonTool: ...
@overload
def tool(**options: Any) -> Callable[[Function], PythonTool]: ...
def tool(function: Function | None = None, /, **options: Any) -> PythonTool | Callable[[Function], PythonTool]:
    """Make a function a tool. The options are the keys of a tool's file, such as `effect` and `permission`.

    Its name, docstring and annotations give the tool's name, description and schemas.
    """
    if function is None:
        return lambda function: PythonTool(function, options)
    return PythonTool(function, options)


def in_process(python: PythonTool, busy: set[object], max_threads: int) -> Transport:
    """`busy` has a token for each thread that is inside a tool of this name."""
    signature, name = python.signature, python.spec.name

    def counted(keywords: dict[str, Any]) -> object:
        busy.add(token := object())
        try:
            return python.function(**keywords)
        finally:
            busy.discard(token)

    async def send(attempt: Attempt, args: JsonObject) -> object:
        with preparing_to_send():
            call = describe_call(attempt.scope.run, name, args)
            values = await read_files(attempt.scope, args) if signature.takes_files else call.args
            keywords = signature.keywords(values, call)
        if python.is_async:
            return signature.check_result(await attempt.call(python.function, **keywords))
        # A thread outlives its call's timeout, so the cap on calls alone would let a hung tool take every thread.
        if len(busy) >= max_threads:
            raise ToolError(f"all {max_threads} threads of {name} are stuck in earlier calls", code="tool_busy")
        return signature.check_result(await attempt.call(counted, keywords))

    return send
