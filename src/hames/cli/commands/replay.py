"""Check that today's definitions make a run's recorded requests."""

from pathlib import Path
from typing import Annotated

import typer

from hames.cli.command import Invocation, TenantOption, VersionOption, command
from hames.cli.exit_codes import FAILED
from hames.cli.terminal import counted
from hames.runs.recordings import recording_of, replay_file, replay_today


@command
async def main(
    call: Invocation,
    run: Annotated[str, typer.Argument(metavar="RUN", help="The run's id, or a file from `hames export`.")],
    version: VersionOption = None,
    strict: Annotated[bool, typer.Option("--strict", help="The run must also end as it did.")] = False,
    tenant: TenantOption = "default",
) -> int:
    if run.endswith(".json"):
        result = await replay_file(Path(run), call.folder, version)
    else:
        async with call.engine(makes_store=False) as engine:
            recording = await recording_of(engine, await engine.store.runs.get(tenant, run))
            result = await replay_today(engine, recording, version)
    if difference := result.difference:
        text = f"Run {result.run} does not replay: {difference}"
    else:
        count = counted(result.requests, "recorded request")
        text = f"Run {result.run} replays: today's definitions make its {count}."
        text += f"\nBut {result.ending}" if result.ending else ""
    call.terminal.result(result.to_json(), text)
    return FAILED if difference or (strict and result.ending) else 0
