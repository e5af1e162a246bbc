"""Computes the summary figures of evals from their stored results."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean

from hames.clock import iso_time
from hames.errors import NotFound
from hames.evals import statistics
from hames.journal.values import JsonObject
from hames.store.records import RunRecord
from hames.store.store import Store
from hames.store.tables.evals import EvalRecord
from hames.store.tables.runs import RunFilter, RunTable

MIN_PAGE = 200

_TRIAL_ID = re.compile(r"eval-[0-9a-f]{16}-\d")


def trial_id(eval_id: str, number: int) -> str:
    return f"eval-{eval_id[:16]}-{number}"


def is_trial(run: RunRecord) -> bool:
    return bool(_TRIAL_ID.match(run.id))


async def newest_outside_evals(runs: RunTable, wanted: RunFilter, limit: int) -> list[RunRecord]:
    """The newest runs, without eval cases and their judges, which are not production traffic."""
    found: list[RunRecord] = []
    while len(found) < limit and (page := await runs.newest(wanted, max(limit, MIN_PAGE))):
        found += [run for run in page if not is_trial(run)]
        wanted = replace(wanted, before_uid=page[-1].uid)
    return found[:limit]


async def report_eval(store: Store, tenant: str, id: str) -> JsonObject:
    """An eval's figures, with the `results` of its runs."""
    if (found := await store.evals.find(tenant, id)) is None:
        raise NotFound(f"there is no eval {id!r}")
    results = await store.evals.results(id)
    return _describe(found, results) | {"results": results}


async def newest_evals(store: Store, tenant: str, limit: int, before: str | None) -> list[JsonObject]:
    found = await store.evals.newest(tenant, limit, before)
    return [_describe(each, await store.evals.results(each.id)) for each in found]


def _describe(record: EvalRecord, results: list[JsonObject]) -> JsonObject:
    id, plan, created_at, ended_at = record
    groups = {label: [each for each in results if each["variant"] == label] for label in plan["variants"]}
    first, *_ = groups.values()
    variants = [
        {
            "label": label,
            **_figures(group, plan["repeats"]),
            "against_first": None if group is first else _compare(first, group),
        }
        for label, group in groups.items()
    ]
    times = {"created_at": iso_time(created_at), "ended_at": ended_at and iso_time(ended_at)}
    return {"id": id, **plan, **times, "variants": variants}


def _figures(results: list[JsonObject], repeats: int) -> JsonObject:
    """Repeats of one case are correlated, so the confidence interval counts cases, not runs."""
    rates = _pass_rates(results).values()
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


def _compare(first: list[JsonObject], other: list[JsonObject]) -> JsonObject:
    before, after = _pass_rates(first), _pass_rates(other)
    changes = [after[case] - before[case] for case in before.keys() & after.keys()]
    better, worse = sum(change > 0 for change in changes), sum(change < 0 for change in changes)
    return {"better": better, "worse": worse, "p_value": statistics.sign_test(better, worse)}


def _pass_rates(results: Iterable[JsonObject]) -> dict[str, float]:
    by_case = defaultdict(list)
    for result in results:
        by_case[result["case"]].append(result["passed"])
    return {case: fmean(passes) for case, passes in by_case.items()}


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
