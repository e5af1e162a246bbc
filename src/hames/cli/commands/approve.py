"""Approve what a run asks to do, then follow it."""

from typing import Annotated

import typer

from hames.cli.command import CommentOption, Invocation, OutOption, RunArgument, WaitArgument, client_command
from hames.cli.following import steer_and_follow
from hames.cli.values import parse_json
from hames.errors import UsageError


@client_command
async def main(
    call: Invocation,
    run: RunArgument,
    wait: WaitArgument = None,
    comment: CommentOption = None,
    args: Annotated[str | None, typer.Option(metavar="JSON", help="Use these arguments instead, or @FILE.")] = None,
    out: OutOption = None,
) -> int:
    changed = None if args is None else parse_json(args, "--args")
    if args is not None and not isinstance(changed, dict):
        raise UsageError("--args must be a JSON object, with all of the call's arguments", code="bad_arguments")
    return await steer_and_follow(call, run, lambda runs: runs.approve(run, wait, True, comment, changed), out)
