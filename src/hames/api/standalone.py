"""The in-memory runtime behind a `Model` or an `Agent` that is used with no project."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from hames.api.engines import EnginePerLoop
from hames.api.events import Event, as_events
from hames.dispatch.worker import WorkerSettings
from hames.errors import RunError
from hames.journal.values import JsonObject, Usage
from hames.kernel.halts import Finish
from hames.kernel.scope import Scope
from hames.kernel.steps import current_attempt
from hames.models.router import GivenModel
from hames.runs.following import follow_until
from hames.runs.service import RunService
from hames.runtime.catalog import Runnable
from hames.runtime.engine import Engine
from hames.services import Services
from hames.store.maintenance.erasure import erase_run
from hames.store.records import RunRecord
from hames.tools import untrusted

Body: TypeAlias = Callable[[Services, Scope], Awaitable[Finish]]


class Standalone:
    """Calls on one event loop share an engine, and so its connections, rate limits and breakers."""

    def __init__(self, models: Mapping[str, GivenModel] | None = None) -> None:
        # The references are weak, since a model owns its Standalone, and the engine's task would keep both alive.
        weakly = {name: weakref.proxy(model) for name, model in (models or {}).items()}
        self._engines = EnginePerLoop(
            partial(Engine, None, models=weakly, worker_settings=WorkerSettings(shutdown_grace_s=0))
        )

    async def run(self, body: Body) -> tuple[Finish, Usage]:
        """What `body` raises comes back as the finish's error."""
        async with self._started(body, streams=False) as (runs, id, finishes):
            return _outcome(await runs.settled(id), finishes)

    async def stream(self, body: Body) -> AsyncGenerator[Event]:
        """After the last event, it raises whatever `run` would report as an error, unless that is a limit."""
        async with self._started(body, streams=True) as (runs, id, finishes):
            async with contextlib.aclosing(as_events(runs.stream(id, 0), with_missed_replies=True)) as events:
                async for event in events:
                    yield event
            finish, _ = _outcome(await runs.show(id), finishes)
        if finish.error and not finish.stop_reason:
            raise finish.error

    @contextlib.asynccontextmanager
    async def _started(self, body: Body, *, streams: bool) -> AsyncIterator[tuple[RunService, str, list[Finish]]]:
        runs, finishes = RunService(await self._engines.get(), streams=streams), list[Finish]()
        outer_step = current_attempt.get()

        async def program(services: Services, scope: Scope, _: JsonObject) -> Finish:
            try:
                finishes.append(await body(services, scope))
            except Exception as error:
                finishes.append(Finish(error=error))
            finally:
                untrusted.mark_step(outer_step, untrusted.mark_of(scope.run.state))
            return finishes[-1]

        record = await runs.start(Runnable("call", "python", program))
        try:
            yield runs, record.id, finishes
        finally:
            await asyncio.shield(_forget(runs.engine, record))


def _outcome(run: JsonObject, finishes: list[Finish]) -> tuple[Finish, Usage]:
    if not finishes:
        raise RunError(run | {"waits": list(map(_explained, run["waits"]))})
    return finishes[-1], Usage(**run["usage"])


def _explained(wait: JsonObject) -> JsonObject:
    if wait["kind"] != "in_doubt":
        return wait
    advice = (
        'If the tool only reads, declare it with @hames.tool(effect="read"). If it raises to say that it changed '
        "nothing, raise hames.ToolError. Otherwise run the agent in a hames.Runtime, where a person can resolve it"
    )
    return wait | {"message": f"the tool {wait.get('tool')} counts as an effect, and {wait['message']}. {advice}"}


async def _forget(engine: Engine, record: RunRecord) -> None:
    """Stop the run if its caller has left or it waits for someone, and free its memory."""
    runs = RunService(engine)
    if (record := await runs.find(record.id)).ended_at is None:
        await runs.cancel(record.id, force=True)
        record = await follow_until(engine, record, lambda run: run.ended_at is not None and run.is_settled)
    engine.worker.bindings.forget(record.uid)
    await erase_run(engine.store, replace(record, needs_answer=False))  # Nobody can resolve a doubt in here.
