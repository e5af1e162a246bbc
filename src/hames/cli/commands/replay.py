"""Check that today's definitions make the recorded requests of a run and its descendants."""

from pathlib import Path
from typing import Annotated

import typer

from hames.cli.command import Invocation, TenantOption, VersionOption, command
from hames.cli.exit_codes import FAILED
from hames.cli.terminal import counted
from hames.evals.replay import Replay
from hames.runs.recordings import replay_file, replay_tree


@command
async def main(
    call: Invocation,
    run: Annotated[str, typer.Argument(metavar="RUN", help="The run's id, or a file from `hames export`.")],
    version: VersionOption = None,
    strict: Annotated[bool, typer.Option("--strict", help="The run must also end as it did.")] = False,
    tenant: TenantOption = "default",
) -> int:
    if run.endswith(".json"):
        results = [await replay_file(Path(run), call.folder, version)]
    else:
        async with call.engine(makes_store=False) as engine:
            results = await replay_tree(engine, await engine.store.runs.get(tenant, run), version)
    own, *below = (result.to_json() for result in results)
    call.terminal.result(own | {"children": below} if below else own, "\n".join(map(_describe, results)))
    return FAILED if any(result.difference or (strict and result.ending) for result in results) else 0


def _describe(result: Replay) -> str:
    if result.difference:
        return f"Run {result.run} does not replay: {result.difference}"
    text = f"Run {result.run} replays: today's definitions make its {counted(result.requests, 'recorded request')}."
    return text + (f"\nBut {result.ending}" if result.ending else "")
