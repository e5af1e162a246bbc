"""The hosts that parked runs wait for, so that any worker can wake those runs once a host is back."""

from hames.store.drivers.database import Transaction
from hames.store.tables.base import Table


class AwaitedHosts(Table):
    async def add(self, uid: str, host: str, port: int) -> None:
        sql = "INSERT INTO awaited_hosts VALUES ($1, $2, $3) ON CONFLICT DO NOTHING"
        await self._commits.execute(sql, uid, host, port, patient=True)

    async def all(self) -> list[tuple[str, int]]:
        rows = await self._database.read(
            "SELECT DISTINCT host, port FROM awaited_hosts "
            "WHERE (SELECT status FROM runs WHERE uid = awaited_hosts.run) IN ('waiting', 'blocked')"
        )
        return [(host, port) for host, port in rows]

    async def wake_runs(self, host: str, port: int, now: float) -> None:
        """Wake the runs that wait for this host. A run that has an owner may be about to park, so its row is kept."""

        async def work(transaction: Transaction) -> None:
            rows = await transaction.execute(
                "DELETE FROM awaited_hosts WHERE host = $1 AND port = $2 "
                "AND (SELECT owner FROM runs WHERE uid = awaited_hosts.run) IS NULL RETURNING run",
                *(host, port),
            )
            await transaction.execute(
                "UPDATE runs SET wake_at = $2 WHERE uid = ANY($1) AND owner IS NULL AND wake_at > $2",
                *([row[0] for row in rows], now),
            )

        await self._commits.write(work)
