"""Send a run a signal, then follow it."""

from typing import Annotated

import typer

from hames.cli.command import Invocation, OutOption, RunArgument, client_command
from hames.cli.following import steer_and_follow
from hames.cli.values import parse_json


@client_command
async def main(
    call: Invocation,
    run: RunArgument,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The signal's name.")],
    data: Annotated[str, typer.Argument(metavar="JSON", help="Its data, or @FILE.")] = "null",
    out: OutOption = None,
) -> int:
    value = parse_json(data, "the signal's data")
    return await steer_and_follow(call, run, lambda runs: runs.signal(run, name, value), out)
