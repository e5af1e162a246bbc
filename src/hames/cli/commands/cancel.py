"""Stop a run, or all that fit some filters, and follow it until it has stopped."""

from typing import Annotated

import typer

from hames.cli.bulk import is_bulk, steer_all
from hames.cli.command import (
    Invocation,
    NameOption,
    StatusOption,
    TagOption,
    ThreadOption,
    YesOption,
    client_command,
)
from hames.cli.following import steer_and_follow
from hames.journal.events import PARKED
from hames.journal.values import parse_tags
from hames.runs.interface import Wanted


@client_command
async def main(
    call: Invocation,
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="The run's id. Or choose runs by the filters.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Do not wait up to 10 s for effects in flight.")] = False,
    status: StatusOption = None,
    name: NameOption = None,
    thread: ThreadOption = None,
    tag: TagOption = None,
    yes: YesOption = False,
) -> int:
    wanted = Wanted(status or (), name, None, thread, parse_tags(tag, "="))
    if is_bulk(run, wanted):
        unended = ("queued", "running", *PARKED)
        return await steer_all(call, "Cancel", wanted, unended, lambda runs, id: runs.cancel(id, force=force), yes=yes)
    return await steer_and_follow(call, run or "", lambda runs: runs.cancel(run or "", force=force))
