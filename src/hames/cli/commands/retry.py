"""Go on with a failed or cancelled run, or all that fit some filters, from the steps that failed."""

from typing import Annotated

import typer

from hames.cli.bulk import is_bulk, steer_all
from hames.cli.command import (
    Invocation,
    NameOption,
    OutOption,
    StatusOption,
    TagOption,
    ThreadOption,
    YesOption,
    client_command,
)
from hames.cli.following import steer_and_follow
from hames.journal.values import parse_tags
from hames.runs.interface import Wanted


@client_command
async def main(
    call: Invocation,
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="The run's id. Or choose runs by the filters.")
    ] = None,
    out: OutOption = None,
    status: StatusOption = None,
    name: NameOption = None,
    thread: ThreadOption = None,
    tag: TagOption = None,
    yes: YesOption = False,
) -> int:
    wanted = Wanted(status or (), name, None, thread, parse_tags(tag, "="))
    if is_bulk(run, wanted):
        return await steer_all(call, "Retry", wanted, ["failed"], lambda runs, id: runs.retry(id), yes=yes)
    return await steer_and_follow(call, run or "", lambda runs: runs.retry(run or ""), out)
