"""`hames.RunHandle` and `hames.Thread`: one run and one conversation, here or behind a server."""

import logging
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Any, Generic, cast, get_args

from typing_extensions import TypeVar

from hames.api.events import Event, as_events
from hames.errors import UsageError
from hames.journal.values import File, JsonObject, is_file
from hames.runs.interface import Resolution, Runs, Started, ThreadMessage
from hames.typed_call import TypedCall

Result_co = TypeVar("Result_co", covariant=True, default=Any)

log = logging.getLogger("hames.runtime")


class RunHandle(Generic[Result_co]):
    """One run. A method that steers it returns once its request is on disk."""

    def __init__(
        self, runs: Callable[[], Runs], run: Started, call: TypedCall[Result_co] | None = None, *, is_new: bool = False
    ) -> None:
        self.id = run.id
        self._runs = runs
        self._run = run
        self._call = call
        self._is_new = is_new

    def __repr__(self) -> str:
        return f"RunHandle({self.id!r})"

    async def result(self) -> Result_co:
        """The output, however long the run waits. Raises `RunError` if it fails, is cancelled or is blocked.

        It has the declared type if the run was started from `with_args`, and is JSON otherwise.
        """
        output = await self._runs().output(self._run)
        return await self._call.result_from(output, self.read_file) if self._call else cast(Result_co, output)

    def events(self, after: int = 0) -> AsyncGenerator[Event]:
        """Journal events with a `seq` above `after`, and live output, until the run has ended or needs someone."""
        return as_events(self._runs().stream(self.id, after), with_missed_replies=self._is_new, is_resumed=after > 0)

    async def settled(self) -> JsonObject:
        """The run, once it has ended or needs someone."""
        return await self._runs().settled(self.id)

    async def show(self) -> JsonObject:
        """The run as it is now."""
        return await self._runs().show(self.id)

    async def signal(self, name: str, data: Any = None) -> None:
        """Send a signal. It is queued until the run waits for it."""
        await self._runs().signal(self.id, name, data)

    async def approve(
        self, wait: str | None = None, *, comment: str | None = None, args: Mapping[str, object] | None = None
    ) -> None:
        """`args` replace all of the tool call's arguments. The model is told of them, and of the `comment`."""
        await self._runs().approve(self.id, wait, True, comment, args)

    async def answer(self, text: str, *, wait: str | None = None) -> None:
        """Answer the question that the run's agent has asked."""
        await self._runs().answer(self.id, wait, text)

    async def reject(self, wait: str | None = None, *, comment: str | None = None) -> None:
        """Refuse an approval. `wait` may be left out if the run waits for only one."""
        await self._runs().approve(self.id, wait, False, comment)

    async def resolve(self, resolution: Resolution, output: Any = None, *, wait: str | None = None) -> None:
        """Say what became of an effect that is in doubt. With "done", `output` stands for its result."""
        if resolution not in get_args(Resolution):
            raise UsageError(f"a resolution is done, retry or fail, not {resolution!r}")
        for warning in await self._runs().resolve(self.id, wait, resolution, output):
            log.warning("%s", warning)

    async def cancel(self, *, force: bool = False) -> None:
        """Effects in flight get 10 s to end, so that they are not left in doubt. `force` does not wait."""
        await self._runs().cancel(self.id, force=force)

    async def retry(self) -> None:
        """Go on from the failed steps. A runtime advances the run from here, as if it had started it."""
        await self._runs().retry(self.id)

    async def files(self) -> dict[str, JsonObject]:
        """The workspace as this run has left it so far: for each path, a value that `read_file` takes."""
        return await self._runs().workspaces.of_run(self.id)

    async def read_file(self, file: JsonObject) -> File:
        """The bytes behind a file's value in the run's output or its `files()`."""
        if not is_file(file):
            raise UsageError(f"read_file takes a file's value, {{file, name, content_type, size}}, not {file!r:.200}")
        return File(await self._runs().download(file), file["name"], file["content_type"])


class Thread:
    """One conversation. It need not exist yet."""

    def __init__(self, runs: Callable[[], Runs], id: str) -> None:
        self.id = id
        self._runs = runs

    def __repr__(self) -> str:
        return f"Thread({self.id!r})"

    async def messages(self) -> list[ThreadMessage]:
        """What users and agents said, oldest first, with `index`, `role`, `content`, and `name` and `at` if known."""
        return await self._runs().threads.messages(self.id)

    async def append(self, messages: Sequence[Mapping[str, object]]) -> None:
        """Import history in the form of `messages()`, for the next turn to remember. It makes no run or model call."""
        await self._runs().threads.append(self.id, messages)

    async def search(self, text: str, limit: int = 10) -> list[ThreadMessage]:
        """The messages that an agent's recall would find for this text, best first."""
        return await self._runs().threads.search(self.id, text, limit)

    async def files(self) -> dict[str, JsonObject]:
        """The thread's workspace: for each path, the file's `name`, `content_type` and `size`."""
        return await self._runs().workspaces.of_thread(self.id)

    async def read_file(self, path: str) -> bytes:
        """The content of a file in the thread's workspace."""
        return await self._runs().workspaces.read(self.id, path)

    async def write_file(self, path: str, content: bytes | str) -> None:
        """Put a file into the workspace. An agent finds it when it next uses the workspace, even in mid-turn."""
        if not isinstance(content, bytes | str):
            raise UsageError(f"a file's content must be bytes or text, not {type(content).__name__}")
        data = content if isinstance(content, bytes) else content.encode(errors="replace")
        await self._runs().workspaces.write(self.id, path, data)

    async def delete_file(self, path: str) -> None:
        """Take a file out of the workspace. Earlier turns keep it until they are erased."""
        await self._runs().workspaces.write(self.id, path, None)

    async def delete(self) -> None:
        """Erase the thread and its runs. It raises if one of them has not finished."""
        await self._runs().threads.delete(self.id)
