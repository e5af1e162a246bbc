"""Python functions that run before and after tool calls."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from types import CodeType
from typing import Any, Literal, TypeAlias, overload

from hames.errors import UsageError

Function: TypeAlias = Callable[..., Any]


@dataclass(frozen=True, slots=True)
class Hook:
    when: Literal["before", "after"]
    tools: tuple[str, ...]  # Tool names or glob patterns.
    function: Function

    def __post_init__(self) -> None:
        if isinstance(self.function, Hook) or not all(isinstance(name, str) for name in self.tools):
            message = f'a hook has one decorator, with names or globs: @hames.{self.when}_tool("charge", "refund*")'
            raise UsageError(message, code="bad_definition")

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)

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
def before_tool(function: Function, /) -> Hook: ...
@overload
def before_tool(*tools: str) -> Callable[[Function], Hook]: ...
def before_tool(*tools: Any) -> Hook | Callable[[Function], Hook]:
    """Run `function(call)` before calls to these tools. It may return other arguments, or raise to refuse the call."""
    return _decorate("before", tools)


@overload
def after_tool(function: Function, /) -> Hook: ...
@overload
def after_tool(*tools: str) -> Callable[[Function], Hook]: ...
def after_tool(*tools: Any) -> Hook | Callable[[Function], Hook]:
    """Run `function(call, output)` after calls to these tools. It may return another output, or raise to fail."""
    return _decorate("after", tools)


def _decorate(when: Literal["before", "after"], tools: tuple[Any, ...]) -> Hook | Callable[[Function], Hook]:
    # A tool is callable too, and must not be mistaken for the hook's function.
    if len(tools) == 1 and callable(tools[0]) and not hasattr(tools[0], "spec"):
        return Hook(when, ("*",), tools[0])
    return lambda function: Hook(when, tools or ("*",), function)


def _code_of(function: Function) -> CodeType | None:
    return getattr(inspect.unwrap(function), "__code__", None)
