"""What a front door may ask of runs, whether they are in a store here or behind a server.

A run is its JSON, as over HTTP. Failures are `HamesError`s.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NotRequired, Protocol, TypeAlias, TypedDict

from hames.definitions.flow import StartTime
from hames.errors import Conflict
from hames.journal.events import ENDED, PARKED, JournalEvent
from hames.journal.summary import needs_answer
from hames.journal.values import Json, JsonObject

if TYPE_CHECKING:
    from hames.runs.retrieval import Retrieving

Resolution: TypeAlias = Literal["done", "retry", "fail"]
Tags: TypeAlias = Mapping[str, str]

AT_REST = "at_rest"  # The kind of the last server-sent event of a stream that was asked to end at rest.
STATUSES = ("queued", "running", *PARKED, *ENDED)
# How long a wait for an output gives other processes to take a run whose code this one lacks.
NO_WORKER_AFTER_S = 5.0

# The ids of the waits that keep a queued run from starting.
THREAD_IN_DOUBT, NO_CODE = "thread", "code"


class LiveEvent(TypedDict):
    """Output of a step under way, such as a token. It is not journaled, so a follower may miss some."""

    kind: str
    path: str
    text: NotRequired[str]
    name: NotRequired[str]  # The tool of a `tool_call`.


RunEvent: TypeAlias = JournalEvent | LiveEvent


class Started(Protocol):
    @property
    def id(self) -> str: ...

    @property
    def name(self) -> str: ...


@dataclass(frozen=True, slots=True)
class Wanted:
    """Which runs to find. A run must fit every field that is given, and any one of the statuses."""

    statuses: Sequence[str] = ()
    name: str | None = None
    user: str | None = None
    thread: str | None = None
    tags: Tags = field(default_factory=dict)


class ThreadMessage(TypedDict):
    index: int  # Its position among the thread's messages, from 0.
    role: Literal["user", "assistant"]
    content: str
    name: NotRequired[str]
    at: NotRequired[str]


class ThreadInfo(TypedDict):
    id: str
    user: str


class Threads(Protocol):
    """A thread that does not exist reads as empty. One that the caller may not see is `NotFound`."""

    def find_all(self, user: str | None = None) -> AsyncIterator[ThreadInfo]:
        """In the order of their ids."""

    async def messages(self, id: str) -> list[ThreadMessage]: ...

    async def append(self, id: str, messages: Sequence[Mapping[str, object]]) -> None:
        """Import history. The thread's next turn remembers it."""

    async def search(self, id: str, text: str, limit: int) -> list[ThreadMessage]:
        """The best matches come first."""

    async def delete(self, id: str) -> None:
        """Erase the thread and its runs, all of which must have finished."""


class Workspaces(Protocol):
    """A workspace is given as its files' values, by their paths. One that was never used is empty."""

    async def of_run(self, id: str) -> dict[str, JsonObject]: ...

    async def of_thread(self, id: str) -> dict[str, JsonObject]: ...

    async def read(self, thread: str, path: str) -> bytes: ...

    async def write(self, thread: str, path: str, data: bytes | None) -> None:
        """None deletes the file."""


class Runs(Protocol):
    @property
    def workspaces(self) -> Workspaces: ...

    @property
    def threads(self) -> Threads: ...

    @property
    def retrieval(self) -> "Retrieving": ...

    async def params_schema(self, name: str) -> JsonObject | None:
        """That of a workflow or an agent."""

    async def start(
        self,
        name: str,
        params: Mapping[str, object] | None = None,
        /,
        *,
        message: str | None = None,
        id: str | None = None,
        thread: str | None = None,
        tags: Tags | None = None,
        priority: int | None = None,
        start_at: StartTime | None = None,
        detach: bool = False,
    ) -> Started:
        """`params` may hold `File`s. With `detach`, this process does not begin the run."""

    async def tools(self) -> list[JsonObject]:
        """Every version of every tool, with its state."""

    async def tool_schema(self, name: str) -> JsonObject:
        """The input schema of `name` or `name@version`."""

    async def call_tool(
        self,
        name: str,
        args: Mapping[str, object],
        /,
        *,
        id: str | None = None,
        tags: Tags | None = None,
        priority: int | None = None,
        start_at: StartTime | None = None,
    ) -> Started:
        """Start one call, as a run. `args` may hold `File`s."""

    async def follow(self, id: str, on_event: Callable[[JournalEvent], None]) -> JsonObject:
        """Hand over each event from the first, until the run is at rest. Large fields may be absent."""

    async def show(self, id: str) -> JsonObject: ...

    async def newest(
        self,
        limit: int,
        *,
        statuses: Sequence[str] = (),
        name: str | None = None,
        thread: str | None = None,
        user: str | None = None,
        tags: Tags | None = None,
    ) -> list[JsonObject]: ...

    def find_all(self, wanted: Wanted) -> AsyncIterator[Started]:
        """Every run that fits, newest first. They are fetched a page at a time."""

    async def find(self, id: str) -> Started: ...

    async def output(self, run: Started) -> Json:
        """Wait for a run's output, however long it is parked. Raises `RunError` if it will give none."""

    async def settled(self, id: str) -> JsonObject:
        """The run, once it is at rest."""

    def stream(self, id: str, after_seq: int = -1) -> AsyncGenerator[RunEvent]:
        """The journal's later events, whole, and live output among them, until the run is at rest."""

    async def events(self, id: str) -> list[JournalEvent]: ...

    async def signal(self, id: str, name: str, data: Json = None) -> None:
        """A signal that no wait is open for is queued."""

    async def approve(
        self, id: str, wait: str | None, approved: bool, comment: str | None = None, args: Json = None
    ) -> None:
        """`wait` is an id or a path, and may be None if only one is open. The same goes for `answer` and `resolve`.

        `args` replace the arguments of the tool call that is approved.
        """

    async def answer(self, id: str, wait: str | None, text: str) -> None: ...

    async def resolve(self, id: str, wait: str | None, resolution: Resolution, output: Json = None) -> list[str]:
        """Returns a warning if the answer does less than its name suggests."""

    async def cancel(self, id: str, *, force: bool = False) -> None:
        """Effects in flight get some seconds to end, so that they are not left in doubt. `force` does not wait."""

    async def retry(self, id: str) -> None: ...

    async def fork(self, id: str, asked: JsonObject) -> Started:
        """`asked` has the fields of a `ForkRequest`."""

    async def download(self, file: JsonObject) -> bytes:
        """The contents of a file value."""


def is_at_rest(run: JsonObject, earlier_turn: JsonObject | None = None) -> bool:
    """Whether following a run is pointless: it has ended, or it or the turn that it is queued behind needs someone.

    A timer needs nobody, so a follower sits through it.
    """
    return run["status"] in ENDED or needs_someone(run) or (earlier_turn is not None and needs_someone(earlier_turn))


def awaits_a_stuck_child(waits: list[JsonObject]) -> bool:
    """Whether a run is as good as blocked: it waits only for children, and one of them is blocked."""
    return all(wait["kind"] == "child" for wait in waits) and any(wait.get("is_stuck") for wait in waits)


def needs_someone(run: JsonObject) -> bool:
    if run["status"] == "queued":  # It may still list the waits that were just answered.
        return any(wait["id"] in (THREAD_IN_DOUBT, NO_CODE) for wait in run["waits"])
    return run["status"] in PARKED and needs_answer(run["waits"])


def pick_wait(run_id: str, open_waits: list[JsonObject], kinds: tuple[str, ...], wait: str | None) -> JsonObject:
    """The wait of these kinds with this id or path, or else the only one."""
    candidates = [each for each in open_waits if each["kind"] in kinds]
    matches = [each for each in candidates if wait in (None, each["id"], each["path"])]
    if len(matches) == 1:
        return matches[0]
    what = kinds[0] if len(kinds) == 1 else "blocking wait"
    problem = f"several open {what}s; name one" if matches else f"no open {what} {wait or ''}".rstrip()
    listed = ", ".join(f"{each['id']} ({each['path']})" for each in candidates)
    raise Conflict(f"run {run_id} has {problem}" + (f". Open: {listed}" if listed else ""))
