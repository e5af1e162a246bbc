"""`hames.Runtime`: durable runs from inside a Python program."""

import asyncio
import contextlib
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, get_args

from hames.api.model import Model
from hames.clock import Clock
from hames.errors import RunError, UsageError
from hames.journal.events import Event, Kind
from hames.journal.values import File, Json, JsonObject, is_file
from hames.kernel.halts import Finish
from hames.kernel.scope import refuse_in_workflow_body
from hames.runs.caller import LOCAL, Caller, local_caller
from hames.runs.following import Follower, follow_until, settle
from hames.runs.interface import Resolution
from hames.runs.service import RunService
from hames.runs.views import lacks_worker, view
from hames.runtime.catalog import Runnable, from_agent_object, from_function
from hames.runtime.engine import Engine
from hames.runtime.objects import PythonAgent
from hames.runtime.python_workflow import PythonWorkflow
from hames.store.records import RunRecord
from hames.tools.hooks import Hook
from hames.tools.python import PythonTool

Target = str | PythonWorkflow | PythonAgent

# How long `result` waits for some other process to take a run whose code this one lacks.
NO_WORKER_AFTER_S = 5.0

log = logging.getLogger("hames.runtime")


class Runtime:
    """Advances the runs that it starts, retries or waits for. With `worker`, every run of the store that it can.

    `include` adds workflows, agents, tools and hooks that are defined outside the project's folders.
    `models` replaces entries of hames.toml by `Model` objects, and `store` replaces its URL.
    """

    def __init__(
        self,
        project: str | Path = ".",
        *,
        include: Iterable[object] = (),
        models: Mapping[str, Model] | None = None,
        store: str | None = None,
        clock: Clock | None = None,
        worker: bool = False,
    ) -> None:
        objects = list(include)
        for each in objects:
            if not isinstance(each, PythonWorkflow | PythonAgent | PythonTool | Hook):
                raise UsageError(f"include takes workflows, agents, tools and hooks; {each!r} lacks its decorator")
        for name, model in (models or {}).items():
            if not isinstance(model, Model):
                raise UsageError(f"models[{name!r}] must be a hames.Model, not a {type(model).__name__}")
        self._engine = Engine(project, store=store, clock=clock, models=models, objects=objects)
        self._takes_all = worker
        self._open = False
        self._started: dict[str, contextlib.ExitStack] = {}

    async def __aenter__(self) -> Self:
        await self._engine.__aenter__()
        try:
            await self._engine.catalog()
        except BaseException as error:
            if isinstance(error, UsageError) and error.code == "mcp_unreachable":
                log.warning("%s", error)  # The server may be back by the first start, which asks it again.
            else:
                await self._engine.__aexit__()
                raise
        if self._takes_all:
            self._engine.worker.take_all_runs()
        self._engine.host.observers.append(self._let_go_if_ended)
        self._open = True
        return self

    async def __aexit__(self, *_: object) -> None:
        """Steps in flight get time to finish. Unfinished runs stay in the store, for any worker to go on with."""
        self._open = False
        await self._engine.__aexit__()
        self._started.clear()  # opened again, it has a new worker, which follows none of them

    async def run(
        self,
        target: Target,
        params: Mapping[str, Any] | None = None,
        *,
        message: str | None = None,
        id: str | None = None,
        thread: str | None = None,
        user: str | None = None,
        roles: Sequence[str] | None = None,
    ) -> Json:
        """Start a run and give its output. An `id` that exists follows that run, and takes it over if need be."""
        return await (await self._start(target, params, message, id, thread, user, roles)).result()

    async def start(
        self,
        target: Target,
        params: Mapping[str, Any] | None = None,
        *,
        message: str | None = None,
        id: str | None = None,
        thread: str | None = None,
        user: str | None = None,
        roles: Sequence[str] | None = None,
    ) -> "RunHandle":
        """As `run`, but returns as soon as the run is on disk."""
        handle = await self._start(target, params, message, id, thread, user, roles)
        if handle._record.ended_at is None:
            self._keep_advancing(handle._record)
        return handle

    async def find(self, id: str, *, user: str | None = None) -> "RunHandle":
        """A handle on any run of the store. Its answers are recorded as `user`'s."""
        return RunHandle(self, await RunService(self._opened()).find(id), user)

    async def _start(
        self,
        target: Target,
        params: Mapping[str, Any] | None,
        message: str | None,
        id: str | None,
        thread: str | None,
        user: str | None,
        roles: Sequence[str] | None,
    ) -> "RunHandle":
        refuse_in_workflow_body("Starting a run", "ctx.step, or await the other workflow with this ctx")
        engine = self._opened()
        runs = RunService(engine, local_caller(engine.settings, user, roles))
        return RunHandle(self, await runs.start(_runnable(target), params, message=message, id=id, thread=thread), user)

    def _opened(self) -> Engine:
        if not self._open:
            raise UsageError("the runtime is not open; use it as `async with hames.Runtime(folder) as runtime:`")
        return self._engine

    def _keep_advancing(self, run: RunRecord) -> None:
        if run.uid not in self._started and not self._takes_all:
            following = self._started[run.uid] = contextlib.ExitStack()
            following.enter_context(self._engine.worker.following(run.uid))

    def _let_go_if_ended(self, run: RunRecord, events: list[Event]) -> None:
        if events[-1].kind is Kind.RUN_ENDED and (following := self._started.pop(run.uid, None)):
            following.close()


class RunHandle:
    """One run. Answers return once they are on disk. The code that holds a handle is trusted, so they need no role."""

    def __init__(self, runtime: Runtime, record: RunRecord, user: str | None) -> None:
        self.id = record.id
        self._runtime = runtime
        self._record = record
        self._caller = Caller(user or LOCAL.user)

    def __repr__(self) -> str:
        return f"RunHandle({self.id!r})"

    async def result(self) -> Json:
        """The output, however long the run waits. Raises `RunError` if it fails, is cancelled or is blocked."""
        if task := self._engine.worker.advancing(self._record.uid):
            await asyncio.wait([task])
            active = None if task.cancelled() else task.result()
            if active and isinstance(active.halted, Finish) and not active.halted.error:
                return active.view.secrets.mask({"output": active.halted.output})["output"]
        with Follower(self._engine, self._record) as follower:
            while True:
                record = (await follower.next_update()).run
                has_result = record.is_settled and record.status != "waiting"
                if has_result or await lacks_worker(self._engine, record, NO_WORKER_AFTER_S):
                    break
        run = await view(self._engine, record)
        if run["status"] != "succeeded":
            raise RunError(run)
        return run["output"]

    async def settled(self) -> JsonObject:
        """The run, once it has ended or needs someone."""
        return await view(self._engine, await settle(self._engine, self._record))

    async def show(self) -> JsonObject:
        """The run as it is now."""
        return await self._runs.show(self.id)

    async def signal(self, name: str, data: Any = None) -> None:
        await self._runs.signal(self.id, name, data)

    async def approve(self, wait: str | None = None, *, comment: str | None = None) -> None:
        await self._runs.approve(self.id, wait, True, comment)

    async def reject(self, wait: str | None = None, *, comment: str | None = None) -> None:
        await self._runs.approve(self.id, wait, False, comment)

    async def resolve(self, resolution: Resolution, output: Any = None, *, wait: str | None = None) -> None:
        """Say what became of an effect that is in doubt. With "done", `output` stands for its result."""
        if resolution not in get_args(Resolution):
            raise UsageError(f"a resolution is done, retry or fail, not {resolution!r}")
        record = await self._runs.find(self.id)
        for warning in await self._runs.resolve(self.id, wait, resolution, output):
            log.warning("%s", warning)
        if record.ended_at is not None:  # Nobody follows a run that has ended, so nobody else would read the answer.
            await follow_until(
                self._engine, record, lambda run: run.mail_read > record.mail_posted and run.owner is None
            )

    async def cancel(self, *, force: bool = False) -> None:
        """Effects in flight get 10 s to end, so that they are not left in doubt. `force` does not wait."""
        await self._runs.cancel(self.id, force=force)
        self._runtime._keep_advancing(self._record)

    async def retry(self) -> None:
        """Go on from the failed steps. The runtime advances it from here, as if it had started it."""
        await self._runs.retry(self.id)
        self._runtime._keep_advancing(self._record)

    async def read_file(self, file: JsonObject) -> File:
        """The bytes behind a file's value in the run's output."""
        if not is_file(file):
            raise UsageError(f"read_file takes a file's value, {{file, name, content_type, size}}, not {file!r:.200}")
        return File(await self._runs.download(file), file["name"], file["content_type"])

    @property
    def _engine(self) -> Engine:
        return self._runtime._opened()

    @property
    def _runs(self) -> RunService:
        return RunService(self._engine, self._caller)


def _runnable(target: Target) -> str | Runnable:
    if isinstance(target, str):
        return target
    if not isinstance(target, PythonWorkflow | PythonAgent):
        raise UsageError(f"{target!r} is not a name, a @hames.workflow function or a hames.Agent")
    return from_function(target) if isinstance(target, PythonWorkflow) else from_agent_object(target)
