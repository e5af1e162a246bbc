"""List runs, newest first."""

from typing import Annotated

import typer

from hames.cli.command import client_command
from hames.cli.invocation import Invocation
from hames.cli.terminal import table
from hames.definitions.wording import unknown
from hames.errors import UsageError
from hames.journal.events import ENDED, PARKED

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
    async with call.client() as client:
        runs = await client.runs(limit, statuses=status or (), name=name, thread=thread)
    rows = [(run["id"], run["name"], run["status"], run["user"], run["created_at"]) for run in runs]
    call.terminal.result(runs, table([("ID", "NAME", "STATUS", "USER", "STARTED"), *rows]) if runs else "")
    if len(runs) in (0, limit):
        call.terminal.note(f"These are the newest {limit}; --limit shows more." if runs else "There are no runs.")
