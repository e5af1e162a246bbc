"""Rollouts, and the runs that each has counted. A rollout's state is JSON with an `id` and a `name`."""

from collections.abc import Callable
from typing import NamedTuple

from hames.journal.values import JsonObject, decode, encode
from hames.store.drivers.database import Transaction
from hames.store.tables.base import Table


class CountedRun(NamedTuple):
    rollout: str
    run: str
    tenant: str
    version: str
    failed: bool
    tokens: int
    usd: float | None
    took_s: float


class Totals(NamedTuple):
    runs: int
    failed: int
    unpriced: int  # The runs with a call that had no price.
    usd: float | None  # The mean of the other runs.
    tokens: float | None  # The mean of all runs.
    mean_s: float | None


class RolloutTable(Table):
    async def all(self) -> list[JsonObject]:
        return [decode(state) for (state,) in await self._database.read("SELECT state FROM rollouts ORDER BY name")]

    async def update(self, name: str, change: Callable[[JsonObject | None], JsonObject | None]) -> None:
        """Apply `change`, where None means no rollout. Replacing or removing a rollout deletes its counted runs."""

        async def work(transaction: Transaction) -> None:
            old = await _lock_and_read(transaction, name)
            new = change(old)
            if old and (new is None or new["id"] != old["id"]):
                await transaction.execute("DELETE FROM rollout_runs WHERE rollout = $1", old["id"])
            await _save(transaction, name, new)

        await self._commits.write(work)

    async def count(self, name: str, run: CountedRun, change: Callable[[JsonObject], JsonObject]) -> JsonObject | None:
        """Count a run in its rollout, if that is running, and return the state. Only a run's first ending counts."""

        async def work(transaction: Transaction) -> JsonObject | None:
            state = await _lock_and_read(transaction, name)
            if state is None or state["id"] != run.rollout or state["state"] != "running":
                return None
            sql = "INSERT INTO rollout_runs VALUES ($1, $2, $3, $4, $5, $6, $7, $8) ON CONFLICT DO NOTHING RETURNING 1"
            if await transaction.execute(sql, *run):
                await _save(transaction, name, state := change(state))
            return state

        return await self._commits.write(work, patient=True)

    async def totals(self, id: str, version: str, tenant: str | None) -> Totals:
        # A run that used no model has no cost on record either, but it was free, and so belongs in the mean.
        [(runs, failed, unpriced, usd, tokens, mean_s)] = await self._database.scan(
            "SELECT COUNT(*), COUNT(*) FILTER (WHERE failed), COUNT(*) FILTER (WHERE usd IS NULL AND tokens > 0), "
            "SUM(usd), CAST(AVG(tokens) AS DOUBLE PRECISION), AVG(took_s) FROM rollout_runs "
            "WHERE rollout = $1 AND version = $2 AND tenant = COALESCE($3, tenant)",
            *(id, version, tenant),
        )
        return Totals(runs, failed, unpriced, None if usd is None else usd / (runs - unpriced), tokens, mean_s)


async def _lock_and_read(transaction: Transaction, name: str) -> JsonObject | None:
    rows = await transaction.execute("SELECT state FROM rollouts WHERE name = $1 FOR UPDATE", name)
    return decode(rows[0][0]) if rows else None


async def _save(transaction: Transaction, name: str, state: JsonObject | None) -> None:
    if state is None:
        await transaction.execute("DELETE FROM rollouts WHERE name = $1", name)
    else:
        sql = "INSERT INTO rollouts VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET state = excluded.state"
        await transaction.execute(sql, name, encode(state))
