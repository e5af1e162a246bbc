"""Lets a tool be any of Python's callables: a method, a `partial`, an object with `__call__`, or a generator."""

import collections.abc as abc
import copy
import dataclasses
import functools
import inspect
import io
import itertools
import re
import typing
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel

from hames.errors import UsageError
from hames.journal.values import File, is_plain_scalar
from hames.tools.contract import UnusableReply

MAX_YIELDED_ITEMS = 1_000_000
_STREAMS = (abc.Iterator, abc.Generator, abc.Iterable, abc.AsyncIterator, abc.AsyncGenerator, abc.AsyncIterable)


def as_function(target: Callable[..., Any]) -> Callable[..., Any]:
    """A function that calls `target`. Arguments that a `partial` has bound are hidden, and cannot be overridden."""
    if inspect.isroutine(target) or inspect.isclass(target):
        return target
    inner, bound = target, dict[str, Any]()
    while isinstance(inner, functools.partial):
        bound = inner.keywords | bound
        inner = inner.func
    is_object = not (inspect.isroutine(inner) or hasattr(inner, "__wrapped__"))
    described: Any = type(inner).__call__ if is_object else inner

    def call(*args: Any, **keywords: Any) -> Any:
        return target(*args, **(keywords | bound))

    async def call_async(*args: Any, **keywords: Any) -> Any:
        return await finished(call(*args, **keywords))

    is_async = inspect.iscoroutinefunction(described) or inspect.isasyncgenfunction(described)
    function: Any = functools.wraps(described, updated=())(call_async if is_async else call)
    if is_object:
        function.__name__ = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(inner).__name__).lower()
        function.__doc__ = described.__doc__ or type(inner).__doc__
    try:
        signature = inspect.signature(target)
    except ValueError:  # Its message shows the bound values, which may be secrets.
        message = f"the tool {function.__name__} is given arguments that it does not take"
        raise UsageError(message, code="bad_definition") from None
    function.__signature__ = signature.replace(
        parameters=[p for p in signature.parameters.values() if p.name not in bound]
    )
    return typing.cast(Callable[..., Any], function)


def needs_instance(function: Callable[..., Any]) -> bool:
    """Whether a function is a method that has not been bound."""
    if not inspect.isfunction(function):
        return False
    first = next(iter(inspect.signature(function).parameters.values()), None)
    return first is not None and (first.name == "self" or (first.name == "cls" and first.annotation is first.empty))


def listed_type(annotation: Any) -> Any:
    """A generator's result is the list of what it yields."""
    if (typing.get_origin(annotation) or annotation) in _STREAMS:
        return list[next(iter(typing.get_args(annotation)), Any)]  # type: ignore[misc]
    return annotation


def collected(result: object) -> object:
    """Run a generator to its end, so that its work is done inside the step."""
    if isinstance(result, abc.Iterator) and not isinstance(result, io.IOBase):
        return _within_limit(list(map(_as_it_is_now, itertools.islice(result, MAX_YIELDED_ITEMS + 1))))
    return result


async def finished(result: object) -> object:
    """Like `collected`, for what an async function returns."""
    if inspect.isawaitable(result):
        result = await result
    if not isinstance(result, abc.AsyncIterator):
        return collected(result)
    items: list[object] = []
    async for item in result:
        items.append(_as_it_is_now(item))
        _within_limit(items)
    return items


def without_undeclared(value: Any, declared: Any) -> Any:
    """Drop the fields that a subclass adds. `declared` is `value` as its return type dumps it.

    That dump cannot stand in for the value, since it has taken files apart.
    """
    if isinstance(value, File | type) or not (declared and isinstance(declared, dict | list | tuple)):
        return value  # A base class with no fields, such as `BaseModel`, says nothing of what may be sent.
    if isinstance(value, BaseModel):
        if type(value).model_dump is BaseModel.model_dump or not isinstance(declared, dict):
            return declared
        return {name: item for name, item in value.model_dump(by_alias=True).items() if name in declared}
    if isinstance(declared, dict) and dataclasses.is_dataclass(value):
        return {name: without_undeclared(getattr(value, name, item), item) for name, item in declared.items()}
    if isinstance(declared, dict) and isinstance(value, abc.Mapping):
        return {key: without_undeclared(item, declared.get(key)) for key, item in value.items()}
    if isinstance(value, list | tuple) and not isinstance(declared, dict) and len(value) == len(declared):
        return list(map(without_undeclared, value, declared))
    return value


def _as_it_is_now(item: object) -> object:
    """A generator may change an object after it has yielded it, as with a batch that it clears and fills again."""
    if is_plain_scalar(item):
        return item
    try:
        return copy.deepcopy(item)
    except (TypeError, copy.Error):  # It holds something like a connection, or is a view of a mapping.
        return {key: _as_it_is_now(each) for key, each in item.items()} if isinstance(item, abc.Mapping) else item


def _within_limit(items: list[object]) -> list[object]:
    if len(items) > MAX_YIELDED_ITEMS:
        raise UnusableReply(f"it yielded more than {MAX_YIELDED_ITEMS:,} items, which is the limit")
    return items
