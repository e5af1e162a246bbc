"""A child process that renders templates which loop or multiply.

MiniJinja's fuel limit does not stop them all: returning a list that is doubled sixty times hangs or crashes it. In the
child, the operating system limits CPU time and memory, and a crash fails only one render.
"""

import asyncio
import atexit
import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar

from hames.definitions.templates.engine import OutOfFuel, TemplateError, Undefined, evaluate

MEBIBYTE = 2**20
MAX_RESULT_BYTES = 32 * MEBIBYTE
# Each limit is a base amount, plus an amount that grows with the data that the template reads.
CPU_S, CPU_S_PER_MEBIBYTE, CPU_S_PER_ITEM = 0.4, 0.05, 25e-6
MEMORY_BYTES, MEMORY_BYTES_PER_MEBIBYTE = 256 * MEBIBYTE, 64 * MEBIBYTE
FUEL_PER_CPU_S = 20_000_000
TOO_COSTLY = "stopped: it loops or allocates far more than its data calls for"

T = TypeVar("T")
_may_block: ContextVar[bool] = ContextVar("may_block", default=True)


class _WouldBlock(BaseException):
    """Not an `Exception`, so that it passes the error handlers between a template and `off_loop`."""


async def off_loop(function: Callable[..., T], *args: object) -> T:
    """Call a pure function that renders templates. If one needs the child process, call it again on a thread."""
    token = _may_block.set(False)
    try:
        return function(*args)
    except _WouldBlock:
        pass
    finally:
        _may_block.reset(token)
    return await asyncio.get_running_loop().run_in_executor(sandbox().thread, function, *args)


class TemplateProcess:
    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1, "hames-templates")
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None
        atexit.register(self._stop)

    def evaluate(self, program: str, names: dict[str, Any], keeps_type: bool) -> Any:
        if not _may_block.get():
            raise _WouldBlock
        with self._lock:
            reply = self._exchange(_line([program, names, keeps_type]))
        outcome, value = json.loads(reply)
        if outcome != "value":
            raise (Undefined if outcome == "undefined" else TemplateError)(value)
        return value

    def _exchange(self, request: bytes) -> bytes:
        if self._child is None or self._child.poll() is not None:
            self._stop()
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Only the parent gets Ctrl-C. The child exits when its input closes.
            )
        assert self._child.stdin and self._child.stdout
        reply = b""
        try:
            with contextlib.suppress(BrokenPipeError):
                self._child.stdin.write(request)
                self._child.stdin.flush()
                reply = self._child.stdout.readline()
        finally:
            if not reply.endswith(b"\n"):
                self._stop()
        return reply if self._child else _line(["failure", TOO_COSTLY])

    def _stop(self) -> None:
        child, self._child = self._child, None
        if child:
            with contextlib.suppress(BrokenPipeError), child:
                child.kill()


def sandbox() -> TemplateProcess:
    return _sandbox_of(os.getpid())


@functools.cache
def _sandbox_of(pid: int) -> TemplateProcess:
    """The child is stateless, so one per process is enough. The cache is by pid, as forks must not share pipes."""
    return TemplateProcess()


def _line(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode("utf-8", "surrogatepass") + b"\n"


def _limit(memory_bytes: int, cpu_s: float) -> None:
    """Set the child's resource limits. On systems without them, such as Windows, only fuel limits a template."""
    with contextlib.suppress(ImportError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(ValueError):  # macOS cannot limit memory, but the CPU limit still applies.
            resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, resource.getrlimit(resource.RLIMIT_AS)[1]))
        signal.setitimer(signal.ITIMER_PROF, cpu_s)


def _answer(request: bytes) -> bytes:
    mebibytes = len(request) / MEBIBYTE
    cpu_s = CPU_S + CPU_S_PER_MEBIBYTE * mebibytes + CPU_S_PER_ITEM * (request.count(b",") + request.count(b"\\n"))
    _limit(int(MEMORY_BYTES + MEMORY_BYTES_PER_MEBIBYTE * mebibytes), cpu_s)
    program, names, keeps_type = json.loads(request)
    try:
        reply = _line(["value", evaluate(program, names, keeps_type, int(FUEL_PER_CPU_S * round(cpu_s, 1)))])
    except OutOfFuel:
        return _line(["failure", TOO_COSTLY])
    except TemplateError as failure:
        return _line(["undefined" if isinstance(failure, Undefined) else "failure", str(failure)])
    if len(reply) > MAX_RESULT_BYTES:
        return _line(["failure", f"its result is {len(reply):,} bytes; the limit is {MAX_RESULT_BYTES:,}"])
    return reply


if __name__ == "__main__":
    for line in sys.stdin.buffer:
        sys.stdout.buffer.write(_answer(line))
        sys.stdout.buffer.flush()
