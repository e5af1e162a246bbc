"""An online backup of a SQLite store."""

import asyncio
import os
from contextlib import closing
from pathlib import Path

import apsw

from hames.errors import Conflict, UsageError
from hames.store.archive.buckets import sync_folder
from hames.store.sqlite import BUSY_TIMEOUT_MS, SqliteDatabase
from hames.store.store import Store


async def back_up(store: Store, destination: Path) -> None:
    """Write one consistent state of the store to a new file, while other processes go on writing."""
    if not (isinstance(store.database, SqliteDatabase) and (source := store.database.path)):
        raise UsageError("only a SQLite store is backed up this way; for PostgreSQL, use pg_dump or pg_basebackup")
    if destination.exists():
        raise Conflict(f"{destination} exists; a backup goes to a new file")
    try:
        await asyncio.to_thread(_back_up, source, destination)
    except (OSError, apsw.Error) as error:
        raise UsageError(f"cannot write the backup {destination}: {error}") from error


def _back_up(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    partial = destination.with_name(f"{destination.name}.{os.getpid()}.partial")
    partial.touch(mode=0o600)
    try:
        with closing(apsw.Connection(str(source))) as original, closing(apsw.Connection(str(partial))) as copy:
            original.set_busy_timeout(BUSY_TIMEOUT_MS)
            with copy.backup("main", original, "main") as backup:
                backup.step()  # every page in one step, so that no write makes it start over
        partial.replace(destination)
        sync_folder(destination.parent)
    finally:
        partial.unlink(missing_ok=True)
