"""Routes for figures: of runs over time, of evals and of rollouts."""

import asyncio
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

from fastapi import APIRouter, Path, Query
from pydantic import BaseModel, Field

from hames.clock import iso_time
from hames.evals.costs import last_known_spending, spending_of
from hames.evals.results import cases_of, newest_evals, report_eval
from hames.evals.statistics import percentile
from hames.journal.spending import Spending
from hames.journal.values import NO_USAGE, JsonObject
from hames.runtime import releases
from hames.server.dependencies import ThisRequest
from hames.server.responses import JsonResponse
from hames.server.shapes import Cursor, Label, Page, PageSize
from hames.store.records import RunRecord
from hames.store.tables.journals import count_failed_steps
from hames.store.tables.runs import RunFilter

MAX_RUNS = 20_000
DAY_S = 86_400

router = APIRouter(prefix="/v1")

EvalId = Annotated[str, Path(pattern=r"^[0-9a-f]{32}$")]
Search = Annotated[str, Query(max_length=200, description="Text to look for, in any letter case")]


class Figures(BaseModel):
    runs: int
    succeeded: int
    failed: int
    cancelled: int
    waiting: int = Field(description="Runs that are waiting or blocked")
    running: int = Field(description="Runs that are queued or running")
    success_rate: float | None = Field(description="Among the runs that succeeded or failed")
    p50_s: float | None = Field(description="From creation to end, of those same runs")
    p95_s: float | None
    input_tokens: int = Field(description="Without those that a fork inherited, as for the cost")
    cache_read_tokens: int = Field(description="A part of input_tokens")
    cache_write_tokens: int = Field(description="A part of input_tokens")
    output_tokens: int
    usd: float | None = Field(description="Of the calls that had a price")
    unpriced: int = Field(description="Runs with a call that had none")
    refusals: int = Field(description="Model calls that failed on a content filter")


class Bucket(Figures):
    start: str


class Named(Figures):
    name: str


class Stats(BaseModel):
    total: Figures
    buckets: list[Bucket]
    names: list[Named]
    complete: bool = Field(description=f"False if only the newest {MAX_RUNS:,} runs were counted")
    only_own: bool = Field(description="True if the caller does not see other users' runs")


class EvalPage(Page[dict[str, Any]]):
    pass


class EvalCasePage(Page[dict[str, Any]]):
    total: int = Field(description="How many cases fit the filters")


class RolloutPage(Page[dict[str, Any]]):
    pass


class _Counted(NamedTuple):
    run: RunRecord
    spent: Spending
    refusals: int


@router.get("/stats", response_model=Stats, tags=["stats"])
async def get_stats(
    ctx: ThisRequest,
    step: Annotated[int, Query(ge=1, le=31 * DAY_S, description="Seconds to a bucket")] = 3600,
    buckets: Annotated[int, Query(ge=1, le=200, description="The last one ends at the present")] = 24,
    name: Label | None = None,
) -> JsonResponse:
    """A run counts in the bucket in which it was created."""
    store, end = ctx.engine.store, int(ctx.engine.host.clock.now()) + 1
    starts = range(end - buckets * step, end, step)
    wanted = RunFilter(ctx.caller.tenant, name=name, since=float(starts[0]), until=float(end))
    found = await ctx.runs.records(MAX_RUNS + 1, wanted, with_evals=False)
    runs = found[:MAX_RUNS]
    refusals = await count_failed_steps(store.database, [run.uid for run in runs], "content_filter")
    under_way = {run.uid: await spending_of(store, run) for run in runs if run.status == "running"}

    def count() -> JsonObject:
        counted = [_Counted(run, under_way.get(run.uid) or last_known_spending(run), refusals[run.uid]) for run in runs]
        return _stats(counted, starts)

    stats = await asyncio.to_thread(count)
    return JsonResponse(stats | {"complete": len(found) <= MAX_RUNS, "only_own": not ctx.caller.sees_all})


@router.get("/evals", response_model=EvalPage, tags=["changes"])
async def list_evals(ctx: ThisRequest, cursor: Cursor = None, limit: PageSize = 20, q: Search = "") -> JsonResponse:
    """List evals, newest first, each with its state and the figures of its variants."""
    ctx.caller.require_overview()
    found = await newest_evals(ctx.engine.store, ctx.caller.tenant, limit + 1, cursor, q)
    return JsonResponse({"items": found[:limit], "next": found[limit - 1]["id"] if len(found) > limit else None})


@router.get("/evals/{eval_id}", response_model=dict[str, Any], tags=["changes"])
async def get_eval(ctx: ThisRequest, eval_id: EvalId, results: bool = True) -> JsonResponse:
    """Get one eval and, unless they are declined, the `results` of its runs."""
    ctx.caller.require_overview()
    report = await report_eval(ctx.engine.store, ctx.caller.tenant, eval_id)
    return JsonResponse({name: value for name, value in report.items() if results or name != "results"})


@router.get("/evals/{eval_id}/cases", response_model=EvalCasePage, tags=["changes"])
async def list_eval_cases(
    ctx: ThisRequest,
    eval_id: EvalId,
    cursor: Annotated[int, Query(ge=0, description="The `next` of the page before")] = 0,
    limit: PageSize = 100,
    only: Literal["failed", "differing"] | None = None,
    q: Search = "",
) -> JsonResponse:
    """List an eval's cases in the dataset's order, each with its `input` and `results`."""
    ctx.caller.require_overview()
    cases, end = cases_of(await report_eval(ctx.engine.store, ctx.caller.tenant, eval_id), only, q), cursor + limit
    return JsonResponse(
        {"items": cases[cursor:end], "next": str(end) if end < len(cases) else None, "total": len(cases)}
    )


@router.get("/rollouts", response_model=RolloutPage, tags=["changes"])
async def list_rollouts(ctx: ThisRequest) -> JsonResponse:
    """List rollouts, with figures from this tenant's runs."""
    ctx.caller.require_overview()
    return JsonResponse({"items": await releases.report(ctx.engine, ctx.caller.tenant), "next": None})


def _stats(counted: Sequence[_Counted], starts: range) -> JsonObject:
    by_start, by_name = defaultdict(list), defaultdict(list)
    for each in counted:
        by_start[starts[int(each.run.created_at - starts.start) // starts.step]].append(each)
        by_name[each.run.name].append(each)
    return {
        "total": _figures(counted),
        "buckets": [{"start": iso_time(start), **_figures(by_start[start])} for start in starts],
        "names": [{"name": name, **_figures(by_name[name])} for name in sorted(by_name)],
    }


def _figures(counted: Sequence[_Counted]) -> JsonObject:
    runs = [each.run for each in counted]
    statuses = Counter(run.status for run in runs)
    took_s = [round(run.ended_at - run.created_at, 3) for run in runs if run.ended_at and run.status != "cancelled"]
    used = [usage for each in counted for usage in each.spent if usage is not NO_USAGE]
    costs = [usage.usd for usage in used if usage.usd is not None]
    tokens = ("input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens")
    return {
        "runs": len(runs),
        **{status: statuses[status] for status in ("succeeded", "failed", "cancelled")},
        "waiting": statuses["waiting"] + statuses["blocked"],
        "running": statuses["queued"] + statuses["running"],
        "success_rate": statuses["succeeded"] / len(took_s) if took_s else None,
        "p50_s": percentile(took_s, 0.5),
        "p95_s": percentile(took_s, 0.95),
        **{name: sum(getattr(usage, name) for usage in used) for name in tokens},
        "usd": math.fsum(costs) if costs else None,
        "unpriced": sum(each.spent.unpriced.tokens > 0 for each in counted),
        "refusals": sum(each.refusals for each in counted),
    }
