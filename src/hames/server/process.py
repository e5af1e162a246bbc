"""The life of one `serve` or `worker` process, from its start to SIGTERM."""

import asyncio
import contextlib
import gc
import importlib
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from hames.definitions.settings import ADMIN, load_settings
from hames.dispatch.worker import WorkerSettings
from hames.extras import needs_extra
from hames.journal.secrets import Secrets
from hames.runtime.engine import Engine
from hames.server.background import running_background_tasks
from hames.server.state import ServerState
from hames.telemetry.logs import log_to_stderr

HEAD_START_S = 0.5
GC_THRESHOLDS = (200_000, 20, 20)  # Runs in flight hold many live objects, which the defaults scan too often.
EXIT_WITHIN_S = 2

log = logging.getLogger("hames.server")


def run_process(folder: Path, listener: socket.socket | None, on_ready: Callable[[str | None], None]) -> None:
    """Without a listener, serve no HTTP. `on_ready` gets the admin key if this is the store's first server."""
    with asyncio.Runner(loop_factory=_new_loop) as runner:
        runner.run(_main(folder, listener, on_ready))
    # Python waits for its threads when it exits, and a tool that outlasted the grace period may never return.
    deadline = threading.Timer(EXIT_WITHIN_S, os._exit, [0])
    deadline.daemon = True
    deadline.start()


async def _main(folder: Path, listener: socket.socket | None, on_ready: Callable[[str | None], None]) -> None:
    stop = _stop_on_signals()
    settings = load_settings(folder)
    log_to_stderr(settings.telemetry, Secrets(settings.secrets, settings.public))
    limits = WorkerSettings(settings.server.max_runs, settings.server.max_runs_per_tenant)
    engine = Engine(folder, settings=settings, worker_settings=limits, streams=True)
    async with engine, contextlib.AsyncExitStack() as serving:
        server = ServerState(engine)
        await engine.catalog()
        engine.worker.take_all_runs()
        first_key = None
        if listener:
            # Resume the runs of a dead process first. They continue while a thread imports the web framework.
            await engine.worker.catch_up(HEAD_START_S)
            with needs_extra("server", "hames serve"):
                http = await asyncio.to_thread(importlib.import_module, "hames.server.http")
            stop_accepting = await serving.enter_async_context(http.serving(server, listener))
            first_key = await engine.store.keys.create_first("default", ADMIN, [ADMIN])
        gc.freeze()  # Modules are never freed, and scanning them would make each full collection a long pause.
        gc.set_threshold(*GC_THRESHOLDS)
        gc.enable()
        on_ready(first_key)
        async with running_background_tasks(server):
            await stop.wait()
        grace_s = engine.settings.server.shutdown_grace
        log.info("stopping: steps in flight have %g s to finish", grace_s)
        if listener:
            stop_accepting()
        await engine.worker.drain(grace_s)


def _stop_on_signals() -> asyncio.Event:
    stop, loop = asyncio.Event(), asyncio.get_running_loop()

    def on_signal(number: int, _: object) -> None:
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)  # A second Ctrl-C exits at once.
        loop.call_soon_threadsafe(stop.set)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, on_signal)
    return stop


def _new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform != "win32":
        with contextlib.suppress(ModuleNotFoundError):  # A worker must run without the extra that has uvloop.
            import uvloop

            return uvloop.new_event_loop()
    return asyncio.new_event_loop()
