"""Erase a run, or all that a user has, from the store and the archive."""

from typing import Annotated

import typer

from hames.cli.command import Invocation, command
from hames.cli.terminal import counted
from hames.errors import NotFound, UsageError
from hames.journal.values import require_label


@command
async def main(
    call: Invocation,
    run: Annotated[str | None, typer.Argument(metavar="RUN", help="The run's id.")] = None,
    user: Annotated[
        str | None, typer.Option("--all-of", metavar="USER", help="Erase this user's runs, threads, files and keys.")
    ] = None,
    tenant: Annotated[str, typer.Option(metavar="T", help="The tenant of that run or user.")] = "default",
    actor: Annotated[str | None, typer.Option("--user", hidden=True)] = None,
) -> None:
    from hames.store.maintenance.erasure import erase_run, erase_user

    if actor is not None:  # In other commands --user names who acts, so it may be typed here out of habit.
        raise UsageError("erase takes no --user; name a run or, to erase all that a user has, --all-of USER")
    if (run is None) == (user is None):
        raise UsageError("name either a run or --all-of USER")
    require_label(tenant, "a tenant's name")
    async with call.existing_store() as (store, _):
        if user is not None:
            erased = await erase_user(store, tenant, require_label(user, "a user's name"))
            text = f"Erased {counted(erased, 'run')} of {user}, and any threads, files and keys."
        elif record := await store.runs.find(tenant, require_label(run or "", "a run's id")):
            await erase_run(store, record)
            erased, text = 1, f"Erased run {run}."
        else:
            raise NotFound(f"there is no run {run!r}")
    call.terminal.result({"erased": erased}, text)
