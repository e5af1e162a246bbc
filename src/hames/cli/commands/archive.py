"""Move finished runs from the store to the archive."""

from hames.cli.command import AgeOption, Invocation, command, time_before
from hames.cli.terminal import counted
from hames.errors import UsageError


@command
async def main(call: Invocation, older_than: AgeOption = None) -> None:
    from hames.store.archive.mover import archive_runs
    from hames.store.maintenance.erasure import delete_erased_objects

    async with call.existing_store() as (store, settings):
        if settings.archive.url is None:
            raise UsageError("there is no archive: set url under [archive] in hames.toml", code="no_archive")
        moved = await archive_runs(store, time_before(settings.archive.after if older_than is None else older_than))
        await delete_erased_objects(store)
    call.terminal.result({"archived": moved}, f"Archived {counted(moved, 'run')} to {settings.archive.url}.")
