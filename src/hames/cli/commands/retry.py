"""Go on with a failed or cancelled run from the steps that failed."""

from hames.cli.command import Invocation, OutOption, RunArgument, client_command
from hames.cli.following import steer_and_follow


@client_command
async def main(call: Invocation, run: RunArgument, out: OutOption = None) -> int:
    return await steer_and_follow(call, run, lambda runs: runs.retry(run), out)
