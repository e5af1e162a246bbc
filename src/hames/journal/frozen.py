"""JSON objects that nobody changes, so that what is worked out from one is worked out once.

Each turn of an agent sends its whole conversation again. With frozen messages, the turn counts, converts, encodes and
hashes only those that are new.
"""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar, TypeVarTuple

T = TypeVar("T")
Rest = TypeVarTuple("Rest")


class Frozen(dict[str, Any]):
    """It must hold plain JSON, and neither it nor anything inside it may be changed afterwards."""

    __slots__ = ("derived",)

    def __init__(self, fields: Mapping[str, Any]) -> None:
        super().__init__(fields)
        self.derived: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple[object, ...]:
        """A copy may be changed, so it is a plain dict."""
        return dict, (dict(self),)


def once_if_frozen(function: Callable[[Any, *Rest], T]) -> Callable[[Any, *Rest], T]:
    """Keep the result of a pure function on its first argument, if that is frozen. The others must be hashable."""

    @functools.wraps(function)
    def remembered(value: Any, *rest: *Rest) -> T:
        if type(value) is not Frozen:
            return function(value, *rest)
        key = (function, *rest) if rest else function
        try:
            result: T = value.derived[key]
        except KeyError:
            result = value.derived[key] = function(value, *rest)
        return result

    return remembered
