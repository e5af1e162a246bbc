"""Following a run until it ends or needs someone, and saying how it went."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from hames.cli import report
from hames.cli.client import Client
from hames.cli.failures import failure_of
from hames.cli.files import files_in, make_folder, save_files
from hames.cli.interrupts import interruptible
from hames.cli.invocation import Invocation
from hames.cli.progress import STYLES, Progress
from hames.errors import Conflict, Forbidden
from hames.journal.values import JsonObject

_EXIT_CODES = {"succeeded": 0, "failed": 1, "cancelled": 1}
_NEEDS_SOMEONE = 3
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
    since = event_time_now()
    with interruptible(call) as followed:
        async with call.client(starts=starts) as client:
            followed.id = await act(client)
            run = await (client.run(followed.id) if detach else follow(call, client, followed.id, since))
            await conclude(call, client, run, out, only_id=detach)
    return 0 if detach else exit_code(run)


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
        if not await ask_next_approval(call, client, run, asked):
            return run


async def conclude(
    call: Invocation, client: Client, run: JsonObject, out: Path | None, *, only_id: bool = False
) -> None:
    terminal = call.terminal
    terminal.note(report.headline(run), STYLES.get(run["status"]))
    for line in report.explanation(call, run, await failure_of(client, run)):
        terminal.note(line)
    terminal.result(run, run["id"] if only_id else "" if run["output"] is None else report.as_text(run["output"]))
    if out:
        await save_output(call, client, run, out)
    elif any(files_in(run["output"])):
        terminal.note(f"To save its files: {call.spell('show', run['id'], options=['--out', '.'])}")


async def save_output(call: Invocation, client: Client, run: JsonObject, out: Path) -> None:
    for path in await save_files(client, run["output"], out):
        call.terminal.note(f"Saved {path}")


async def ask_next_approval(call: Invocation, client: Client, run: JsonObject, asked: set[str]) -> bool:
    """False if there is none to ask for. `asked` gains its id, so that one put off until later is not asked again."""
    wait = next((each for each in run["waits"] if each["kind"] == "approval" and each["id"] not in asked), None)
    if wait is None or not call.terminal.can_ask:
        return False
    asked.add(wait["id"])
    call.terminal.note("\n" + "\n".join(report.describe_wait(wait)))
    answer = "?"
    while answer not in _ANSWERS:
        answer = (await call.terminal.ask("Approve? [y]es, [n]o, [l]ater: ") or "").lower()
    try:
        if (approved := _ANSWERS[answer]) is not None:
            await client.approve(run["id"], wait["id"], approved, None)
    except (Conflict, Forbidden) as error:  # it timed out, or was answered elsewhere, while the question stood
        call.terminal.note(error.message, "yellow")
    return True


def event_time_now() -> float:
    """No later than the time of any event to come, although those are cut to milliseconds."""
    return time.time() - 0.001


def exit_code(run: JsonObject) -> int:
    return _EXIT_CODES.get(run["status"], _NEEDS_SOMEONE)
