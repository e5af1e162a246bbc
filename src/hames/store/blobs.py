"""Content-addressed, compressed blobs, scoped to a tenant. A blob lives as long as something holds it."""

import zlib
from collections.abc import Iterable, Sequence

from hames.errors import NotFound
from hames.journal import blobs
from hames.journal.blobs import Blob
from hames.journal.values import JsonObject
from hames.store.commits import GroupCommit
from hames.store.database import Database, Transaction

FASTEST_COMPRESSION = 1


class Blobs:
    def __init__(self, database: Database, commits: GroupCommit) -> None:
        self._database = database
        self._commits = commits

    async def put(self, tenant: str, holder: str, blob: Blob) -> None:
        await self._commits.write(lambda transaction: insert_blobs(transaction, tenant, holder, [blob]))

    async def get(self, tenant: str, digest: str) -> bytes:
        return (await self.get_many(tenant, [digest]))[digest]

    async def get_many(self, tenant: str, digests: Iterable[str]) -> dict[str, bytes]:
        wanted = set(digests)
        rows = await self._database.read(
            "SELECT digest, data FROM blobs WHERE tenant = $1 AND digest = ANY($2)", tenant, sorted(wanted)
        )
        contents = {digest: zlib.decompress(data) for digest, data in rows}
        if missing := wanted - contents.keys():
            raise NotFound(f"the store has no file {min(missing)}")
        return contents

    async def restore(self, tenant: str, data: JsonObject) -> JsonObject:
        """An event's data, with its large fields loaded."""
        if blobs.REFERENCES not in data:
            return data
        return blobs.restore(data, await self.get_many(tenant, blobs.referenced(data)))


async def insert_blobs(transaction: Transaction, tenant: str, holder: str, new: Sequence[Blob]) -> None:
    digests = sorted({blob.digest for blob in new})
    rows = await transaction.execute("SELECT digest FROM blobs WHERE tenant = $1 AND digest = ANY($2)", tenant, digests)
    stored = {row[0] for row in rows}
    await transaction.execute_many(
        "INSERT INTO blobs VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING",
        [
            (tenant, blob.digest, blob.content_type, len(blob.data), zlib.compress(blob.data, FASTEST_COMPRESSION))
            for blob in new
            if blob.digest not in stored
        ],
    )
    await transaction.execute_many(
        "INSERT INTO blob_holders VALUES ($1, $2, $3) ON CONFLICT DO NOTHING",
        [(holder, tenant, digest) for digest in digests],
    )
