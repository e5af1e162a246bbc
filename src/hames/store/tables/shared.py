"""Small expiring values that span runs and processes, such as rate limits, breakers and fallback caches."""

import hashlib
from collections.abc import Callable

from hames.clock import Clock
from hames.journal.values import Json, decode, encode
from hames.store.commits import GroupCommit
from hames.store.drivers.database import Database, T, Transaction
from hames.store.tables.base import Table

SWEEP_INTERVAL_S = 60
MAX_PLAIN_KEY_CHARS = 400


class SharedValues(Table):
    def __init__(self, database: Database, commits: GroupCommit, clock: Clock) -> None:
        super().__init__(database, commits)
        self._clock = clock
        self._next_sweep_at = 0.0

    async def get(self, key: str) -> Json:
        """None if the key is missing or has expired."""
        rows = await self._database.read(
            "SELECT value FROM shared_values WHERE key = $1 AND expires_at > $2", _storable(key), self._clock.now()
        )
        return decode(rows[0][0]) if rows else None

    async def put(self, key: str, value: Json, ttl_s: float) -> None:
        await self.update(key, lambda _: (value, None), ttl_s)

    async def update(
        self, key: str, change: Callable[[Json], tuple[Json, T]], ttl_s: float, *, patient: bool = True
    ) -> T:
        """Atomically apply `change`, which maps the value or None to (new value, result). It may be called twice."""
        key = _storable(key)

        async def work(transaction: Transaction) -> T:
            now = self._clock.now()
            if now >= self._next_sweep_at:
                self._next_sweep_at = now + SWEEP_INTERVAL_S
                await transaction.execute("DELETE FROM shared_values WHERE expires_at <= $1", now)
            # The no-op update locks and returns an existing row.
            [(stored, expires_at)] = await transaction.execute(
                "INSERT INTO shared_values VALUES ($1, $2, 0) ON CONFLICT (key) "
                "DO UPDATE SET expires_at = shared_values.expires_at RETURNING value, expires_at",
                *(key, b"null"),
            )
            value, result = change(decode(stored) if expires_at > now else None)
            await transaction.execute(
                "UPDATE shared_values SET value = $2, expires_at = $3 WHERE key = $1", key, encode(value), now + ttl_s
            )
            return result

        return await self._commits.write(work, patient=patient)


def _storable(key: str) -> str:
    """Hash a key that PostgreSQL could not take: it cannot index long text, or store NUL or a lone surrogate."""
    if len(key) <= MAX_PLAIN_KEY_CHARS and key.isprintable():
        return key
    return hashlib.sha256(encode(key)).hexdigest()
