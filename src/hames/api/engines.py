"""Engines that open on first use, for callers who have no `async with`."""

import asyncio
import contextvars
import weakref
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from hames.runtime.engine import Engine

_keepers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, weakref.WeakSet[asyncio.Task[None]]]
_keepers = weakref.WeakKeyDictionary()


class EnginePerLoop:
    """Each event loop gets an engine. It closes when its loop ends, or when nothing refers to this object any more."""

    def __init__(self, open_engine: Callable[[], AbstractAsyncContextManager[Engine]]) -> None:
        """`open_engine` must not refer to the owner of this object, or it would keep that alive."""
        self._open_engine = open_engine
        self._engines: dict[asyncio.AbstractEventLoop, asyncio.Future[Engine]] = {}

    async def get(self) -> Engine:
        loop = asyncio.get_running_loop()
        if loop not in self._engines:
            engines = self._engines
            opened = engines[loop] = loop.create_future()
            keeper = loop.create_task(_keep_open(self._open_engine, opened), context=contextvars.Context())
            finalizer = weakref.finalize(self, lambda: loop.is_closed() or loop.call_soon_threadsafe(keeper.cancel))
            keeper.add_done_callback(lambda _: (engines.pop(loop), finalizer.detach()))
            _end_before_close(loop, keeper)
        return await asyncio.shield(self._engines[loop])

    def if_open(self) -> Engine | None:
        opened = self._engines.get(asyncio.get_running_loop())
        return opened.result() if opened and opened.done() else None


async def close_engines() -> None:
    """Close those of the running loop."""
    if keepers := list(_keepers.get(asyncio.get_running_loop(), ())):
        for keeper in keepers:
            keeper.cancel()
        await asyncio.wait(keepers)


async def _keep_open(
    open_engine: Callable[[], AbstractAsyncContextManager[Engine]], opened: asyncio.Future[Engine]
) -> None:
    try:
        async with open_engine() as engine:
            opened.set_result(engine)
            await asyncio.Event().wait()
    except Exception as error:
        if opened.done():
            raise
        opened.set_exception(error)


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
