"""The base of the table classes."""

from typing import Any

from hames.store.commits import GroupCommit
from hames.store.drivers.database import Database


class Table:
    """Reads go straight to the database, and writes go through the group commit."""

    def __init__(self, database: Database, commits: GroupCommit) -> None:
        self._database = database
        self._commits = commits

    async def _read_column(self, sql: str, *args: Any) -> list[Any]:
        return [value for (value,) in await self._database.read(sql, *args)]


def containing(text: str) -> str:
    """A pattern for `LIKE ... ESCAPE '!'` that matches whatever holds this text."""
    return "%" + text.replace("!", "!!").replace("%", "!%").replace("_", "!_") + "%"
