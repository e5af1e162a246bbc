"""Evals in the store, and their figures. A result goes when its run is erased."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean

from hames.clock import iso_time
from hames.errors import NotFound
from hames.evals import statistics
from hames.journal.values import JsonObject, decode, encode
from hames.kernel.host import Host
from hames.store.database import Row
from hames.store.records import RunRecord
from hames.store.runs import RunFilter, RunTable

MIN_PAGE = 200

_TRIAL_ID = re.compile(r"eval-[0-9a-f]{16}-\d")
_SELECT = "SELECT id, plan, created_at, ended_at FROM evals WHERE tenant = $1"


def trial_id(eval_id: str, number: int) -> str:
    return f"eval-{eval_id[:16]}-{number}"


async def newest_outside_evals(runs: RunTable, wanted: RunFilter, limit: int) -> list[RunRecord]:
    """Without the cases of evals and their judges, which are no part of production."""
    found: list[RunRecord] = []
    while len(found) < limit and (page := await runs.newest(wanted, max(limit, MIN_PAGE))):
        found += [run for run in page if not _TRIAL_ID.match(run.id)]
        wanted = replace(wanted, before_uid=page[-1].uid)
    return found[:limit]


class Evals:
    """A `plan` is `{name, dataset, cases, repeats, model_labelled, variants}`, the last a list of labels."""

    def __init__(self, host: Host, tenant: str) -> None:
        self._host = host
        self._store = host.store
        self._tenant = tenant

    async def unfinished(self, digest: str) -> str | None:
        sql = f"{_SELECT} AND digest = $2 AND ended_at IS NULL ORDER BY id DESC LIMIT 1"
        return next((row[0] for row in await self._store.database.scan(sql, self._tenant, digest)), None)

    async def begin(self, digest: str, plan: JsonObject) -> str:
        id = self._host.new_uid()
        row = id, self._tenant, digest, encode(plan), self._host.clock.now()
        await self._write("INSERT INTO evals VALUES ($1, $2, $3, $4, $5, NULL) ON CONFLICT DO NOTHING", *row)
        return id

    async def add(self, id: str, run_uid: str, result: JsonObject) -> None:
        await self._write(
            "INSERT INTO eval_results VALUES ($1, $2, $3) ON CONFLICT DO NOTHING", run_uid, id, encode(result)
        )

    async def end(self, id: str) -> None:
        await self._write("UPDATE evals SET ended_at = $2 WHERE id = $1", id, self._host.clock.now())

    async def results(self, id: str) -> list[JsonObject]:
        rows = await self._store.database.scan("SELECT result FROM eval_results WHERE eval = $1 ORDER BY run", id)
        return [decode(result) for (result,) in rows]

    async def report(self, id: str) -> JsonObject:
        if not (rows := await self._store.database.read(f"{_SELECT} AND id = $2", self._tenant, id)):
            raise NotFound(f"there is no eval {id!r}")
        results = await self.results(id)
        return _describe(rows[0], results) | {"results": results}

    async def newest(self, limit: int, before: str | None) -> list[JsonObject]:
        after_every_id = "g"  # they are hexadecimal
        sql = f"{_SELECT} AND id < $2 ORDER BY id DESC LIMIT $3"
        rows = await self._store.database.read(sql, self._tenant, before or after_every_id, limit)
        return [_describe(row, await self.results(row[0])) for row in rows]

    async def _write(self, sql: str, *args: object) -> None:
        await self._store.commits.write(lambda transaction: transaction.execute(sql, *args))


def _describe(row: Row, results: list[JsonObject]) -> JsonObject:
    id, stored_plan, created_at, ended_at = row
    plan = decode(stored_plan)
    groups = {label: [each for each in results if each["variant"] == label] for label in plan["variants"]}
    first, *_ = groups.values()
    variants = [
        {
            "label": label,
            **_figures(group, plan["repeats"]),
            "against_first": None if group is first else _against(first, group),
        }
        for label, group in groups.items()
    ]
    times = {"created_at": iso_time(created_at), "ended_at": ended_at and iso_time(ended_at)}
    return {"id": id, **plan, **times, "variants": variants}


def _figures(results: list[JsonObject], repeats: int) -> JsonObject:
    """Repeats of one case are alike, so the interval counts cases and not runs."""
    rates = _rates(results).values()
    rate = _mean([each["passed"] for each in results])
    took = [each["took_s"] for each in results if each["took_s"] is not None]
    costs = [each["usd"] for each in results if each["tokens"]]
    scorers = dict.fromkeys(name for each in results for name in each["scores"])
    return {
        "runs": len(results),
        "passed": sum(each["passed"] for each in results),
        "pass_rate": rate,
        "interval": list(statistics.interval(rate or 0, len(rates))),
        "stability": _mean([each in (0, 1) for each in rates]) if repeats > 1 else None,
        "tokens": _mean([each["tokens"] for each in results]),
        "usd": sum(costs) / len(results) if costs and None not in costs else None,
        "p50_s": statistics.percentile(took, 0.5),
        "p95_s": statistics.percentile(took, 0.95),
        "scores": {
            name: _mean([each["scores"][name] for each in results if name in each["scores"]]) for name in scorers
        },
    }


def _against(first: list[JsonObject], other: list[JsonObject]) -> JsonObject:
    before, after = _rates(first), _rates(other)
    changes = [after[case] - before[case] for case in before.keys() & after.keys()]
    better, worse = sum(change > 0 for change in changes), sum(change < 0 for change in changes)
    return {"better": better, "worse": worse, "p_value": statistics.sign_test(better, worse)}


def _rates(results: Iterable[JsonObject]) -> dict[str, float]:
    by_case = defaultdict(list)
    for result in results:
        by_case[result["case"]].append(result["passed"])
    return {case: fmean(passes) for case, passes in by_case.items()}


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
