"""Copy a SQLite store to a new file, while it is in use."""

from pathlib import Path
from typing import Annotated

import typer

from hames.cli.command import Invocation, command
from hames.errors import UsageError


@command
async def main(call: Invocation, file: Annotated[Path, typer.Argument(metavar="FILE")]) -> None:
    from hames.definitions.settings import load_settings
    from hames.store.maintenance.backup import back_up

    if (source := call.store_file(load_settings(call.folder))) is None:
        raise UsageError("only a SQLite store is backed up this way; for PostgreSQL, use pg_dump or pg_basebackup")
    await back_up(source, file)
    size = file.stat().st_size
    call.terminal.result({"file": str(file), "size": size}, f"Wrote {file} ({size:,} bytes).")
