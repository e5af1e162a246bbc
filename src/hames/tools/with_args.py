"""The static types of a tool's `with_args`.

The runtime fills a tool's `ToolCall` parameter, so `with_args` must leave it out. Python's typing can drop a first
parameter. A last one takes an overload for each number of parameters before it, and all that for async and sync tools.
"""

from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, TypeAlias, TypeVar, overload

from hames.journal.values import JsonObject
from hames.tools.contract import ToolCall
from hames.typed_call import TypedCall

P = ParamSpec("P")
A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
R = TypeVar("R")
F_co = TypeVar("F_co", covariant=True)
Call: TypeAlias = ToolCall[Any]
Async: TypeAlias = Coroutine[Any, Any, R]


class WithArgs(Generic[F_co]):
    @overload
    def with_args(
        self: "WithArgs[Callable[Concatenate[Call, P], Async[R]]]", /, *args: P.args, **kwargs: P.kwargs
    ) -> TypedCall[R]: ...
    @overload
    def with_args(self: "WithArgs[Callable[P, Async[R]]]", /, *args: P.args, **kwargs: P.kwargs) -> TypedCall[R]: ...
    @overload
    def with_args(self: "WithArgs[Callable[[A, Call], Async[R]]]", a: A = ..., /, **named: A) -> TypedCall[R]: ...
    @overload
    def with_args(
        self: "WithArgs[Callable[[A, B, Call], Async[R]]]", a: A = ..., b: B = ..., /, **named: A | B
    ) -> TypedCall[R]: ...
    @overload
    def with_args(
        self: "WithArgs[Callable[[A, B, C, Call], Async[R]]]", a: A = ..., b: B = ..., c: C = ..., /, **named: A | B | C
    ) -> TypedCall[R]: ...
    @overload
    def with_args(
        self: "WithArgs[Callable[Concatenate[Call, P], R]]", /, *args: P.args, **kwargs: P.kwargs
    ) -> TypedCall[R]: ...
    @overload
    def with_args(self: "WithArgs[Callable[P, R]]", /, *args: P.args, **kwargs: P.kwargs) -> TypedCall[R]: ...
    @overload
    def with_args(self: "WithArgs[Callable[[A, Call], R]]", a: A = ..., /, **named: A) -> TypedCall[R]: ...
    @overload
    def with_args(
        self: "WithArgs[Callable[[A, B, Call], R]]", a: A = ..., b: B = ..., /, **named: A | B
    ) -> TypedCall[R]: ...
    @overload
    def with_args(
        self: "WithArgs[Callable[[A, B, C, Call], R]]", a: A = ..., b: B = ..., c: C = ..., /, **named: A | B | C
    ) -> TypedCall[R]: ...
    def with_args(self, /, *args: Any, **kwargs: Any) -> TypedCall[Any]:
        """A call of this tool through the gate, whose result arrives as the function's return type."""
        return self._typed_call(args, kwargs)

    def _typed_call(self, args: Sequence[object], kwargs: JsonObject) -> TypedCall[Any]:
        raise NotImplementedError
