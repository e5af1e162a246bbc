"""Stop a run, and follow it until it has stopped."""

from typing import Annotated

import typer

from hames.cli.command import Invocation, RunArgument, client_command
from hames.cli.following import steer_and_follow


@client_command
async def main(
    call: Invocation,
    run: RunArgument,
    force: Annotated[bool, typer.Option("--force", help="Do not wait up to 10 s for effects in flight.")] = False,
) -> int:
    return await steer_and_follow(call, run, lambda runs: runs.cancel(run, force=force))
