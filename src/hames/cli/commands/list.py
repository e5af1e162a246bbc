"""List runs, newest first; with --user, only that user's."""

from dataclasses import replace
from typing import Annotated

import typer

from hames.cli.command import Invocation, NameOption, StatusOption, TagOption, ThreadOption, client_command
from hames.cli.terminal import table
from hames.definitions.wording import unknown
from hames.errors import Forbidden, UsageError
from hames.journal.values import JsonObject, parse_tags
from hames.runs.interface import STATUSES


@client_command
async def main(
    call: Invocation,
    status: StatusOption = None,
    name: NameOption = None,
    thread: ThreadOption = None,
    tag: TagOption = None,
    limit: Annotated[int, typer.Option(min=1, max=100_000, metavar="N", help="At most this many.")] = 50,
) -> None:
    if invalid := set(status or ()) - set(STATUSES):
        raise UsageError(unknown("status", min(invalid), STATUSES))

    async def seen_by(viewer: Invocation) -> list[JsonObject]:
        async with viewer.runs() as runs:
            return await runs.newest(
                limit, statuses=status or (), name=name, thread=thread, user=call.user, tags=parse_tags(tag, "=")
            )

    try:
        found = await seen_by(call)
    except Forbidden:
        if not call.user or call.roles:
            raise
        # A key that may not act for a user may still be allowed to read that user's runs.
        found = await seen_by(replace(call, user=None))
    rows = [(run["id"], run["name"], run["status"], run["user"], run["created_at"]) for run in found]
    call.terminal.result(found, table([("ID", "NAME", "STATUS", "USER", "STARTED"), *rows]) if found else "")
    if len(found) in (0, limit):
        call.terminal.note(f"These are the newest {limit}; --limit shows more." if found else "There are no runs.")
