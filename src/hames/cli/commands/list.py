"""List runs, newest first; with --user, only that user's."""

from dataclasses import replace
from typing import Annotated

import typer

from hames.cli.command import client_command
from hames.cli.invocation import Invocation
from hames.cli.terminal import table
from hames.definitions.wording import unknown
from hames.errors import Forbidden, UsageError
from hames.journal.events import ENDED, PARKED
from hames.journal.values import JsonObject

STATUSES = ("queued", "running", *PARKED, *ENDED)


@client_command
async def main(
    call: Invocation,
    status: Annotated[list[str] | None, typer.Option(metavar="S", help="Only this status; may be repeated.")] = None,
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="Only this workflow or agent.")] = None,
    thread: Annotated[str | None, typer.Option(metavar="T", help="Only this conversation.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=100_000, metavar="N", help="At most this many.")] = 50,
) -> None:
    if strange := set(status or ()) - set(STATUSES):
        raise UsageError(unknown("status", min(strange), STATUSES))

    async def seen_by(viewer: Invocation) -> list[JsonObject]:
        async with viewer.runs() as client:
            return await client.newest(limit, statuses=status or (), name=name, thread=thread, user=call.user)

    try:
        runs = await seen_by(call)
    except Forbidden:
        if not call.user or call.roles:
            raise
        runs = await seen_by(replace(call, user=None))  # a key that may not act for a user may still read their runs
    rows = [(run["id"], run["name"], run["status"], run["user"], run["created_at"]) for run in runs]
    call.terminal.result(runs, table([("ID", "NAME", "STATUS", "USER", "STARTED"), *rows]) if runs else "")
    if len(runs) in (0, limit):
        call.terminal.note(f"These are the newest {limit}; --limit shows more." if runs else "There are no runs.")
