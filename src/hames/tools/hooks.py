"""Python functions that run before and after tool calls."""

from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal, TypeAlias, overload

Function: TypeAlias = Callable[..., Any]


@dataclass(frozen=True, slots=True)
class Hook:
    when: Literal["before", "after"]
    tools: str  # a name or a glob
    function: Function

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)

    def applies(self, when: str, tool: str) -> bool:
        return when == self.when and fnmatchcase(tool, self.tools)


@overload
def before_tool(tools: Function, /) -> Hook: ...
@overload
def before_tool(tools: str = "*", /) -> Callable[[Function], Hook]: ...
def before_tool(tools: str | Function = "*", /) -> Hook | Callable[[Function], Hook]:
    """Run `function(call)` before calls to these tools. It may return other arguments, or raise to refuse the call."""
    return _decorate("before", tools)


@overload
def after_tool(tools: Function, /) -> Hook: ...
@overload
def after_tool(tools: str = "*", /) -> Callable[[Function], Hook]: ...
def after_tool(tools: str | Function = "*", /) -> Hook | Callable[[Function], Hook]:
    """Run `function(call, output)` after calls to these tools. It may return another output, or raise to fail."""
    return _decorate("after", tools)


def _decorate(when: Literal["before", "after"], tools: str | Function) -> Hook | Callable[[Function], Hook]:
    if isinstance(tools, str):
        return lambda function: Hook(when, tools, function)
    return Hook(when, "*", tools)
