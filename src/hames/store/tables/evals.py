"""Evals and their results. A result is deleted when its run is erased."""

from typing import NamedTuple

from hames.journal.values import JsonObject, decode, encode
from hames.store.tables.base import Table


class EvalRecord(NamedTuple):
    id: str
    # The keys are name, dataset, cases, repeats, model_labelled, warnings, variants (labels) and worker.
    plan: JsonObject
    created_at: float
    ended_at: float | None = None


class EvalTable(Table):
    async def begin(self, tenant: str, digest: str, new: EvalRecord) -> None:
        row = new.id, tenant, digest, encode(new.plan), new.created_at
        await self._commits.execute("INSERT INTO evals VALUES ($1, $2, $3, $4, $5, NULL) ON CONFLICT DO NOTHING", *row)

    async def add_result(self, id: str, run_uid: str, result: JsonObject) -> None:
        row = run_uid, id, encode(result)
        await self._commits.execute("INSERT INTO eval_results VALUES ($1, $2, $3) ON CONFLICT DO NOTHING", *row)

    async def set_plan(self, id: str, plan: JsonObject) -> None:
        await self._commits.execute("UPDATE evals SET plan = $2 WHERE id = $1", id, encode(plan))

    async def end(self, id: str, now: float) -> None:
        await self._commits.execute("UPDATE evals SET ended_at = $2 WHERE id = $1", id, now)

    async def find(self, tenant: str, id: str) -> EvalRecord | None:
        return next(iter(await self._select(tenant, "id = $2", id)), None)

    async def unfinished(self, tenant: str, digest: str) -> EvalRecord | None:
        found = await self._select(tenant, "digest = $2 AND ended_at IS NULL ORDER BY id DESC LIMIT 1", digest)
        return next(iter(found), None)

    async def newest(self, tenant: str, limit: int, before: str | None) -> list[EvalRecord]:
        after_every_id = "g"  # Ids are hexadecimal.
        return await self._select(tenant, "id < $2 ORDER BY id DESC LIMIT $3", before or after_every_id, limit)

    async def results(self, id: str) -> list[JsonObject]:
        rows = await self._database.scan("SELECT result FROM eval_results WHERE eval = $1 ORDER BY run", id)
        return [decode(result) for (result,) in rows]

    async def _select(self, tenant: str, condition: str, *args: object) -> list[EvalRecord]:
        sql = f"SELECT id, plan, created_at, ended_at FROM evals WHERE tenant = $1 AND {condition}"
        rows = await self._database.scan(sql, tenant, *args)
        return [EvalRecord(id, decode(plan), *times) for id, plan, *times in rows]
