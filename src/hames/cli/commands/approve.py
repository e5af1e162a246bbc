"""Approve what a run asks to do, then follow it."""

from hames.cli.command import CommentOption, Invocation, OutOption, RunArgument, WaitArgument, client_command
from hames.cli.following import steer_and_follow


@client_command
async def main(
    call: Invocation, run: RunArgument, wait: WaitArgument = None, comment: CommentOption = None, out: OutOption = None
) -> int:
    return await steer_and_follow(call, run, lambda runs: runs.approve(run, wait, True, comment), out)
