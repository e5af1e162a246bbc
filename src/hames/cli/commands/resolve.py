"""Say what became of an effect that is in doubt, then follow the run."""

from typing import Annotated

import typer

from hames.cli.command import Invocation, OutOption, RunArgument, WaitArgument, client_command
from hames.cli.following import steer_and_follow
from hames.cli.values import parse_json
from hames.errors import UsageError
from hames.runs.interface import Resolution, Runs


@client_command
async def main(
    call: Invocation,
    run: RunArgument,
    wait: WaitArgument = None,
    done: Annotated[str | None, typer.Option(metavar="JSON", help="It happened, with this output.")] = None,
    retry: Annotated[bool, typer.Option("--retry", help="It did not happen; try it again.")] = False,
    fail: Annotated[bool, typer.Option("--fail", help="Fail the step.")] = False,
    out: OutOption = None,
) -> int:
    if (done is not None) + retry + fail != 1:
        raise UsageError("give exactly one of --done JSON, --retry and --fail")
    resolution: Resolution = "retry" if retry else "fail" if fail else "done"
    output = None if done is None else parse_json(done, "--done")

    async def resolve(runs: Runs) -> None:
        for warning in await runs.resolve(run, wait, resolution, output):
            call.terminal.note(f"{warning[0].upper()}{warning[1:]}: {call.spell('retry', run)}", "yellow")

    return await steer_and_follow(call, run, resolve, out)
