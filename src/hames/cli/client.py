"""All that the run commands need, whether the runs are in the project's store or behind a server."""

from collections.abc import Callable, Sequence
from typing import Literal, Protocol, TypeAlias

from hames.journal.values import Json, JsonObject

Resolution: TypeAlias = Literal["done", "retry", "fail"]


class Client(Protocol):
    """A run is its JSON, and an event is `{seq, kind, path, at, data}`, as over HTTP. Failures are `HamesError`s."""

    async def params_schema(self, name: str) -> JsonObject | None:
        """Of a workflow or an agent."""

    async def start(
        self, name: str, params: JsonObject, *, message: str | None, id: str | None, thread: str | None, detach: bool
    ) -> JsonObject:
        """`params` may hold `File`s, at its top level or in a list there."""

    async def tools(self) -> list[JsonObject]:
        """Every version of every tool, with its state."""

    async def tool_schema(self, name: str) -> JsonObject:
        """The input schema of `name` or `name@version`."""

    async def call_tool(self, name: str, args: JsonObject, *, id: str | None) -> JsonObject:
        """Start one call, as a run. `args` may hold `File`s, as `params` may."""

    async def follow(self, id: str, on_event: Callable[[JsonObject], None]) -> JsonObject:
        """Hand over each event from the first, until the run has ended or needs someone. Large fields may be absent."""

    async def run(self, id: str) -> JsonObject: ...

    async def runs(
        self, limit: int, *, statuses: Sequence[str], name: str | None, thread: str | None, user: str | None = None
    ) -> list[JsonObject]:
        """Newest first."""

    async def events(self, id: str) -> list[JsonObject]: ...

    async def signal(self, id: str, name: str, data: Json) -> None: ...

    async def approve(self, id: str, wait: str | None, approved: bool, comment: str | None) -> None:
        """`wait` is an id or a path, and may be None if only one is open. So too for `resolve`."""

    async def resolve(self, id: str, wait: str | None, resolution: Resolution, output: Json) -> list[str]:
        """Returns any warnings."""

    async def cancel(self, id: str, *, force: bool = False) -> None: ...

    async def retry(self, id: str) -> None: ...

    async def fork(self, id: str, asked: JsonObject) -> JsonObject:
        """`asked` is as the body over HTTP. Gives the new run."""

    async def download(self, file: JsonObject) -> bytes:
        """The contents of a file value."""
