"""Whose threads and files are whose."""

from hames.store.database import Database


def uploader(user: str) -> str:
    """The holder of the blobs that a user uploaded."""
    return f"user:{user}"


class Owners:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def of_thread(self, tenant: str, thread: str) -> str | None:
        rows = await self._database.read("SELECT username FROM threads WHERE tenant = $1 AND id = $2", tenant, thread)
        return rows[0][0] if rows else None

    async def file_type(self, tenant: str, digest: str, user: str | None) -> str | None:
        """A file's content type, if it exists and `user` uploaded it or has a run that holds it. None: any user."""
        sql, args = "SELECT content_type FROM blobs WHERE tenant = $1 AND digest = $2", [tenant, digest]
        if user is not None:
            sql += (
                " AND EXISTS (SELECT 1 FROM blob_holders LEFT JOIN runs ON runs.uid = holder "
                "WHERE blob_holders.tenant = $1 AND digest = $2 AND (holder = $3 OR runs.username = $4))"
            )
            args += [uploader(user), user]
        rows = await self._database.scan(sql, *args)
        return rows[0][0] if rows else None
