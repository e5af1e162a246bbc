"""Python functions that run before and after tool calls and an agent's model calls."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from types import CodeType
from typing import Any, Generic, Literal, ParamSpec, TypeAlias, cast, overload

from typing_extensions import TypeVar

from hames.errors import UsageError
from hames.journal.values import JsonObject
from hames.tools.contract import Deps_co, ToolCall

Function: TypeAlias = Callable[..., Any]
P = ParamSpec("P")
R = TypeVar("R")
F_co = TypeVar("F_co", bound=Function, covariant=True, default=Function)
Before = TypeVar("Before", bound=Callable[[ToolCall[Any]], object])
After = TypeVar("After", bound=Callable[[ToolCall[Any], Any], object])
BeforeModel = TypeVar("BeforeModel", bound="Callable[[ModelCall[Any]], object]")
AfterModel = TypeVar("AfterModel", bound="Callable[[ModelCall[Any], str], object]")
When: TypeAlias = Literal["before", "after", "before_model", "after_model"]


@dataclass(frozen=True)
class ModelCall(Generic[Deps_co]):
    """An agent's model call in progress. It is passed to model hooks."""

    agent: str
    messages: list[JsonObject]  # A copy of the request's messages. Each has a `role` and a `content`.
    is_summary: bool  # True if the call summarises the history, and is no step of the agent's own.
    run_id: str
    user: str
    tenant: str
    deps: Deps_co = field(default=cast(Deps_co, None), repr=False, compare=False)


@dataclass(frozen=True, slots=True)
class Hook(Generic[F_co]):
    when: When
    tools: tuple[str, ...]  # Names or glob patterns of tools or, for a model hook, of agents.
    function: F_co

    def __post_init__(self) -> None:
        if isinstance(self.function, Hook) or not all(isinstance(name, str) for name in self.tools):
            example = '("support")' if self.when.endswith("_model") else '_tool("charge", "refund*")'
            message = f"a hook has one decorator, with names or globs: @hames.{self.when}{example}"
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


@overload
def before_model(function: BeforeModel, /) -> Hook[BeforeModel]: ...
@overload
def before_model(*agents: str) -> Callable[[BeforeModel], Hook[BeforeModel]]: ...
def before_model(*agents: Any) -> Hook | Callable[[Any], Hook]:
    """Run `function(call)` before these agents' model calls. It may return other messages, or raise `ModelError`."""
    return _decorate("before_model", agents)


@overload
def after_model(function: AfterModel, /) -> Hook[AfterModel]: ...
@overload
def after_model(*agents: str) -> Callable[[AfterModel], Hook[AfterModel]]: ...
def after_model(*agents: Any) -> Hook | Callable[[Any], Hook]:
    """Run `function(call, text)` on these agents' replies before anyone sees them. It may return another text.

    Raising `ModelError` stops the agent or, with `retryable=True`, sends the error's message back to the model.
    """
    return _decorate("after_model", agents)


def _decorate(when: When, tools: tuple[Any, ...]) -> Hook | Callable[[Function], Hook]:
    # A tool is callable too, and must not be mistaken for the hook's function.
    if len(tools) == 1 and callable(tools[0]) and not hasattr(tools[0], "spec"):
        return Hook(when, ("*",), tools[0])
    return lambda function: Hook(when, tools or ("*",), function)


def _code_of(function: Function) -> CodeType | None:
    return getattr(inspect.unwrap(function), "__code__", None)
