"""Erase finished runs that are past retention."""

from hames.cli.command import AgeOption, Invocation, command, time_before
from hames.cli.terminal import counted
from hames.errors import UsageError


@command
async def main(call: Invocation, older_than: AgeOption = None) -> None:
    from hames.store.maintenance.erasure import prune

    async with call.existing_store() as (store, settings):
        if (age := settings.archive.retention if older_than is None else older_than) is None:
            raise UsageError("give --older-than, or set retention under [archive] in hames.toml")
        erased = await prune(store, time_before(age))
    call.terminal.result({"erased": erased}, f"Erased {counted(erased, 'run')}.")
