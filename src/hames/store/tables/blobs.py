"""Content-addressed, compressed blobs, scoped to a tenant. A blob lives as long as something holds it.

Once only archived runs hold it, its row stays with empty data, and its contents are read from the archive.
"""

import asyncio
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace

from hames.errors import NotFound
from hames.journal import blobs
from hames.journal.blobs import LARGE_BYTES, Blob
from hames.journal.values import JsonObject
from hames.store.archive.bundles import Archive
from hames.store.commits import GroupCommit
from hames.store.drivers.database import Database, Transaction
from hames.store.tables.base import Table

FASTEST_COMPRESSION = 1
SNAPSHOT_TENANT = ""  # Snapshots of definitions belong to the project and to no tenant.
SNAPSHOT_HOLDER = "definitions:"

_LISTED = "tenant = $1 AND digest = ANY($2)"
_LOCK = f"SELECT 1 FROM blobs WHERE {_LISTED} ORDER BY digest FOR UPDATE"
_OF_BLOB = "held.tenant = blobs.tenant AND held.digest = blobs.digest"
_UNARCHIVED_HOLDER = (
    f"(SELECT held.holder FROM blob_holders AS held LEFT JOIN runs ON uid = held.holder WHERE {_OF_BLOB} "
    "AND (uid IS NULL OR archived_epoch < epoch) ORDER BY held.holder DESC LIMIT 1)"
)


class Blobs(Table):
    def __init__(self, database: Database, commits: GroupCommit, archive: Archive) -> None:
        super().__init__(database, commits)
        self._archive = archive

    async def put(self, tenant: str, holder: str, blob: Blob) -> None:
        ready = await compress_large([blob])
        await self._commits.write(lambda transaction: insert_blobs(transaction, tenant, holder, ready))

    async def get(self, tenant: str, digest: str) -> bytes:
        return (await self.get_many(tenant, [digest]))[digest]

    async def describe_held(self, holder: str) -> list[tuple[str, str | None, int]]:
        """The digest, content type and size of each blob that `holder` holds."""
        sql = "SELECT digest, content_type, size FROM blob_holders JOIN blobs USING (tenant, digest) WHERE holder = $1"
        return [(digest, content_type, size) for digest, content_type, size in await self._database.read(sql, holder)]

    async def get_many(self, tenant: str, digests: Iterable[str]) -> dict[str, bytes]:
        wanted = set(digests)
        small = f"SELECT digest, size, data FROM blobs WHERE {_LISTED} AND size <= {LARGE_BYTES}"
        rows = [*await self._database.read(small, tenant, sorted(wanted))]
        if large := wanted - {row[0] for row in rows}:
            rows += await self._database.scan(f"SELECT digest, size, data FROM blobs WHERE {_LISTED}", tenant, [*large])
        if missing := wanted - {row[0] for row in rows}:
            raise NotFound(f"the store has no file {min(missing)}")
        contents = {
            digest: await asyncio.to_thread(zlib.decompress, data) if size > LARGE_BYTES else zlib.decompress(data)
            for digest, size, data in rows
            if data
        }
        return contents | await self._archive.blobs(tenant, wanted - contents.keys())

    async def held_by(self, tenant: str, holder: str) -> list[str]:
        sql = "SELECT digest FROM blob_holders WHERE holder = $1 AND tenant = $2"
        return await self._read_column(sql, holder, tenant)

    async def fetch_back_shared(self, tenant: str, holder: str) -> None:
        """Before an archived run is erased, restore its blobs that an unarchived holder, such as a fork, needs."""
        rows = await self._database.read(
            f"SELECT digest, content_type FROM blobs WHERE {_LISTED} AND length(data) = 0 "
            f"AND {_UNARCHIVED_HOLDER} IS NOT NULL",
            *(tenant, await self.held_by(tenant, holder)),
        )
        for digest, content_type in rows:
            await self.put(tenant, holder, Blob(digest, await self.get(tenant, digest), content_type))

    async def restore(self, tenant: str, data: JsonObject) -> JsonObject:
        """An event's data, with its large fields loaded."""
        if blobs.REFERENCES not in data:
            return data
        return blobs.restore(data, await self.get_many(tenant, blobs.referenced(data)))


async def compress_large(new: Iterable[Blob]) -> list[Blob]:
    """Compress large blobs on a thread before a write. Inside the write, that would delay every other run."""
    return [
        replace(blob, compressed=await asyncio.to_thread(_compress, blob)) if needs_thread_to_compress(blob) else blob
        for blob in new
    ]


def needs_thread_to_compress(blob: Blob) -> bool:
    return blob.compressed is None and len(blob.data) > LARGE_BYTES


def _compress(blob: Blob) -> bytes:
    return zlib.compress(blob.data, FASTEST_COMPRESSION)


async def insert_blobs(transaction: Transaction, tenant: str, holder: str, new: Sequence[Blob]) -> None:
    digests = sorted({blob.digest for blob in new})
    # The lock keeps an existing blob from being archived or erased before its new holder is committed.
    rows = await transaction.execute(
        f"SELECT digest FROM blobs WHERE {_LISTED} AND length(data) > 0 ORDER BY digest FOR KEY SHARE", tenant, digests
    )
    stored = {row[0] for row in rows}
    insert = (
        "INSERT INTO blobs VALUES ($1, $2, $3, $4, $5) "
        "ON CONFLICT (tenant, digest) DO UPDATE SET data = excluded.data WHERE length(blobs.data) = 0"
    )
    small = []
    for blob in new:
        if blob.digest not in stored:
            row = (tenant, blob.digest, blob.content_type, len(blob.data), blob.compressed or _compress(blob))
            if len(row[-1]) > LARGE_BYTES:
                await transaction.execute_large(insert, *row)
            else:
                small.append(row)
    await transaction.execute_many(insert, small)
    await hold_blobs(transaction, tenant, holder, digests)


async def hold_blobs(transaction: Transaction, tenant: str, holder: str, digests: Iterable[str]) -> None:
    await transaction.execute_many(
        "INSERT INTO blob_holders VALUES ($1, $2, $3) ON CONFLICT DO NOTHING",
        [(holder, tenant, digest) for digest in digests],
    )


async def drop_archived_contents(transaction: Transaction, tenant: str, digests: list[str]) -> None:
    """Empty each of these blobs that only archived runs hold."""
    if digests:
        await transaction.execute(_LOCK, tenant, digests)
        await transaction.execute(
            f"UPDATE blobs SET data = $3 WHERE {_LISTED} AND length(data) > 0 AND {_UNARCHIVED_HOLDER} IS NULL",
            *(tenant, digests, b""),
        )


async def release_blobs(transaction: Transaction, tenant: str, holder: str) -> None:
    """Release all blobs that `holder` holds, and delete those that have no other holder."""
    rows = await transaction.execute(
        "DELETE FROM blob_holders WHERE holder = $1 AND tenant = $2 RETURNING digest", holder, tenant
    )
    if digests := [row[0] for row in rows]:
        await transaction.execute(_LOCK, tenant, digests)
        await transaction.execute(
            f"DELETE FROM blobs WHERE {_LISTED} AND NOT EXISTS (SELECT 1 FROM blob_holders AS held WHERE {_OF_BLOB})",
            *(tenant, digests),
        )


def uploader(user: str) -> str:
    """The holder of the blobs that a user uploaded."""
    return f"user:{user}"


class Owners(Table):
    """Looks up which user a thread or a file belongs to."""

    async def of_thread(self, tenant: str, thread: str) -> str | None:
        rows = await self._database.read("SELECT username FROM threads WHERE tenant = $1 AND id = $2", tenant, thread)
        return rows[0][0] if rows else None

    async def file_type(self, tenant: str, digest: str, user: str | None) -> str | None:
        """A file's content type. If `user` is given, that user must have uploaded it or own a run that holds it."""
        sql, args = "SELECT content_type FROM blobs WHERE tenant = $1 AND digest = $2", [tenant, digest]
        if user is not None:
            sql += (
                " AND EXISTS (SELECT 1 FROM blob_holders LEFT JOIN runs ON runs.uid = holder "
                "WHERE blob_holders.tenant = $1 AND digest = $2 AND (holder = $3 OR runs.username = $4))"
            )
            args += [uploader(user), user]
        rows = await self._database.scan(sql, *args)
        return rows[0][0] if rows else None
