"""Answer a question that an agent has asked, then follow its run."""

from typing import Annotated

import typer

from hames.cli.command import Invocation, OutOption, RunArgument, client_command
from hames.cli.following import steer_and_follow


@client_command
async def main(
    call: Invocation,
    run: RunArgument,
    text: Annotated[str, typer.Argument(metavar="TEXT", help="The answer.")],
    wait: Annotated[
        str | None, typer.Option(metavar="ID", help="The question's id or path, if several are open.")
    ] = None,
    out: OutOption = None,
) -> int:
    return await steer_and_follow(call, run, lambda runs: runs.answer(run, wait, text), out)
