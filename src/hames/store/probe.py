"""Whether the store can be read and written right now."""

import asyncio

from hames.errors import StoreUnavailable
from hames.store.commits import GroupCommit
from hames.store.drivers.database import Database, Transaction

TIMEOUT_S = 3
# Health checks need no API key, so all checks within this time share one write.
SHARED_FOR_S = 1.0


class StoreProbe:
    def __init__(self, database: Database, commits: GroupCommit) -> None:
        self._database = database
        self._commits = commits
        self._write: asyncio.Future[None] | None = None
        self._started_at = 0.0

    async def check(self) -> None:
        """Raises a `StoreUnavailable` that names the cause."""
        now = asyncio.get_running_loop().time()
        if self._write is None or (self._write.done() and now - self._started_at >= SHARED_FOR_S):
            self._write, self._started_at = self._commits.write(_write_nothing, patient=True), now
        done, _ = await asyncio.wait([self._write], timeout=TIMEOUT_S)
        if not done or self._write.exception():
            cause = self._commits.outage if self._database.dialect == "sqlite" else None
            # A PostgreSQL error names the server's address, which a caller without an API key must not see.
            raise StoreUnavailable(f"cannot write to the store: {cause or 'it does not answer'}")


async def _write_nothing(transaction: Transaction) -> None:
    """Take the write lock and change a page, but leave no row behind."""
    await transaction.execute("INSERT INTO shared_values VALUES ('probe', $1, 0) ON CONFLICT DO NOTHING", b"null")
    await transaction.execute("DELETE FROM shared_values WHERE key = 'probe'")
