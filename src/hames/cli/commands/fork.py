"""Start a new run from a step of another, on today's definitions."""

from typing import Annotated

import typer

from hames.cli.command import Invocation, OutOption, RunArgument, VersionOption, client_command
from hames.cli.following import act_and_follow
from hames.cli.terminal import one_line
from hames.cli.values import parse_json
from hames.journal import paths
from hames.journal.values import JsonObject
from hames.runs.interface import Runs


@client_command
async def main(
    call: Invocation,
    run: RunArgument,
    at: Annotated[str, typer.Option(metavar="PATH", help="The task or call to take again.")],
    model: Annotated[str | None, typer.Option(metavar="M", help="Put every question to this model.")] = None,
    version: VersionOption = None,
    output: Annotated[str | None, typer.Option(metavar="JSON", help="Use this as the outcome at PATH.")] = None,
    redo_effects: Annotated[bool, typer.Option("--redo-effects", help="Do the later effects again.")] = False,
    id: Annotated[str | None, typer.Option("--id", metavar="ID", help="The new run's id.")] = None,
    out: OutOption = None,
) -> int:
    request: JsonObject = {"at": at, "id": id, "version": version, "model": model, "redo_effects": redo_effects}
    if output is not None:
        request["output"] = parse_json(output, "--output")

    async def act(runs: Runs) -> str:
        forked = (await runs.fork(run, request)).id
        call.terminal.note(f"Run {forked} goes on from {at} of run {run}")
        if done := (await runs.events(forked))[0]["data"]["data"]:
            listed = one_line(", ".join(paths.shown(effect["path"]) for effect in done))
            call.terminal.note(f"These effects have happened, and only --redo-effects repeats them: {listed}", "yellow")
        return forked

    return await act_and_follow(call, act, out)
