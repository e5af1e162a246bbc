"""Opens the listening socket and starts the processes. With several, a parent only replaces those that die."""

import gc
import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TypeAlias

from hames.errors import HamesError, UsageError

OnReady: TypeAlias = Callable[[str | None], None]  # The argument is the admin key, if this is the store's first server.

BACKLOG = 2048
REPLACE_AFTER_S = 1

log = logging.getLogger("hames.server")


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        raise UsageError(f"cannot listen on {host}:{port}: {error.strerror}", code="cannot_listen") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Accepted connections inherit this option.
    return listener


def run_processes(folder: Path, listener: socket.socket | None, count: int, on_ready: OnReady) -> int:
    """Run `count` processes until they are stopped, and return the exit code."""
    if count > 1:
        return _Supervisor(folder, listener).run(count, on_ready)
    _work(folder, listener, on_ready)
    return 0


class _Supervisor:
    def __init__(self, folder: Path, listener: socket.socket | None) -> None:
        self._folder = folder
        self._listener = listener
        self._context = multiprocessing.get_context("spawn")
        self._children: list[BaseProcess] = []
        self._stopping = False

    def run(self, count: int, on_ready: OnReady) -> int:
        """Return the exit code. The first child starts alone, so that a broken project is reported only once."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._stop)
        reading, writing = self._context.Pipe(duplex=False)
        first = self._spawn(writing)
        writing.close()
        try:
            on_ready(reading.recv_bytes().decode() or None)
        except EOFError:
            first.join()
            return 0 if self._stopping else first.exitcode or 1
        while not self._stopping:
            self._replace_dead_children(count)
        self._stop()
        for child in self._children:
            child.join()
        return 0

    def _replace_dead_children(self, count: int) -> None:
        while len(self._children) < count and not self._stopping:
            self._spawn(None)
        wait([child.sentinel for child in self._children], timeout=REPLACE_AFTER_S)
        for child in [child for child in self._children if not child.is_alive() and not self._stopping]:
            log.warning("process %s ended with code %s, and is replaced", child.pid, child.exitcode)
            self._children.remove(child)
            time.sleep(REPLACE_AFTER_S)

    def _spawn(self, ready: Connection | None) -> BaseProcess:
        child = self._context.Process(target=_child_main, args=(self._folder, self._listener, ready))
        child.start()
        self._children.append(child)
        return child

    def _stop(self, *_: object) -> None:
        self._stopping = True
        if self._listener:
            self._listener.close()  # This frees the port for the next server while this one drains.
        for child in self._children:
            child.terminate()


def _child_main(folder: Path, listener: socket.socket | None, ready: Connection | None) -> None:
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    try:
        _work(folder, listener, lambda key: ready.send_bytes((key or "").encode()) if ready else None)
    except HamesError as error:
        print(error.message, file=sys.stderr)
        sys.exit(2)


def _work(folder: Path, listener: socket.socket | None, on_ready: OnReady) -> None:
    gc.disable()  # Imports make many objects and little garbage. The process enables collection when it is ready.
    from hames.server.process import run_process  # A supervising parent does not need this import.

    run_process(folder, listener, on_ready)


def _stop_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
