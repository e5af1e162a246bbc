"""What a runtime, one of its end users and a client of a server have in common."""

from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypedDict, TypeVar, Unpack, overload

from hames.api.blocking import call_blocking
from hames.api.handles import RunHandle, Thread
from hames.api.retrieval import KnowledgeBase, UserMemory
from hames.context import warn_of_listed_message
from hames.definitions.flow import StartTime
from hames.errors import UsageError
from hames.journal.values import Json
from hames.kernel.scope import refuse_in_workflow_body
from hames.runs.interface import Runs, Started, Wanted
from hames.runtime.objects import PythonAgent
from hames.runtime.python_workflow import PythonWorkflow
from hames.tools.python import PythonTool
from hames.typed_call import TypedCall

T = TypeVar("T")
Target: TypeAlias = str | PythonWorkflow | PythonAgent


class ToolOptions(TypedDict, total=False):
    id: str | None  # The same id with the same request gives the same run.
    tags: Mapping[str, str] | None  # To find the run by.
    priority: int | None  # Of the runs that wait for a worker or a slot, those with a higher one go first.
    start_at: StartTime | None  # A time, or a delay. Until then the run is queued.


class StartOptions(ToolOptions, total=False):
    thread: str | None  # The conversation that the run is a turn of.


class StartRequest(NamedTuple):
    target: Target | PythonTool
    params: Mapping[str, Any] | None
    message: str | None
    options: StartOptions
    call: TypedCall[Any] | None


def request_for(
    target: object, params: Mapping[str, Any] | None, message: str | None, options: StartOptions
) -> StartRequest:
    refuse_in_workflow_body("Starting a run", "ctx.run, ctx.step, or await the other workflow with this ctx")
    call = target if isinstance(target, TypedCall) else None
    if call and (params is not None or message is not None):
        raise UsageError("a call from with_args already has its arguments, so it takes no params or message")
    if call:
        target, params, message = call.target, call.params, call.message
    if not isinstance(target, str | PythonWorkflow | PythonAgent) and not (call and isinstance(target, PythonTool)):
        hint = "; to call a tool, pass tool.with_args(...)" * isinstance(target, PythonTool)
        raise UsageError(f"{target!r} is not a name, a @hames.workflow function or a hames.Agent{hint}")
    warn_of_listed_message(message)
    return StartRequest(target, params, message, options, call)


class Session:
    """The runs and threads that one caller can reach."""

    @overload
    async def run(self, target: TypedCall[T], **options: Unpack[StartOptions]) -> T: ...
    @overload
    async def run(
        self,
        target: Target,
        params: Mapping[str, Any] | None = None,
        *,
        message: str | None = None,
        **options: Unpack[StartOptions],
    ) -> Json: ...
    async def run(
        self,
        target: Target | TypedCall[Any],
        params: Mapping[str, Any] | None = None,
        *,
        message: str | None = None,
        id: str | None = None,
        thread: str | None = None,
        tags: Mapping[str, str] | None = None,
        priority: int | None = None,
        start_at: StartTime | None = None,
    ) -> Json:
        """Start a run and give its output. An `id` that exists follows that run."""
        request = request_for(
            target, params, message, StartOptions(id=id, thread=thread, tags=tags, priority=priority, start_at=start_at)
        )
        return await RunHandle(self._runs, await self._start(request, is_awaited=True), request.call).result()

    @overload
    async def start(self, target: TypedCall[T], **options: Unpack[StartOptions]) -> RunHandle[T]: ...
    @overload
    async def start(
        self,
        target: Target,
        params: Mapping[str, Any] | None = None,
        *,
        message: str | None = None,
        **options: Unpack[StartOptions],
    ) -> RunHandle[Json]: ...
    async def start(
        self,
        target: Target | TypedCall[Any],
        params: Mapping[str, Any] | None = None,
        *,
        message: str | None = None,
        id: str | None = None,
        thread: str | None = None,
        tags: Mapping[str, str] | None = None,
        priority: int | None = None,
        start_at: StartTime | None = None,
    ) -> RunHandle[Json]:
        """As `run`, but return as soon as the run is on disk."""
        request = request_for(
            target, params, message, StartOptions(id=id, thread=thread, tags=tags, priority=priority, start_at=start_at)
        )
        return RunHandle(self._runs, await self._start(request, is_awaited=False), request.call, is_new=True)

    @overload
    def run_sync(self, target: TypedCall[T], **options: Unpack[StartOptions]) -> T: ...
    @overload
    def run_sync(
        self,
        target: Target,
        params: Mapping[str, Any] | None = None,
        *,
        message: str | None = None,
        **options: Unpack[StartOptions],
    ) -> Json: ...
    def run_sync(
        self,
        target: Target | TypedCall[Any],
        params: Mapping[str, Any] | None = None,
        *,
        message: str | None = None,
        id: str | None = None,
        thread: str | None = None,
        tags: Mapping[str, str] | None = None,
        priority: int | None = None,
        start_at: StartTime | None = None,
    ) -> Json:
        """As `run`, for code that is not async. It may be called from many threads."""
        run: Callable[..., Coroutine[Any, Any, Json]] = self.run
        return self._call_blocking(
            lambda: run(
                target, params, message=message, id=id, thread=thread, tags=tags, priority=priority, start_at=start_at
            )
        )

    async def find(self, id: str) -> RunHandle[Json]:
        """A handle on a stored run."""
        return RunHandle(self._runs, await self._runs().find(id))

    async def list(
        self,
        *,
        status: str | Sequence[str] | None = None,
        name: str | None = None,
        user: str | None = None,
        thread: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> AsyncIterator[RunHandle[Json]]:
        """The runs that fit every filter that is given, newest first."""
        statuses = [status] if isinstance(status, str) else status or ()
        async for run in self._runs().find_all(Wanted(statuses, name, user, thread, tags or {})):
            yield RunHandle(self._runs, run)

    def thread(self, id: str) -> Thread:
        """A conversation, which need not have begun."""
        return Thread(self._runs, id)

    async def threads(self, *, user: str | None = None) -> AsyncIterator[Thread]:
        """The conversations, in the order of their ids."""
        async for found in self._runs().threads.find_all(user):
            yield Thread(self._runs, found["id"])

    def knowledge(self, name: str) -> KnowledgeBase:
        """One of the project's `[knowledge]` folders, to index or search."""
        return KnowledgeBase(lambda: self._runs().retrieval, name)

    def memory(self, user: str) -> UserMemory:
        """What is remembered about a user."""
        return UserMemory(lambda: self._runs().retrieval, user)

    def _runs(self) -> Runs:
        raise NotImplementedError

    async def _start(self, request: StartRequest, *, is_awaited: bool) -> Started:
        """`is_awaited` says that the caller waits for the output at once, and so reads no events."""
        raise NotImplementedError

    def _call_blocking(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        return call_blocking(work)


def for_a_tool(options: StartOptions) -> ToolOptions:
    """A direct call of a tool is no turn of a thread."""
    return ToolOptions(
        id=options["id"], tags=options["tags"], priority=options["priority"], start_at=options["start_at"]
    )


def checked_roles(roles: Sequence[str]) -> tuple[str, ...]:
    if isinstance(roles, str):
        raise UsageError(f"roles must be a list, such as [{roles!r}]")
    return tuple(roles or ())
