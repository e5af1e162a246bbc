"""Copying a SQLite store into PostgreSQL."""

from hames.errors import Conflict, UsageError
from hames.store.database import Transaction
from hames.store.presence import FilePresence
from hames.store.store import Store
from hames.store.tables import describe_tables

ROWS_AT_ONCE = 2000
BLOBS_AT_ONCE = 20
# A command that only looked at the new store may have left rows in these, and none of them can clash.
_MAY_HAVE_ROWS = ("blobs", "blob_holders", "shared_values")


async def copy_to_postgres(source: Store, target: Store, now: float) -> dict[str, int]:
    """Copy every table in one transaction, while nothing can write to the source. Returns each table's row count."""
    if not isinstance(source.presence, FilePresence):
        raise UsageError("only a SQLite store can be copied")
    await _require_no_workers(source.presence)
    for dead_owner in await source.runs.owners():
        await source.runs.take_from(dead_owner, now)
    tables, target_tables = await describe_tables(source.database), await describe_tables(target.database)
    common = {
        table: {column: kind for column, kind in target_tables[table].items() if column in columns}
        for table, columns in tables.items()
        if table in target_tables  # what one database alone has is an index, or the like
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


async def _require_no_workers(presence: FilePresence) -> None:
    for worker in presence.workers():
        if await presence.is_alive(worker, lease_s=float("inf")):
            raise Conflict("a Hames process is using this store. Stop it first, or its runs would go on in both stores")
