"""Start a workflow or an agent, and follow it until it ends or needs someone."""

from typing import Annotated

import typer

from hames.cli.command import IdOption, Invocation, OutOption, ParamOption, TagOption, client_command
from hames.cli.following import act_and_follow
from hames.cli.values import parse_params
from hames.journal.values import parse_tags
from hames.runs.interface import Runs


@client_command
async def main(
    call: Invocation,
    name: Annotated[str, typer.Argument(metavar="NAME", help="A workflow or an agent, as name or name@version.")],
    message: Annotated[str | None, typer.Argument(metavar="MESSAGE", help="What to say to an agent.")] = None,
    pairs: ParamOption = None,
    params: Annotated[str | None, typer.Option(metavar="JSON", help="Params as an object, or @FILE.")] = None,
    id: IdOption = None,
    thread: Annotated[str | None, typer.Option(metavar="T", help="Take a turn in this conversation.")] = None,
    tag: TagOption = None,
    priority: Annotated[int | None, typer.Option(metavar="N", help="Among queued runs, higher goes first.")] = None,
    start_at: Annotated[
        str | None, typer.Option(metavar="TIME", help="An ISO 8601 time, or a delay such as 10m.")
    ] = None,
    out: OutOption = None,
    detach: Annotated[bool, typer.Option("--detach", help="Only queue it, for a worker or for resume.")] = False,
) -> int:
    async def start(runs: Runs) -> str:
        values = parse_params(pairs or [], params, await runs.params_schema(name) if pairs else None)
        run = await runs.start(
            name,
            values,
            message=message,
            id=id,
            thread=thread,
            tags=parse_tags(tag, "="),
            priority=priority,
            start_at=start_at,
            detach=detach,
        )
        if not detach:
            call.terminal.note(f"Run {run.id} of {run.name}", "bold")
        return run.id

    return await act_and_follow(call, start, out, starts=True, detach=detach)
