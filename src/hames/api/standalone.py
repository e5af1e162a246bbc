"""The runtime behind a `Model` or an `Agent` that is used with no project."""

import asyncio
import contextvars
import weakref
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from hames.dispatch.worker import WorkerSettings
from hames.errors import RunError
from hames.journal.values import JsonObject, Usage
from hames.kernel.halts import Finish
from hames.kernel.scope import Scope
from hames.runs.following import follow_until, settle
from hames.runs.service import RunService
from hames.runs.views import view
from hames.runtime.catalog import Runnable
from hames.runtime.engine import Engine
from hames.services import Services
from hames.store.maintenance.erasure import erase_run
from hames.store.records import RunRecord

Body: TypeAlias = Callable[[Services, Scope], Awaitable[Finish]]


_keepers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, weakref.WeakSet[asyncio.Task[None]]]
_keepers = weakref.WeakKeyDictionary()


class Standalone:
    """An engine on an in-memory store. Calls share its connections, rate limits and breakers.

    It opens on first use, and closes when its event loop ends or when nothing refers to it any more.
    """

    def __init__(self, models: Mapping[str, Any] | None = None) -> None:
        # Weak, since a model owns its Standalone, and the engine's task would keep both alive.
        self._models = {name: weakref.proxy(model) for name, model in (models or {}).items()}
        self._engines: dict[asyncio.AbstractEventLoop, asyncio.Future[Engine]] = {}

    async def run(self, body: Body) -> tuple[Finish, Usage]:
        """What `body` raises comes back as the finish's error."""
        engine = await asyncio.shield(self._engine())
        finishes: list[Finish] = []

        async def program(services: Services, scope: Scope, _: JsonObject) -> Finish:
            try:
                finishes.append(await body(services, scope))
            except Exception as error:
                finishes.append(Finish(error=error))
            return finishes[-1]

        record = await RunService(engine).start(Runnable("call", "python", program))
        try:
            run = await view(engine, await settle(engine, record))
        finally:
            await asyncio.shield(_forget(engine, record))
        if not finishes:
            raise RunError(run | {"waits": list(map(_explained, run["waits"]))})
        return finishes[-1], Usage(**run["usage"])

    def _engine(self) -> asyncio.Future[Engine]:
        loop = asyncio.get_running_loop()
        if loop not in self._engines:
            engines = self._engines
            opened = engines[loop] = loop.create_future()
            keeper = loop.create_task(_keep_open(self._models, opened), context=contextvars.Context())
            finalizer = weakref.finalize(self, lambda: loop.is_closed() or loop.call_soon_threadsafe(keeper.cancel))
            keeper.add_done_callback(lambda _: (engines.pop(loop), finalizer.detach()))
            _end_before_close(loop, keeper)
        return self._engines[loop]


def _end_before_close(loop: asyncio.AbstractEventLoop, keeper: asyncio.Task[None]) -> None:
    """`asyncio.run` cancels a loop's tasks at its end, and `loop.close` does not. asyncio has no hook for that."""
    if loop not in _keepers:
        keepers, close = _keepers.setdefault(loop, weakref.WeakSet()), loop.close

        def end_and_close() -> None:
            if (unfinished := [each for each in keepers if not each.done()]) and not loop.is_running():
                for each in unfinished:
                    each.cancel()
                loop.run_until_complete(asyncio.wait(unfinished))
            close()

        setattr(loop, "close", end_and_close)  # noqa: B010
    _keepers[loop].add(keeper)


def _explained(wait: JsonObject) -> JsonObject:
    if wait["kind"] != "in_doubt":
        return wait
    advice = (
        'If the tool only reads, declare it with @hames.tool(effect="read"). If it raises to say that it changed '
        "nothing, raise hames.ToolError. Otherwise run the agent in a hames.Runtime, where a person can resolve it"
    )
    return wait | {"message": f"the tool {wait.get('tool')} counts as an effect, and {wait['message']}. {advice}"}


async def _keep_open(models: Mapping[str, Any], opened: asyncio.Future[Engine]) -> None:
    try:
        async with Engine(None, models=models, worker_settings=WorkerSettings(shutdown_grace_s=0)) as engine:
            opened.set_result(engine)
            await asyncio.Event().wait()
    except Exception as error:
        if opened.done():
            raise
        opened.set_exception(error)


async def _forget(engine: Engine, record: RunRecord) -> None:
    """Stop the run if its caller has left or it waits for someone, and free its memory."""
    runs = RunService(engine)
    if (record := await runs.find(record.id)).ended_at is None:
        await runs.cancel(record.id, force=True)
        record = await follow_until(engine, record, lambda run: run.ended_at is not None and run.is_settled)
    engine.worker.bindings.forget(record.uid)
    await erase_run(engine.store, replace(record, needs_answer=False))  # Nobody can resolve a doubt in here.
