"""Following a run until it ends or needs someone, and saying how it went."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

from hames.cli import report
from hames.cli.client import Client
from hames.cli.files import files_in, make_folder, save_files
from hames.cli.invocation import Invocation
from hames.cli.progress import STYLES, Progress
from hames.errors import Conflict, Forbidden
from hames.journal.values import JsonObject

EXIT_CODES = {"succeeded": 0, "failed": 1, "cancelled": 1}
NEEDS_SOMEONE = 3
_ANSWERS = {"y": True, "yes": True, "n": False, "no": False, "": None, "l": None, "later": None}


async def act_and_follow(
    call: Invocation,
    act: Callable[[Client], Awaitable[str]],
    out: Path | None = None,
    *,
    starts: bool = False,
    detach: bool = False,
) -> int:
    """`act` starts or steers a run, and gives its id. Returns the exit code."""
    make_folder(out)
    since = time.time() - 0.001  # the times of events are cut to milliseconds
    id = None
    with _interruptible() as received:
        try:
            async with call.client(starts=starts) as client:
                id = await act(client)
                run = await (client.run(id) if detach else follow(call, client, id, since))
                await conclude(call, client, run, out)
                return 0 if detach else EXIT_CODES.get(run["status"], NEEDS_SOMEONE)
        except asyncio.CancelledError:
            if not received:
                raise
        call.terminal.note("\nInterrupted." + (f" To go on: {call.spell('resume', id)}" if id else ""))
        if call.terminal.json:
            call.terminal.result({"error": {"code": "interrupted", "message": "interrupted", "run": id}})
        os._exit(128 + received[0])  # a tool's thread that is still blocked would hold up an ordinary exit


async def steer_and_follow(
    call: Invocation, id: str, steer: Callable[[Client], Awaitable[object]], out: Path | None = None
) -> int:
    async def act(client: Client) -> str:
        await steer(client)
        return id

    return await act_and_follow(call, act, out)


async def follow(call: Invocation, client: Client, id: str, since: float) -> JsonObject:
    """Show progress from the time `since` and, at a terminal, ask for each approval."""
    progress = Progress(call.terminal, since)
    asked: set[str] = set()
    while True:
        animation = asyncio.create_task(progress.animate())
        try:
            run = await client.follow(id, progress.hear)
        finally:
            animation.cancel()
            await asyncio.wait([animation])
        approvals = [wait for wait in run["waits"] if wait["kind"] == "approval" and wait["id"] not in asked]
        if not (approvals and call.terminal.can_ask):
            return run
        asked.add(approvals[0]["id"])
        await ask_approval(call, client, id, approvals[0])


async def conclude(call: Invocation, client: Client, run: JsonObject, out: Path | None) -> None:
    terminal = call.terminal
    terminal.note(report.headline(run), STYLES.get(run["status"]))
    for line in report.explanation(call, run):
        terminal.note(line)
    terminal.result(run, "" if run["output"] is None else report.as_text(run["output"]))
    if out:
        await save_output(call, client, run, out)
    elif any(files_in(run["output"])):
        terminal.note(f"To save its files: {call.spell('show', run['id'], options=['--out', '.'])}")


async def save_output(call: Invocation, client: Client, run: JsonObject, out: Path) -> None:
    for path in await save_files(client, run["output"], out):
        call.terminal.note(f"Saved {path}")


async def ask_approval(call: Invocation, client: Client, id: str, wait: JsonObject) -> None:
    call.terminal.note("\n" + "\n".join(report.describe_wait(wait)))
    answer = "?"
    while answer not in _ANSWERS:
        answer = (await call.terminal.ask("Approve? [y]es, [n]o, [l]ater: ") or "").lower()
    try:
        if (approved := _ANSWERS[answer]) is not None:
            await client.approve(id, wait["id"], approved, None)
    except (Conflict, Forbidden) as error:  # it timed out, or was answered elsewhere, while the question stood
        call.terminal.note(error.message, "yellow")


@contextlib.contextmanager
def _interruptible() -> Iterator[list[int]]:
    """The first Ctrl-C or SIGTERM cancels this task, so that the run is handed back. The second ends the process."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task
    received: list[int] = []

    def stop(number: int, _frame: object) -> None:
        if received:
            os._exit(128 + number)
        received.append(number)
        loop.call_soon_threadsafe(task.cancel)

    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
