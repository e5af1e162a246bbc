"""What users put into a thread's workspace. A run copies it into its own journal when it next uses the workspace."""

from typing import NamedTuple

from hames.errors import NotFound
from hames.journal.blobs import Blob
from hames.store.commits import GroupCommit
from hames.store.drivers.database import Database, Transaction
from hames.store.tables.base import Table

_OF_THREAD = "tenant = $1 AND thread = $2"


class Upload(NamedTuple):
    path: str
    number: int
    digest: str | None  # It is None if the user deleted the file.
    size: int


class ThreadUploads(Table):
    def __init__(self, database: Database, commits: GroupCommit, tenant: str, thread: str) -> None:
        super().__init__(database, commits)
        self._key = tenant, thread

    async def put(self, path: str, content: Blob | None, *, user: str, expected_owner: str | None) -> None:
        """A new thread becomes `user`'s, as it would with a run. An upload takes no turn of the thread."""

        async def work(transaction: Transaction) -> None:
            # This also locks the thread's row, so that uploads commit in the order of their numbers.
            [(owner,)] = await transaction.execute(
                "INSERT INTO threads VALUES ($1, $2, $3, 0) ON CONFLICT (tenant, id) "
                "DO UPDATE SET turns = threads.turns RETURNING username",
                *(*self._key, user),
            )
            if expected_owner not in (None, owner):
                raise NotFound(f"there is no thread {self._key[1]!r}")
            [(latest,)] = await transaction.execute(
                f"SELECT MAX(number) FROM thread_uploads WHERE {_OF_THREAD}", *self._key
            )
            await transaction.execute(f"DELETE FROM thread_uploads WHERE {_OF_THREAD} AND path = $3", *self._key, path)
            digest, data = (content.digest, content.data) if content else (None, b"")
            row = *self._key, path, (latest or 0) + 1, digest, len(data), data
            await transaction.execute_large("INSERT INTO thread_uploads VALUES ($1, $2, $3, $4, $5, $6, $7)", *row)

        await self._commits.write(work)

    async def after(self, number: int) -> list[Upload]:
        sql = (
            f"SELECT path, number, digest, size FROM thread_uploads WHERE {_OF_THREAD} AND number > $3 ORDER BY number"
        )
        return [Upload(*row) for row in await self._database.read(sql, *self._key, number)]

    async def content(self, path: str) -> bytes | None:
        sql = f"SELECT data FROM thread_uploads WHERE {_OF_THREAD} AND path = $3 AND digest IS NOT NULL"
        return next((bytes(data) for (data,) in await self._database.scan(sql, *self._key, path)), None)
