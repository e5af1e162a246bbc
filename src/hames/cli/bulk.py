"""Cancelling or retrying all the runs that fit some filters."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from hames.cli.command import Invocation
from hames.cli.exit_codes import FAILED
from hames.cli.following import interruptible
from hames.cli.terminal import counted
from hames.errors import UsageError
from hames.journal.values import JsonObject
from hames.runs.interface import Runs, Wanted

AT_ONCE = 32


def is_bulk(run: str | None, wanted: Wanted) -> bool:
    has_filter = bool(wanted.statuses or wanted.name or wanted.thread or wanted.tags)
    if has_filter == (run is not None):
        raise UsageError("name either one run, or at least one of --status, --name, --thread and --tag")
    return has_filter


async def confirmed(call: Invocation, question: str, *, yes: bool) -> bool:
    if yes:
        return True
    if not call.terminal.can_ask:
        raise UsageError(f"{question} There is no terminal to ask at, so nothing was changed. Add --yes to go ahead")
    return (await call.terminal.ask(f"{question} [y/N] ") or "").lower() in ("y", "yes")


async def steer_all(
    call: Invocation,
    verb: str,
    wanted: Wanted,
    default_statuses: Sequence[str],
    steer: Callable[[Runs, str], Awaitable[None]],
    *,
    yes: bool,
) -> int:
    """It acts on the runs that it counted, and follows each until it is at rest. One refusal stops no other run."""
    outcomes: dict[str, JsonObject] = {}
    with interruptible(call):
        async with call.runs() as runs:
            ids = [run.id async for run in runs.find_all(replace(wanted, statuses=wanted.statuses or default_statuses))]
            if ids and not await confirmed(call, f"{verb} {counted(len(ids), 'run')}?", yes=yes):
                call.terminal.note("Nothing was changed.")
                return FAILED
            oldest_first = reversed(ids)

            async def work() -> None:
                for id in oldest_first:
                    try:
                        await steer(runs, id)
                        outcomes[id] = {"id": id, "status": (await runs.settled(id))["status"]}
                    except UsageError as error:
                        outcomes[id] = {"id": id, "status": "refused", "error": error.message}
                        call.terminal.note(f"{id}: {error.message}", "yellow")

            await asyncio.gather(*(work() for _ in range(AT_ONCE)))
    counts = Counter(outcome["status"] for outcome in outcomes.values())
    summary = ", ".join(f"{count:,} {status}" for status, count in counts.most_common())
    text = f"{counted(len(ids), 'run')} fit: {summary}." if ids else "No run fits."
    call.terminal.result([outcomes[id] for id in ids], text)
    return FAILED if counts["refused"] or counts["failed"] else 0
