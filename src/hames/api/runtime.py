"""`hames.Runtime`: durable runs from inside a Python program."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Mapping, MutableMapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar, Unpack, overload

from hames.api.blocking import call_blocking
from hames.api.engines import EnginePerLoop
from hames.api.handles import RunHandle, Thread
from hames.api.model import Model
from hames.api.session import Session, StartOptions, StartRequest, Target, checked_roles, for_a_tool
from hames.clock import Clock
from hames.definitions.flow import StartTime
from hames.errors import UsageError
from hames.extras import needs_extra
from hames.journal.values import Json, require_label
from hames.runs import minted
from hames.runs.caller import LOCAL, Caller, end_user, local_caller
from hames.runs.following import follow_until
from hames.runs.interface import Resolution
from hames.runs.service import RunService
from hames.runtime.catalog import from_agent_object, from_function
from hames.runtime.deps import BuildDeps, DepsFunction
from hames.runtime.engine import Engine
from hames.runtime.objects import PythonAgent
from hames.runtime.python_workflow import PythonWorkflow
from hames.store.records import RunRecord
from hames.tools.hooks import Hook
from hames.tools.python import PythonTool
from hames.typed_call import TypedCall

if TYPE_CHECKING:
    from hames.evals.results import EvalReport
    from hames.evals.scoring import Scorer
    from hames.server.mount import Mounted

T = TypeVar("T")
_Message: TypeAlias = MutableMapping[str, Any]
AsgiApp: TypeAlias = Callable[
    [_Message, Callable[[], Awaitable[_Message]], Callable[[_Message], Awaitable[None]]], Awaitable[None]
]

log = logging.getLogger("hames.runtime")


class TrustedOptions(StartOptions, total=False):
    user: str | None  # Whose run it is.
    roles: Sequence[str] | None  # The run has these roles' permissions. Without any given, it has all.


class Runtime(Session):
    """A project, opened inside this program. Its own methods are trusted; `acting_as` gives those of an end user."""

    def __init__(
        self,
        project: str | Path = ".",
        *,
        include: Iterable[object] = (),
        models: Mapping[str, Model] | None = None,
        store: str | None = None,
        clock: Clock | None = None,
        worker: bool = False,
        deps: BuildDeps | None = None,
    ) -> None:
        """
        Args:
            project: The project's folder. An empty one will do.
            include: Workflows, agents, tools and hooks that are defined outside the project's folders.
            models: `Model` objects that replace entries of hames.toml.
            store: A URL that replaces the one in hames.toml.
            clock: A clock for tests.
            worker: Advance every run in the store. Otherwise it advances the runs that it starts, retries or follows.
            deps: Builds a run's dependencies whenever the run is loaded. It replaces the project's `@hames.deps`.
        """
        objects = list(include)
        for each in objects:
            if not isinstance(each, PythonWorkflow | PythonAgent | PythonTool | Hook | DepsFunction):
                raise UsageError(f"include takes workflows, agents, tools and hooks; {each!r} lacks its decorator")
        for name, model in (models or {}).items():
            if not isinstance(model, Model):
                raise UsageError(f"models[{name!r}] must be a hames.Model, not a {type(model).__name__}")
        if deps is not None:
            objects.append(deps if isinstance(deps, DepsFunction) else DepsFunction(deps))
        new_engine = partial(Engine, Path(project).resolve(), store=store, clock=clock, models=models, objects=objects)
        new_engine()  # A missing folder or a broken hames.toml is reported here, where it was named.
        self._open_engine = partial(_open, new_engine, takes_all=worker)
        self._for_sync_calls = EnginePerLoop(self._open_engine)
        self._engine: Engine | None = None
        self._opened = contextlib.AsyncExitStack()
        self._opened_in_process = 0
        self._mounts: list[Mounted] = []

    async def __aenter__(self) -> Self:
        if self._engine and self._opened_in_process == os.getpid():
            raise UsageError("the runtime is open already")
        self._engine = await self._opened.enter_async_context(self._open_engine())
        self._opened_in_process = os.getpid()
        if self._mounts:
            self._engine.worker.take_all_runs()
        return self

    async def __aexit__(self, *_: object) -> None:
        """Steps in flight get time to finish. Unfinished runs stay in the store, for any worker to go on with."""
        self._engine = None
        for mounted in self._mounts:
            mounted.close()
        await self._opened.aclose()

    def acting_as(self, user: str, roles: Sequence[str] = (), tenant: str = "default") -> Session:
        """A runtime's methods for one end user, under the rules that the server has for a key with these roles."""
        user, tenant, given = (
            require_label(user, "a user's name"),
            require_label(tenant, "a tenant"),
            checked_roles(roles),
        )
        return _EndUser(self, user, given, tenant)

    async def mint_key(
        self, user: str, roles: Sequence[str], tenant: str = "default", *, expires_in: float = minted.DEFAULT_LIFE_S
    ) -> str:
        """A key with which one end user's page may call `asgi()` or a server of this store, for so many seconds."""
        user, by = require_label(user, "a user's name"), Caller(tenant=require_label(tenant, "a tenant"))
        return str((await minted.mint_key(self._current_engine(), by, user, checked_roles(roles), expires_in))["key"])

    def asgi(self) -> AsgiApp:
        """The HTTP API and the console, to mount under any prefix. The runtime then advances every run in the store."""
        with needs_extra("server", "runtime.asgi()"):
            from hames.server.mount import Mounted
        mounted = Mounted(lambda: self._engine)
        self._mounts.append(mounted)
        if self._engine:
            self._engine.worker.take_all_runs()
        return mounted

    @overload
    async def run(self, target: TypedCall[T], **options: Unpack[TrustedOptions]) -> T: ...
    @overload
    async def run(
        self,
        target: Target,
        params: Mapping[str, Any] | None = None,
        *,
        message: str | None = None,
        **options: Unpack[TrustedOptions],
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
        user: str | None = None,
        roles: Sequence[str] | None = None,
    ) -> Json:
        """Start a run and give its output. An `id` that exists follows that run, and takes it over if need be."""
        run: Callable[..., Awaitable[Json]] = self._trusted(user, roles).run
        return await run(
            target, params, message=message, id=id, thread=thread, tags=tags, priority=priority, start_at=start_at
        )

    @overload
    async def start(self, target: TypedCall[T], **options: Unpack[TrustedOptions]) -> RunHandle[T]: ...
    @overload
    async def start(
        self,
        target: Target,
        params: Mapping[str, Any] | None = None,
        *,
        message: str | None = None,
        **options: Unpack[TrustedOptions],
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
        user: str | None = None,
        roles: Sequence[str] | None = None,
    ) -> RunHandle[Json]:
        """As `run`, but return as soon as the run is on disk."""
        start: Callable[..., Awaitable[RunHandle[Json]]] = self._trusted(user, roles).start
        return await start(
            target, params, message=message, id=id, thread=thread, tags=tags, priority=priority, start_at=start_at
        )

    @overload
    def run_sync(self, target: TypedCall[T], **options: Unpack[TrustedOptions]) -> T: ...
    @overload
    def run_sync(
        self,
        target: Target,
        params: Mapping[str, Any] | None = None,
        *,
        message: str | None = None,
        **options: Unpack[TrustedOptions],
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
        user: str | None = None,
        roles: Sequence[str] | None = None,
    ) -> Json:
        """As `run`, for code that is not async. A runtime that is not open opens itself, and stays open."""
        run_sync: Callable[..., Json] = self._trusted(user, roles).run_sync
        return run_sync(
            target, params, message=message, id=id, thread=thread, tags=tags, priority=priority, start_at=start_at
        )

    async def find(self, id: str, *, user: str | None = None) -> RunHandle[Json]:
        """A handle on any run of the store. Its answers are recorded as `user`'s."""
        return await self._trusted(user).find(id)

    def thread(self, id: str, *, user: str | None = None) -> Thread:
        """A conversation. If it is new, `append` makes it `user`'s."""
        return self._trusted(user).thread(id)

    async def evaluate(
        self,
        name: str,
        dataset: str | Path | Sequence[Mapping[str, object]],
        *,
        versions: Sequence[str] = (),
        models: Sequence[str] = (),
        expect: Sequence[str] = (),
        scorers: "Sequence[str | Scorer]" = (),
        judge: str | None = None,
        judge_model: str | None = None,
        repeats: int = 1,
        concurrency: int = 4,
        effects: bool = False,
        resume: bool = False,
        junit: str | Path | None = None,
    ) -> "EvalReport":
        """Score a workflow or an agent on a file of cases, or a list of them, as `hames eval` does.

        It resumes an interrupted eval only if told to, since it cannot see whether included objects have changed.
        """
        from hames.runs.evaluation import EvalPlan, evaluate  # Few programs run evals.

        file, items = (str(dataset), None) if isinstance(dataset, str | Path) else ("a list", list(dataset))
        versions, models, expect = ([each] if isinstance(each, str) else each for each in (versions, models, expect))
        scorers = [scorers] if isinstance(scorers, str) or callable(scorers) else scorers
        plan = EvalPlan(name, file, versions, models, repeats, effects, expect, scorers, judge, judge_model)
        engine, report = self._current_engine(), Path(junit) if junit else None
        return await evaluate(engine, plan, LOCAL, items=items, concurrency=concurrency, fresh=not resume, junit=report)

    def _trusted(self, user: str | None, roles: Sequence[str] | None = None) -> Session:
        return _Trusted(self, user, roles)

    def _runs(self) -> RunService:
        return _EmbeddedRuns(self._current_engine())

    def _current_engine(self) -> Engine:
        engine = self._engine if self._opened_in_process == os.getpid() else None
        if engine and engine.host.loop is not asyncio.get_running_loop():
            raise UsageError("the runtime was opened on another event loop; from another thread, call run_sync")
        if engine := engine or self._for_sync_calls.if_open():
            return engine
        raise UsageError("the runtime is not open; use it as `async with hames.Runtime(folder) as runtime:`")

    def _call_blocking(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if self._engine and self._opened_in_process == os.getpid():
            return call_blocking(work, self._engine.host.loop)

        async def once_open() -> T:
            await self._for_sync_calls.get()
            return await work()

        return call_blocking(once_open)


@contextlib.asynccontextmanager
async def _open(new_engine: Callable[[], Engine], *, takes_all: bool) -> AsyncIterator[Engine]:
    async with new_engine() as engine:
        try:
            services = (await engine.catalog()).services
            for warning in services.tools.idle_hooks(services.agents):
                log.warning("%s", warning)
        except UsageError as error:
            if error.code != "mcp_unreachable":
                raise
            log.warning("%s", error)  # The server may be back by the first start, which asks it again.
        if takes_all:
            engine.worker.take_all_runs()
        yield engine


class _Embedded(Session):
    """One caller's view of a runtime. Callers are made for each request, so that they have today's permissions."""

    _runtime: Runtime

    def _caller(self, engine: Engine) -> Caller:
        raise NotImplementedError

    def _starter(self, engine: Engine) -> Caller:
        return self._caller(engine)

    def _runs(self) -> RunService:
        engine = self._runtime._current_engine()
        return _EmbeddedRuns(engine, self._caller(engine))

    async def _start(self, request: StartRequest, *, is_awaited: bool) -> RunRecord:
        engine, (target, params, message, options, _) = self._runtime._current_engine(), request
        runs = RunService(engine, self._starter(engine), streams=not is_awaited)
        if isinstance(target, PythonTool):
            run = await runs.call_tool(target, params or {}, **for_a_tool(options))
        elif isinstance(target, str):
            run = await runs.start(target, params, message=message, **options)
        else:
            runnable = from_function(target) if isinstance(target, PythonWorkflow) else from_agent_object(target)
            run = await runs.start(runnable, params, message=message, **options)
        if not is_awaited and run.ended_at is None:
            engine.worker.follow_to_its_end(run.uid)
        return run

    def _call_blocking(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        return self._runtime._call_blocking(work)


class _EndUser(_Embedded):
    def __init__(self, runtime: Runtime, user: str, roles: tuple[str, ...], tenant: str) -> None:
        self._runtime, self._user, self._roles, self._tenant = runtime, user, roles, tenant

    def _caller(self, engine: Engine) -> Caller:
        return end_user(engine.settings, self._user, self._roles, self._tenant)


class _Trusted(_Embedded):
    """`roles` limit the runs that the session starts. Code that holds a handle needs no role to steer its run."""

    def __init__(self, runtime: Runtime, user: str | None, roles: Sequence[str] | None) -> None:
        self._runtime, self._user, self._roles = runtime, user, roles

    def _caller(self, engine: Engine) -> Caller:
        return Caller(self._user) if self._user else LOCAL

    def _starter(self, engine: Engine) -> Caller:
        return local_caller(engine.settings, self._user, self._roles)


class _EmbeddedRuns(RunService):
    """There may be no worker that takes all runs, so this process carries out the requests that nobody waits for."""

    async def cancel(self, id: str, *, force: bool = False, key: str | None = None) -> None:
        await super().cancel(id, force=force, key=key)
        self.engine.worker.follow_to_its_end((await self.find(id)).uid)

    async def retry(self, id: str, *, key: str | None = None) -> None:
        await super().retry(id, key=key)
        self.engine.worker.follow_to_its_end((await self.find(id)).uid)

    async def resolve(self, id: str, wait: str | None, resolution: Resolution, output: Json = None) -> list[str]:
        before = await self.find(id)
        warnings = await super().resolve(id, wait, resolution, output)
        if before.ended_at is not None:
            await follow_until(
                self.engine, before, lambda run: run.mail_read > before.mail_posted and run.owner is None
            )
        return warnings
