"""Show one run: its tasks, its output and what it waits for."""

from typing import Annotated

import typer

from hames.cli import report
from hames.cli.command import Invocation, OutOption, RunArgument, client_command
from hames.cli.files import make_folder
from hames.cli.following import save_output


@client_command
async def main(
    call: Invocation,
    run: RunArgument,
    out: OutOption = None,
    at: Annotated[str | None, typer.Option(metavar="PATH", help="As it stood after this task or call.")] = None,
) -> None:
    make_folder(out)
    async with call.runs() as runs:
        found = await runs.show(run)
        if at is None:
            text = None if call.terminal.json else report.details(call, found, await report.failure_of(runs, found))
            call.terminal.result(found, text)
        else:
            from hames.evals.moments import state_at

            events = await runs.events(run)
            found |= state_at(events, at)
            call.terminal.result(found, report.moment(found, events))
        if out:
            await save_output(call, runs, found, out)
