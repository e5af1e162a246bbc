"""What tables a store has, for work that must cover those of later migrations too."""

from hames.store.database import Database
from hames.store.schema import table_names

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


async def describe_tables(database: Database) -> dict[str, dict[str, str]]:
    """Each table's columns, and their types. Another application's tables in the same schema are left out."""
    ours = table_names()
    tables: dict[str, dict[str, str]] = {}
    for table, column, column_type in await database.scan(_COLUMNS[database.dialect]):
        if table in ours:
            tables.setdefault(table, {})[column] = column_type
    return tables
