"""Stop a run, and follow it until it has stopped."""

from hames.cli.command import RunArgument, client_command
from hames.cli.following import steer_and_follow
from hames.cli.invocation import Invocation


@client_command
async def main(call: Invocation, run: RunArgument) -> int:
    return await steer_and_follow(call, run, lambda client: client.cancel(run))
