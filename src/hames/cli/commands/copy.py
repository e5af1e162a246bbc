"""Copy a SQLite store into PostgreSQL, waiting runs included."""

from typing import Annotated

import typer

from hames.cli.command import Invocation, command
from hames.cli.terminal import counted
from hames.clock import Clock
from hames.errors import UsageError


@command
async def main(
    call: Invocation, url: Annotated[str, typer.Argument(metavar="URL", help="A new store's postgresql:// URL.")]
) -> None:
    from hames.store.maintenance.backup import copy_to_postgres
    from hames.store.store import POSTGRES_SCHEMES, open_store

    if not url.startswith(POSTGRES_SCHEMES):
        raise UsageError("the URL must start with postgresql://", code="bad_store")
    clock = Clock()
    async with call.existing_store() as (old, _), await open_store(url, call.folder, clock) as new:
        rows = await copy_to_postgres(old, new, clock.now())
    call.terminal.result({"rows": rows}, f"Copied {counted(rows['runs'], 'run')}: {sum(rows.values()):,} rows in all.")
    call.terminal.note("Now set `store` in hames.toml. Do not use the SQLite store again: its runs would go on twice.")
