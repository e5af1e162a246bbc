"""Python functions that run before and after tool calls."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from types import CodeType
from typing import Any, Generic, Literal, ParamSpec, TypeAlias, overload

from typing_extensions import TypeVar

from hames.errors import UsageError
from hames.tools.contract import ToolCall

Function: TypeAlias = Callable[..., Any]
P = ParamSpec("P")
R = TypeVar("R")
F_co = TypeVar("F_co", bound=Function, covariant=True, default=Function)
Before = TypeVar("Before", bound=Callable[[ToolCall[Any]], object])
After = TypeVar("After", bound=Callable[[ToolCall[Any], Any], object])


@dataclass(frozen=True, slots=True)
class Hook(Generic[F_co]):
    when: Literal["before", "after"]
    tools: tuple[str, ...]  # Tool names or glob patterns.
    function: F_co

    def __post_init__(self) -> None:
        if isinstance(self.function, Hook) or not all(isinstance(name, str) for name in self.tools):
            message = f'a hook has one decorator, with names or globs: @hames.{self.when}_tool("charge", "refund*")'
            raise UsageError(message, code="bad_definition")

    def __call__(self: "Hook[Callable[P, R]]", *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def applies(self, when: str, tool: str) -> bool:
        return when == self.when and any(fnmatchcase(tool, pattern) for pattern in self.tools)

    def repeats(self, other: "Hook") -> bool:
        """Whether this is the same hook as `other`, perhaps loaded a second time.

        A file that another file imports is executed twice, which gives equal code in separate code objects. Hooks made
        by one factory share a single code object, and are different hooks.
        """
        mine, theirs = _code_of(self.function), _code_of(other.function)
        is_twin = mine and theirs and mine is not theirs and mine == theirs and mine.co_filename == theirs.co_filename
        return (self.when, self.tools) == (other.when, other.tools) and bool(is_twin or self.function == other.function)


@overload
def before_tool(function: Before, /) -> Hook[Before]: ...
@overload
def before_tool(*tools: str) -> Callable[[Before], Hook[Before]]: ...
def before_tool(*tools: Any) -> Hook | Callable[[Any], Hook]:
    """Run `function(call)` before calls to these tools. It may return other arguments, or raise to refuse the call."""
    return _decorate("before", tools)


@overload
def after_tool(function: After, /) -> Hook[After]: ...
@overload
def after_tool(*tools: str) -> Callable[[After], Hook[After]]: ...
def after_tool(*tools: Any) -> Hook | Callable[[Any], Hook]:
    """Run `function(call, output)` after calls to these tools. It may return another output, or raise to fail."""
    return _decorate("after", tools)


def _decorate(when: Literal["before", "after"], tools: tuple[Any, ...]) -> Hook | Callable[[Function], Hook]:
    # A tool is callable too, and must not be mistaken for the hook's function.
    if len(tools) == 1 and callable(tools[0]) and not hasattr(tools[0], "spec"):
        return Hook(when, ("*",), tools[0])
    return lambda function: Hook(when, tools or ("*",), function)


def _code_of(function: Function) -> CodeType | None:
    return getattr(inspect.unwrap(function), "__code__", None)
