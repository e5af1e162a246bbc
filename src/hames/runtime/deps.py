"""Dependencies: what a run's tools, hooks and workflows get from the application, such as a user's token."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass
from typing import Generic, TypeAlias

from typing_extensions import TypeVar

from hames.errors import UsageError
from hames.kernel.view import RunView


@dataclass(frozen=True, slots=True)
class RunInfo:
    """The run that dependencies are built for."""

    id: str
    name: str
    user: str
    tenant: str
    thread: str | None
    tags: Mapping[str, str]


BuildDeps: TypeAlias = Callable[[RunInfo], Awaitable[object] | AbstractAsyncContextManager[object]]
R_co = TypeVar("R_co", covariant=True, default=object)
R = TypeVar("R", bound=Awaitable[object] | AbstractAsyncContextManager[object])


class DepsFunction(Generic[R_co]):
    def __init__(self, function: Callable[[RunInfo], R_co]) -> None:
        inner = inspect.unwrap(function) if callable(function) else None
        if inspect.isasyncgenfunction(function) or inspect.isgeneratorfunction(inner):
            raise UsageError("a deps function that yields must be an @asynccontextmanager", code="bad_definition")
        try:
            inspect.signature(function).bind(None)
        except TypeError:
            message = f"deps must be an async function that takes one hames.RunInfo, and {function!r} is not"
            raise UsageError(message, code="bad_definition") from None
        functools.update_wrapper(self, function)
        self._function = function
        # A file that another file imports is executed twice, which gives two objects with the same origin.
        self.origin = (inner.__code__.co_filename, inner.__qualname__) if inspect.isfunction(inner) else inner

    def __call__(self, run: RunInfo) -> R_co:
        return self._function(run)

    async def open(self, run: RunView, cleanup: AsyncExitStack) -> object:
        record = run.record
        made = self(RunInfo(record.id, record.name, record.username, record.tenant, record.thread, record.tag_values))
        if inspect.isawaitable(made):
            return await made
        return await cleanup.enter_async_context(made) if isinstance(made, AbstractAsyncContextManager) else made


def deps(function: Callable[[RunInfo], R]) -> DepsFunction[R]:
    """Mark the project's function that builds a run's dependencies. It is called whenever a run is loaded.

    It is an async function, or an async context manager whose cleanup runs when the run ends or parks.
    """
    return DepsFunction(function)


class Absent:
    """Stands for the dependencies in a replay, which executes no step. A workflow may still name their parts."""

    def __getattr__(self, name: str) -> "Absent":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __getitem__(self, _: object) -> "Absent":
        return self

    def __call__(self, *_: object, **__: object) -> "Absent":
        return self
