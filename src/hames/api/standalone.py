"""The runtime behind a `Model` or an `Agent` that is used with no project."""

import asyncio
import contextvars
import uuid
import weakref
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeAlias

from hames.errors import RunError
from hames.journal.usage import Usage
from hames.journal.values import JsonObject
from hames.kernel.run import Finish
from hames.kernel.scope import Scope
from hames.runtime.catalog import Runnable
from hames.runtime.engine import LOCAL, Engine
from hames.services import Services
from hames.store.erasure import erase_run
from hames.store.records import RunRecord

Body: TypeAlias = Callable[[Services, Scope], Awaitable[Finish]]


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

        name = uuid.uuid4().hex
        engine.given[name] = Runnable(name, "python", program)
        record = await engine.start(name)
        try:
            run = await engine.control.view(await engine.settle(record))
        finally:
            await asyncio.shield(_forget(engine, record))
        if not finishes:
            raise RunError(run)
        return finishes[-1], Usage(**run["usage"])

    def _engine(self) -> asyncio.Future[Engine]:
        loop = asyncio.get_running_loop()
        if loop not in self._engines:
            engines = self._engines
            opened = engines[loop] = loop.create_future()
            keeper = loop.create_task(_keep_open(self._models, opened), context=contextvars.Context())
            finalizer = weakref.finalize(self, lambda: loop.is_closed() or loop.call_soon_threadsafe(keeper.cancel))
            keeper.add_done_callback(lambda _: (engines.pop(loop), finalizer.detach()))
        return self._engines[loop]


async def _keep_open(models: Mapping[str, Any], opened: asyncio.Future[Engine]) -> None:
    try:
        async with Engine(None, models=models) as engine:
            engine.shutdown_grace_s = 0
            opened.set_result(engine)
            await asyncio.Event().wait()
    except Exception as error:
        if opened.done():
            raise
        opened.set_exception(error)


async def _forget(engine: Engine, record: RunRecord) -> None:
    """Stop the run if its caller has left or it waits for someone, and free its memory."""
    if (record := await engine.control.refresh(record)).ended_at is None:
        await engine.control.cancel(record, LOCAL)
        record = await engine.control.follow(record, lambda run: run.ended_at is not None and run.is_settled)
    del engine.given[record.name]
    await erase_run(engine.store, record)
