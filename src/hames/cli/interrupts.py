"""Ctrl-C and SIGTERM stop a command that follows a run, and leave the run for `hames resume`."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Iterator
from dataclasses import dataclass

from hames.cli.invocation import Invocation


@dataclass(slots=True)
class Followed:
    id: str | None = None  # the run's, once there is one


@contextlib.contextmanager
def interruptible(call: Invocation) -> Iterator[Followed]:
    """The first signal cancels this task, so open the engine inside: it hands the run back. A second does not wait."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task
    followed = Followed()
    received: list[int] = []

    def stop(number: int, _frame: object) -> None:
        if received:
            os._exit(128 + number)
        received.append(number)
        loop.call_soon_threadsafe(task.cancel)

    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield followed
    except asyncio.CancelledError:
        if not received:
            raise
        _say_how_to_go_on(call, followed.id)
        os._exit(128 + received[0])  # a tool's thread that is still blocked would hold up an ordinary exit
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _say_how_to_go_on(call: Invocation, id: str | None) -> None:
    call.terminal.note("\nInterrupted." + (f" To go on: {call.spell('resume', id)}" if id else ""))
    if call.terminal.json:
        call.terminal.result({"error": {"code": "interrupted", "message": "interrupted", "run": id}})
