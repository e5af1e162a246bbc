"""Applying the files in migrations/ in order, and describing the resulting tables. A released file never changes.

`0002_name.sql` runs on every database. `0002_name.sqlite.sql` and `0002_name.postgres.sql` run only on the named one.
"""

import logging
import re
from importlib.resources import files
from importlib.resources.abc import Traversable

from hames.errors import UsageError
from hames.store.commits import GroupCommit
from hames.store.drivers.database import Database, Liveness, Transaction

_MIGRATIONS = files("hames.store") / "migrations"
_IS_SET_UP = {
    "sqlite": "SELECT 1 FROM sqlite_master WHERE name = 'schema_versions'",
    "postgres": "SELECT 1 WHERE to_regclass('schema_versions') IS NOT NULL",
}
_MIGRATION_LOCK = "SELECT pg_advisory_xact_lock(7285)"
_COLUMNS = {
    "sqlite": """
        SELECT listed.name, info.name, lower(info.type)
        FROM pragma_table_list AS listed JOIN pragma_table_info(listed.name) AS info
        WHERE listed.schema = 'main' AND listed.type = 'table'
        ORDER BY listed.name, info.cid
    """,
    "postgres": """
        SELECT table_name::text, column_name::text, data_type::text
        FROM information_schema.columns JOIN information_schema.tables USING (table_schema, table_name)
        WHERE table_schema = current_schema() AND table_type = 'BASE TABLE' AND is_generated = 'NEVER'
        ORDER BY table_name, ordinal_position
    """,
}
_IN_USE = (
    "the store must be migrated, and a process of an earlier release is still using it. "
    "Stop every such server, worker and application, and try again"
)

log = logging.getLogger("hames.store")


async def migrate(
    database: Database, commits: GroupCommit, folder: Traversable | None = None, liveness: Liveness | None = None
) -> None:
    """With `liveness`, it refuses while an earlier release is at work, whose runs the new tables would fail."""
    scripts = _scripts(folder or _MIGRATIONS, database.dialect)

    async def apply_missing(transaction: Transaction) -> bool:
        if database.dialect == "postgres":
            await transaction.execute(_MIGRATION_LOCK)
        await transaction.execute_script("CREATE TABLE IF NOT EXISTS schema_versions (version BIGINT PRIMARY KEY)")
        applied = {row[0] for row in await transaction.execute("SELECT version FROM schema_versions")}
        if unknown := applied - scripts.keys():
            raise UsageError(
                f"this store has schema version {max(unknown)}, and this Hames knows up to {max(scripts)}: upgrade it",
                code="newer_store",
            )
        is_upgrade = bool(applied and scripts.keys() - applied)
        # Under the lock, a worker cannot be one of today's release that has just migrated the store itself.
        if is_upgrade and liveness and await liveness.has_workers():
            raise UsageError(_IN_USE, code="store_in_use")
        for version in sorted(scripts.keys() - applied):
            for script in scripts[version]:
                await transaction.execute_script(script.read_text("utf-8"))
            await transaction.execute("INSERT INTO schema_versions VALUES ($1)", version)
        return is_upgrade

    # An up-to-date store opens without the write lock.
    set_up = await database.read(_IS_SET_UP[database.dialect])
    if set_up and {row[0] for row in await database.read("SELECT version FROM schema_versions")} == scripts.keys():
        return
    if await commits.write(apply_missing):
        log.warning("the store was migrated to schema version %d; earlier releases cannot open it", max(scripts))


def _scripts(folder: Traversable, dialect: str) -> dict[int, list[Traversable]]:
    scripts: dict[int, list[Traversable]] = {}
    for script in sorted(folder.iterdir(), key=lambda script: script.name.count(".")):
        stem, *suffixes = script.name.split(".")
        for_version = scripts.setdefault(int(stem.partition("_")[0]), [])
        if suffixes in (["sql"], [dialect, "sql"]):
            for_version.append(script)
    return scripts


async def describe_tables(database: Database) -> dict[str, dict[str, str]]:
    """Each table's columns, and their types. Another application's tables in the same schema are left out."""
    scripts = "\n".join(script.read_text("utf-8") for script in _MIGRATIONS.iterdir())
    ours = set(re.findall(r"CREATE TABLE (?:IF NOT EXISTS )?(\w+)", scripts))
    tables: dict[str, dict[str, str]] = {}
    for table, column, column_type in await database.scan(_COLUMNS[database.dialect]):
        if table in ours:
            tables.setdefault(table, {})[column] = column_type
    return tables
