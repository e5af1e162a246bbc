"""The messages of a thread's ended turns, stored as numbered blocks."""

import zlib
from collections.abc import Sequence

from hames.journal.values import JsonObject, decode, encode
from hames.store.commits import GroupCommit
from hames.store.drivers.database import Database, Transaction
from hames.store.tables.base import Table
from hames.store.tables.blobs import FASTEST_COMPRESSION

_OF_THREAD = "tenant = $1 AND thread = $2"


class ThreadBlocks(Table):
    def __init__(self, database: Database, commits: GroupCommit, tenant: str, thread: str) -> None:
        super().__init__(database, commits)
        self.key = tenant, thread

    async def put(self, start: int, blocks: Sequence[JsonObject]) -> None:
        """Store blocks from position `start`. They replace any that an erased turn left there, in the index too."""
        rows = [
            (*self.key, number, zlib.compress(encode(block), FASTEST_COMPRESSION))
            for number, block in enumerate(blocks, start)
        ]

        async def work(transaction: Transaction) -> None:
            await transaction.execute_many(
                "INSERT INTO thread_blocks VALUES ($1, $2, $3, $4) ON CONFLICT (tenant, thread, number) "
                "DO UPDATE SET block = excluded.block",
                rows,
            )
            unsettle = f"UPDATE collections SET settled = $3 WHERE {_OF_THREAD} AND settled > $3"
            await transaction.execute(unsettle, *self.key, start)

        if rows:
            await self._commits.write(work, patient=True)

    async def read(self, start: int, end: int) -> list[JsonObject]:
        sql = f"SELECT block FROM thread_blocks WHERE {_OF_THREAD} AND number >= $3 AND number < $4 ORDER BY number"
        return [decode(zlib.decompress(block)) for (block,) in await self._database.read(sql, *self.key, start, end)]

    async def read_each(self, positions: list[int]) -> dict[int, JsonObject]:
        sql = f"SELECT number, block FROM thread_blocks WHERE {_OF_THREAD} AND number = ANY($3)"
        rows = await self._database.read(sql, *self.key, positions) if positions else []
        return {number: decode(zlib.decompress(block)) for number, block in rows}

    async def revision(self) -> tuple[str, str | None]:
        """A text that changes whenever the thread's messages do, and the uid of its latest run that could begin."""
        turns = f"FROM runs WHERE {_OF_THREAD} AND turn IS NOT NULL"
        latest = await self._database.read(
            f"SELECT uid, next_seq {turns} AND NOT held ORDER BY turn DESC LIMIT 1", *self.key
        )
        counts = f"SELECT turns, (SELECT COUNT(*) {turns}) FROM threads WHERE tenant = $1 AND id = $2"
        return repr([*await self._database.read(counts, *self.key), *latest]), latest[0][0] if latest else None
