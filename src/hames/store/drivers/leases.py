"""Liveness across machines, with leases in PostgreSQL. Only the database's clock is used."""

import asyncio
import contextlib
import threading

from hames.errors import StoreUnavailable
from hames.store.drivers.database import Database
from hames.store.drivers.postgres import OwnConnection
from hames.store.records import LEASE_S

RENEW_TIMEOUT_S = 3
LEAVE_TIMEOUT_S = 2

_RENEW = "INSERT INTO worker_leases VALUES ($1, now()) ON CONFLICT (worker) DO UPDATE SET renewed_at = now()"
_FORGET_OLD = "DELETE FROM worker_leases WHERE renewed_at < now() - interval '1 day'"
_RENEWED_LATELY = "SELECT 1 FROM worker_leases WHERE renewed_at > now() - make_interval(secs => $1) LIMIT 1"
# No worker can renew while the database is down, so afterwards each gets a full lease. A clean restart shows in the
# server's start time. A crash or a failover empties the unlogged table, and the first liveness check refills the row.
_IS_ALIVE = """
    WITH refilled AS (INSERT INTO worker_leases VALUES ($1, now()) ON CONFLICT DO NOTHING)
    SELECT isfinite(renewed_at) AND GREATEST(renewed_at, pg_postmaster_start_time()) > now() - make_interval(secs => $2)
    FROM worker_leases WHERE worker = $1
"""


class LeaseLiveness:
    """Renewals have their own connection and their own event loop, which runs on the heartbeat's thread."""

    def __init__(self, database: Database, url: str) -> None:
        self._database = database
        self._session = OwnConnection(url)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._loop_in_use = threading.Lock()
        self._lease_s = LEASE_S

    async def join(self, worker: str, lease_s: float) -> None:
        self._lease_s = lease_s
        await self._database.read(_FORGET_OLD)
        await self._database.read(_RENEW, worker)

    def renew(self, worker: str) -> None:
        with self._loop_in_use:
            self._loop = self._loop or asyncio.new_event_loop()
            try:
                self._loop.run_until_complete(self._renew(worker))
            except StoreUnavailable:  # The connection may have broken since the last renewal, so try a new one.
                self._loop.run_until_complete(self._renew(worker))

    async def leave(self, worker: str) -> None:
        await asyncio.to_thread(self._disconnect)
        with contextlib.suppress(TimeoutError):  # The lease then expires by itself.
            async with asyncio.timeout(LEAVE_TIMEOUT_S):
                await self._database.read("UPDATE worker_leases SET renewed_at = '-infinity' WHERE worker = $1", worker)

    async def is_alive(self, worker: str, lease_s: float) -> bool:
        rows = await self._database.read(_IS_ALIVE, worker, lease_s)
        return not rows or bool(rows[0][0])

    async def may_go_on(self, worker: str) -> bool:
        return await self.is_alive(worker, self._lease_s)

    async def has_workers(self) -> bool:
        return bool(await self._database.read(_RENEWED_LATELY, self._lease_s))

    async def _renew(self, worker: str) -> None:
        async with self._session as connection:
            await connection.execute(_RENEW, worker, timeout=RENEW_TIMEOUT_S)

    def _disconnect(self) -> None:
        with self._loop_in_use:
            if self._loop:
                self._session.drop()
                self._loop.run_until_complete(asyncio.sleep(0))  # The socket closes on the loop's next iteration.
                self._loop.close()
                self._loop = None
