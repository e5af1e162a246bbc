"""Copy a SQLite store to a new file, while it is in use."""

from pathlib import Path
from typing import Annotated

import typer

from hames.cli.command import Invocation, command


@command
async def main(call: Invocation, file: Annotated[Path, typer.Argument(metavar="FILE")]) -> None:
    from hames.store.maintenance.backup import back_up

    async with call.existing_store() as (store, _):
        await back_up(store, file)
    size = file.stat().st_size
    call.terminal.result({"file": str(file), "size": size}, f"Wrote {file} ({size:,} bytes).")
