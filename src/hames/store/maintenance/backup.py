"""Copying a SQLite store: an online backup to a file, or a copy into PostgreSQL."""

import asyncio
import os
from contextlib import closing
from pathlib import Path

import apsw

from hames.errors import Conflict, UsageError
from hames.store.archive.buckets import sync_folder
from hames.store.drivers.database import Transaction
from hames.store.drivers.liveness import FileLiveness
from hames.store.drivers.schema import describe_tables
from hames.store.drivers.sqlite import BUSY_TIMEOUT_MS
from hames.store.store import Store

ROWS_AT_ONCE = 2000
BLOBS_AT_ONCE = 20
# A command that only read the new store may have left rows in these tables. Such rows cannot conflict.
_MAY_HAVE_ROWS = ("blobs", "blob_holders", "shared_values")


async def back_up(source: Path, destination: Path) -> None:
    """Write one consistent state of a store to a new file, while other processes go on writing.

    The store is not opened as a `Store`, which would migrate it. A backup is the way back to the earlier release.
    """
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
                backup.step()  # Copy all pages in one step, so that no write can restart the backup.
        partial.replace(destination)
        sync_folder(destination.parent)
    finally:
        partial.unlink(missing_ok=True)


async def copy_to_postgres(source: Store, target: Store, now: float) -> dict[str, int]:
    """Copy every table in one transaction, while nothing can write to the source. Returns each table's row count."""
    if not isinstance(source.liveness, FileLiveness):
        raise UsageError("only a SQLite store can be copied")
    if await source.liveness.has_workers():
        raise Conflict("a Hames process is using this store. Stop it first, or its runs would go on in both stores")
    for dead_owner in await source.runs.owners():
        await source.runs.take_from(dead_owner, now)
    tables, target_tables = await describe_tables(source.database), await describe_tables(target.database)
    common = {
        table: {column: kind for column, kind in target_tables[table].items() if column in columns}
        for table, columns in tables.items()
        if table in target_tables  # A table that only one database has holds no data to copy.
    }

    async def copy_all(reading: Transaction, writing: Transaction) -> dict[str, int]:
        await writing.execute_script(f"LOCK TABLE {', '.join(common)} IN EXCLUSIVE MODE")
        for table in common:
            if table not in _MAY_HAVE_ROWS and await writing.execute(f"SELECT 1 FROM {table} LIMIT 1"):
                raise Conflict(f"the PostgreSQL store is not empty: it has rows in {table}. Copy into a new database")
        counts = {table: await _copy_table(reading, writing, table, columns) for table, columns in common.items()}
        await writing.execute_script(f"ANALYZE {', '.join(common)}")
        return counts

    return await source.database.transact(
        lambda reading: target.database.transact(lambda writing: copy_all(reading, writing))
    )


async def _copy_table(reading: Transaction, writing: Transaction, table: str, columns: dict[str, str]) -> int:
    names = ", ".join(columns)
    select = f"SELECT rowid, {names} FROM {table} WHERE rowid > $1 ORDER BY rowid LIMIT $2"
    places = ", ".join(f"${number + 1}" for number in range(len(columns)))
    insert = f"INSERT INTO {table} ({names}) VALUES ({places}) ON CONFLICT DO NOTHING"
    is_boolean = [kind == "boolean" for kind in columns.values()]
    copied, last_rowid = 0, -1
    while rows := await reading.execute(select, last_rowid, BLOBS_AT_ONCE if table == "blobs" else ROWS_AT_ONCE):
        await writing.execute_many(insert, [list(map(_convert, row[1:], is_boolean)) for row in rows])
        copied, last_rowid = copied + len(rows), rows[-1][0]
    return copied


def _convert(value: object, is_boolean: bool) -> object:
    return bool(value) if is_boolean and value is not None else value
