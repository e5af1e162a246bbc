"""One event loop on a background thread, on which `run_sync` and `ask_sync` do their work."""

import asyncio
import concurrent.futures
import contextvars
import os
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from hames.api.engines import close_engines
from hames.errors import UsageError

T = TypeVar("T")


class _BackgroundLoop:
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.calls = 0
        self._stop = asyncio.Event()
        self._thread = threading.Thread(
            target=contextvars.Context().run, args=[self._run], name="hames-loop", daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        self.loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    def _run(self) -> None:
        async def live() -> None:
            await self._stop.wait()
            await close_engines()

        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(live())


_lock = threading.RLock()
_is_exiting = False
_background: _BackgroundLoop | None = None
# A forked child must never close what it inherited, since the parent still uses those files and connections.
_inherited: list[_BackgroundLoop | None] = []


def call_blocking(work: Callable[[], Coroutine[Any, Any, T]], loop: asyncio.AbstractEventLoop | None = None) -> T:
    """Do `work` on `loop`, or else on the background loop, and block this thread until it is done."""
    global _background
    if _is_exiting:
        raise UsageError(
            "the program is ending, and Python starts no more threads; join yours before the main one ends"
        )
    if loop is not None:
        return _wait_for(work, loop)
    with _lock:
        background = _background = _background or _BackgroundLoop()
        background.calls += 1
    try:
        return _wait_for(work, background.loop)
    finally:
        with _lock:
            background.calls -= 1


def _wait_for(work: Callable[[], Coroutine[Any, Any, T]], loop: asyncio.AbstractEventLoop) -> T:
    if asyncio._get_running_loop() is loop:
        raise UsageError("a sync call would block the event loop that must do its work; await `run` or `ask` instead")
    future: concurrent.futures.Future[T] = asyncio.run_coroutine_threadsafe(work(), loop)
    try:
        return future.result()
    finally:
        future.cancel()  # It is still under way only if Ctrl-C interrupted the wait.


def _stop(*, only_if_idle: bool) -> None:
    global _background
    with _lock:
        if _background and not (only_if_idle and _background.calls):
            _background.stop()
            _background = None


def _at_exit() -> None:
    global _is_exiting
    _is_exiting = True
    _stop(only_if_idle=True)


def _forget_in_child() -> None:
    global _background, _lock
    _inherited.append(_background)
    _background, _lock = None, threading.RLock()


# A database connection cannot cross a fork, so an idle loop closes all of its own first. It opens again when needed.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lambda: _stop(only_if_idle=True), after_in_child=_forget_in_child)
# `atexit` would be too late: by then the thread pools, which closing a store needs, refuse all work.
threading._register_atexit(_at_exit)  # type: ignore[attr-defined]
