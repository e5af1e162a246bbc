"""Computes the summary figures of evals from their stored results."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Literal, NotRequired, cast

from typing_extensions import TypedDict

from hames.clock import iso_time
from hames.dispatch.worker import WorkerSettings
from hames.errors import NotFound
from hames.evals import statistics
from hames.journal.values import Json, JsonObject
from hames.store.records import RunRecord
from hames.store.store import Store
from hames.store.tables.evals import EvalRecord
from hames.store.tables.runs import RunFilter, RunTable

MIN_PAGE = 200

_TRIAL_ID = re.compile(r"eval-[0-9a-f]{16}-\d")


class Comparison(TypedDict):
    better: int
    worse: int
    p_value: float


class Variant(TypedDict):
    """The figures of one version on one model."""

    label: str
    runs: int
    passed: int
    pass_rate: float | None
    interval: list[float]
    pass_all_rate: float | None  # With repeats, the share of the finished cases that passed every time.
    stability: float | None  # With repeats, the share of the finished cases whose repeats all agree.
    tokens: float | None
    usd: float | None  # The mean of the runs whose calls all had a price.
    unpriced: int  # How many other runs there are.
    p50_s: float | None
    p95_s: float | None
    scores: dict[str, float | None]
    against_first: Comparison | None


class Result(TypedDict):
    """One repeat of one case. It is stored as JSON, and results from release 0.1.0 lack the optional fields."""

    variant: str
    case: str
    repeat: int
    run: str  # With several turns, that of the first.
    turns: NotRequired[list[str]]  # The run of each turn that was taken.
    input: NotRequired[str]  # The start of the message or params, for people to read.
    status: str
    passed: bool
    scores: dict[str, bool]
    reasons: list[str]
    output: Json
    tokens: int
    usd: float | None
    took_s: float | None


class EvalSummary(TypedDict):
    id: str
    name: str
    dataset: str
    cases: int
    repeats: int
    model_labelled: bool
    warnings: list[str]  # Reasons to doubt that the dataset checks what its author meant.
    state: Literal["running", "interrupted", "ended"]
    done: int  # How many of the `total` results there are.
    total: int
    created_at: str
    ended_at: str | None
    variants: list[Variant]


class EvalReport(EvalSummary):
    results: list[Result]


class CaseResults(TypedDict):
    case: str
    input: str | None
    results: list[Result]


def trial_id(eval_id: str, number: int) -> str:
    return f"eval-{eval_id[:16]}-{number}"


def is_trial(run: RunRecord) -> bool:
    return bool(_TRIAL_ID.match(run.id))


async def newest_outside_evals(runs: RunTable, wanted: RunFilter, limit: int) -> list[RunRecord]:
    """The newest runs, without eval cases, their children and their judges, which are not production traffic."""
    found: list[RunRecord] = []
    while len(found) < limit and (page := await runs.newest(wanted, max(limit, MIN_PAGE))):
        found += await _outside_evals(runs, page)
        wanted = replace(wanted, before_uid=page[-1].uid)
    return found[:limit]


async def _outside_evals(runs: RunTable, page: list[RunRecord]) -> list[RunRecord]:
    page = [run for run in page if not is_trial(run)]
    if not (parent_uids := {run.parent_uid for run in page if run.parent_uid}):
        return page
    parents = await runs.by_uids(list(parent_uids))
    inside = {run.uid for run in parents} - {run.uid for run in await _outside_evals(runs, parents)}
    return [run for run in page if run.parent_uid not in inside]


async def report_eval(store: Store, tenant: str, id: str) -> EvalReport:
    """An eval's figures, with the `results` of its runs."""
    if (found := await store.evals.find(tenant, id)) is None:
        raise NotFound(f"there is no eval {id!r}")
    results = await _results(store, id)
    return {**await _summarize(store, found, results), "results": results}


async def newest_evals(store: Store, tenant: str, limit: int, before: str | None, text: str = "") -> list[EvalSummary]:
    """With `text`, only those that have it in their id, name, dataset or a variant's label."""
    found: list[EvalRecord] = []
    while len(found) < limit and (page := await store.evals.newest(tenant, max(limit, MIN_PAGE), before)):
        found += [each for each in page if _has(text, each.id, *_labels(each.plan))]
        before = page[-1].id
    return [await _summarize(store, each, await _results(store, each.id)) for each in found[:limit]]


def cases_of(report: EvalReport, only: Literal["failed", "differing"] | None, text: str) -> list[CaseResults]:
    """The cases that have a result, in the dataset's order. `text` is looked for in their ids, inputs and reasons."""
    cases: list[CaseResults] = []
    for case, results in _by_case(report["results"]).items():
        passes = defaultdict(list)
        for result in results:
            passes[result["variant"]].append(result["passed"])
        rates = set(map(fmean, passes.values()))
        is_wanted = {None: True, "failed": rates != {1}, "differing": len(rates) > 1}[only]
        input = results[0].get("input")
        if is_wanted and _has(text, case, input or "", *(why for each in results for why in each["reasons"])):
            cases.append({"case": case, "input": input, "results": results})
    return cases


def _labels(plan: JsonObject) -> list[str]:
    return [plan["name"], plan["dataset"], *plan["variants"]]


def _has(text: str, *places: str) -> bool:
    return any(text.casefold() in place.casefold() for place in places)


async def _results(store: Store, id: str) -> list[Result]:
    """They are in the order of the plan, although runs that go on at once may have begun in another."""
    results = cast(list[Result], await store.evals.results(id))
    return sorted(results, key=lambda result: (len(result["run"]), result["run"]))


async def _summarize(store: Store, record: EvalRecord, results: list[Result]) -> EvalSummary:
    id, plan, created_at, ended_at = record
    groups = {label: [each for each in results if each["variant"] == label] for label in plan["variants"]}
    first, *_ = groups.values()
    return {
        "id": id,
        "name": plan["name"],
        "dataset": plan["dataset"],
        "cases": plan["cases"],
        "repeats": plan["repeats"],
        "model_labelled": plan["model_labelled"],
        "warnings": plan.get("warnings", []),
        "state": "ended" if ended_at else "running" if await _is_attended(store, plan) else "interrupted",
        "done": len(results),
        "total": plan["cases"] * plan["repeats"] * len(groups),
        "created_at": iso_time(created_at),
        "ended_at": iso_time(ended_at) if ended_at else None,
        "variants": [_variant(label, group, first, plan["repeats"]) for label, group in groups.items()],
    }


async def _is_attended(store: Store, plan: JsonObject) -> bool:
    """A process that is killed cannot say so, but the store knows which workers are alive."""
    return "worker" in plan and await store.liveness.is_alive(plan["worker"], WorkerSettings().lease_s)


def _variant(label: str, results: list[Result], first: list[Result], repeats: int) -> Variant:
    """Repeats of one case are correlated, so the confidence interval counts cases, not runs."""
    cases = _by_case(results).values()
    finished = [{each["passed"] for each in case} for case in cases if len(case) == repeats > 1]
    rate = _mean([each["passed"] for each in results])
    took = [each["took_s"] for each in results if each["took_s"] is not None]
    known = [each["usd"] for each in results if each["usd"] is not None or not each["tokens"]]
    scorers = dict.fromkeys(name for each in results for name in each["scores"])
    return {
        "label": label,
        "runs": len(results),
        "passed": sum(each["passed"] for each in results),
        "pass_rate": rate,
        "interval": list(statistics.interval(rate or 0, len(cases))),
        "pass_all_rate": _mean([verdicts == {True} for verdicts in finished]),
        "stability": _mean([len(verdicts) == 1 for verdicts in finished]),
        "tokens": _mean([each["tokens"] for each in results]),
        "usd": _mean([usd or 0 for usd in known]) if any(usd is not None for usd in known) else None,
        "unpriced": len(results) - len(known),
        "p50_s": statistics.percentile(took, 0.5),
        "p95_s": statistics.percentile(took, 0.95),
        "scores": {
            name: _mean([each["scores"][name] for each in results if name in each["scores"]]) for name in scorers
        },
        "against_first": None if results is first else _compare(first, results),
    }


def _compare(first: list[Result], other: list[Result]) -> Comparison:
    before, after = _pass_rates(first), _pass_rates(other)
    changes = [after[case] - before[case] for case in before.keys() & after.keys()]
    better, worse = sum(change > 0 for change in changes), sum(change < 0 for change in changes)
    return {"better": better, "worse": worse, "p_value": statistics.sign_test(better, worse)}


def _pass_rates(results: Iterable[Result]) -> dict[str, float]:
    return {case: fmean(each["passed"] for each in own) for case, own in _by_case(results).items()}


def _by_case(results: Iterable[Result]) -> dict[str, list[Result]]:
    by_case = defaultdict(list)
    for result in results:
        by_case[result["case"]].append(result)
    return by_case


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
