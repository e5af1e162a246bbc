"""Show one run: its tasks, its output and what it waits for."""

from typing import Annotated

import typer

from hames.cli import report
from hames.cli.command import RunArgument, client_command
from hames.cli.failures import failure_of
from hames.cli.files import OutOption, make_folder
from hames.cli.following import save_output
from hames.cli.invocation import Invocation


@client_command
async def main(
    call: Invocation,
    run: RunArgument,
    out: OutOption = None,
    at: Annotated[str | None, typer.Option(metavar="PATH", help="As it stood after this task or call.")] = None,
) -> None:
    make_folder(out)
    async with call.client() as client:
        found = await client.run(run)
        if at is None:
            text = None if call.terminal.json else report.details(call, found, await failure_of(client, found))
            call.terminal.result(found, text)
        else:
            from hames.evals.moments import state_at

            events = await client.events(run)
            found |= state_at(events, at)
            call.terminal.result(found, report.moment(found, events))
        if out:
            await save_output(call, client, found, out)
