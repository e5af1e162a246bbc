"""Follows a run until it ends or needs someone: shows progress, asks for approvals and reports the result."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hames.cli import report
from hames.cli.command import Invocation
from hames.cli.exit_codes import FAILED, NEEDS_SOMEONE
from hames.cli.files import files_in, make_folder, save_files
from hames.cli.progress import STYLES, ProgressDisplay
from hames.errors import Conflict, Forbidden
from hames.journal.values import JsonObject
from hames.runs.interface import Runs

_EXIT_CODES = {"succeeded": 0, "failed": FAILED, "cancelled": FAILED}
_ANSWERS = {"y": True, "yes": True, "n": False, "no": False, "": None, "l": None, "later": None}


async def act_and_follow(
    call: Invocation,
    act: Callable[[Runs], Awaitable[str]],
    out: Path | None = None,
    *,
    starts: bool = False,
    detach: bool = False,
) -> int:
    """Call `act`, which starts or steers a run and returns its id. Then follow the run and return the exit code."""
    make_folder(out)
    since = event_time_now()
    with interruptible(call) as followed:
        async with call.runs(starts=starts) as runs:
            followed.id = await act(runs)
            run = await (runs.show(followed.id) if detach else follow(call, runs, followed.id, since))
            await conclude(call, runs, run, out, only_id=detach)
    return 0 if detach else exit_code(run)


async def steer_and_follow(
    call: Invocation, id: str, steer: Callable[[Runs], Awaitable[object]], out: Path | None = None
) -> int:
    async def act(runs: Runs) -> str:
        await steer(runs)
        return id

    return await act_and_follow(call, act, out)


async def follow(call: Invocation, runs: Runs, id: str, since: float) -> JsonObject:
    """Show the run's progress after the time `since` and, on a terminal, ask for each approval and answer."""
    progress = ProgressDisplay(call.terminal, since)
    asked: set[str] = set()
    while True:
        animation = asyncio.create_task(progress.animate())
        try:
            run = await runs.follow(id, progress.on_event)
        finally:
            animation.cancel()
            await asyncio.wait([animation])
        if not await ask_next(call, runs, run, asked, ("approval", "question")):
            return run


async def conclude(call: Invocation, runs: Runs, run: JsonObject, out: Path | None, *, only_id: bool = False) -> None:
    terminal = call.terminal
    terminal.note(report.headline(run), STYLES.get(run["status"]))
    for line in report.explanation(call, run, await report.failure_of(runs, run)):
        terminal.note(line)
    terminal.result(run, run["id"] if only_id else "" if run["output"] is None else report.as_text(run["output"]))
    if out:
        await save_output(call, runs, run, out)
    elif any(files_in(run["output"])):
        terminal.note(f"To save its files: {call.spell('show', run['id'], options=['--out', '.'])}")


async def save_output(call: Invocation, runs: Runs, run: JsonObject, out: Path) -> None:
    for path in await save_files(runs, run["output"], out):
        call.terminal.note(f"Saved {path}")


async def ask_next(call: Invocation, runs: Runs, run: JsonObject, asked: set[str], kinds: Sequence[str]) -> bool:
    """Ask about a wait of these kinds that is not yet in `asked`, and add its id there. False if there is none."""
    wait = next((each for each in run["waits"] if each["kind"] in kinds and each["id"] not in asked), None)
    if wait is None or not call.terminal.can_ask:
        return False
    asked.add(wait["id"])
    call.terminal.note("\n" + "\n".join(report.describe_wait(wait)))
    try:
        if wait["kind"] == "approval" and (approved := await _ask_for_approval(call)) is not None:
            await runs.approve(run["id"], wait["id"], approved, None)
        elif wait["kind"] == "question" and (text := await call.terminal.ask("Your answer (or nothing, for later): ")):
            await runs.answer(run["id"], wait["id"], text)
    except (Conflict, Forbidden) as error:  # For example, the wait timed out or was answered elsewhere meanwhile.
        call.terminal.note(error.message, "yellow")
    return True


async def _ask_for_approval(call: Invocation) -> bool | None:
    answer = "?"
    while answer not in _ANSWERS:
        answer = (await call.terminal.ask("Approve? [y]es, [n]o, [l]ater: ") or "").lower()
    return _ANSWERS[answer]


def event_time_now() -> float:
    """Return a time that is no later than any future event's, although event times are cut to milliseconds."""
    return time.time() - 0.001


def exit_code(run: JsonObject) -> int:
    return _EXIT_CODES.get(run["status"], NEEDS_SOMEONE)


@dataclass(slots=True)
class Followed:
    id: str | None = None  # The run's id, once the run exists.


@contextlib.contextmanager
def interruptible(call: Invocation) -> Iterator[Followed]:
    """Cancel this task on the first SIGINT or SIGTERM, and exit at once on the second.

    Open the engine inside this block, so that the cancellation closes it and it releases the run.
    """
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task
    followed = Followed()
    received: list[int] = []

    def stop(number: int, _frame: object) -> None:
        if received:
            os._exit(128 + number)
        received.append(number)
        loop.call_soon_threadsafe(task.cancel)

    previous_handlers = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield followed
    except asyncio.CancelledError:
        if not received:
            raise
        hint = f" To go on: {call.spell('resume', followed.id)}" if followed.id else ""
        call.terminal.note(f"\nInterrupted.{hint}")
        if call.terminal.json:
            call.terminal.result({"error": {"code": "interrupted", "message": "interrupted", "run": followed.id}})
        os._exit(128 + received[0])  # An ordinary exit would wait for a tool's thread that is still blocked.
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
