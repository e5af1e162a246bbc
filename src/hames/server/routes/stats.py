"""Statistics over time for the runs that the caller may see."""

import asyncio
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from hames.clock import iso_time
from hames.journal.values import JsonObject, Usage, decode
from hames.server.dependencies import ThisRequest
from hames.server.responses import JsonResponse
from hames.server.shapes import Label
from hames.store.records import RunRecord
from hames.store.tables.journals import count_failed_steps
from hames.store.tables.runs import RunFilter

MAX_RUNS = 20_000
DAY_S = 86_400

router = APIRouter(prefix="/v1", tags=["stats"])


class Figures(BaseModel):
    runs: int
    succeeded: int
    failed: int
    success_rate: float | None = Field(description="Among the runs that succeeded or failed")
    p50_s: float | None = Field(description="From creation to end, of those same runs")
    p95_s: float | None
    input_tokens: int
    output_tokens: int
    usd: float | None = Field(description="Of the runs whose calls all had a price")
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


@router.get("/stats", response_model=Stats)
async def get_stats(
    ctx: ThisRequest,
    step: Annotated[int, Query(ge=1, le=31 * DAY_S, description="Seconds to a bucket")] = 3600,
    buckets: Annotated[int, Query(ge=1, le=200, description="The last one holds the present")] = 24,
    name: Label | None = None,
) -> JsonResponse:
    """A run counts in the bucket in which it was created."""
    end = (int(ctx.engine.host.clock.now()) // step + 1) * step
    starts = range(max(end - buckets * step, 0), end, step)
    wanted = RunFilter(ctx.caller.tenant, name=name, since=float(starts[0]), until=float(end))
    found = await ctx.runs.records(MAX_RUNS + 1, wanted, with_evals=False)
    runs = found[:MAX_RUNS]
    refusals = await count_failed_steps(ctx.engine.store.database, [run.uid for run in runs], "content_filter")
    stats = await asyncio.to_thread(_stats, runs, refusals, starts)
    return JsonResponse(stats | {"complete": len(found) <= MAX_RUNS})


def _stats(runs: Sequence[RunRecord], refusals: Mapping[str, int], starts: range) -> JsonObject:
    usages = {run.uid: Usage(**decode(run.summary)["usage"]) for run in runs if run.summary}
    by_start, by_name = defaultdict(list), defaultdict(list)
    for run in runs:
        by_start[run.created_at // starts.step * starts.step].append(run)
        by_name[run.name].append(run)
    return {
        "total": _figures(runs, usages, refusals),
        "buckets": [{"start": iso_time(start), **_figures(by_start[start], usages, refusals)} for start in starts],
        "names": [{"name": name, **_figures(by_name[name], usages, refusals)} for name in sorted(by_name)],
    }


def _figures(runs: Sequence[RunRecord], usages: Mapping[str, Usage], refusals: Mapping[str, int]) -> JsonObject:
    statuses = Counter(run.status for run in runs)
    took_s = sorted(run.ended_at - run.created_at for run in runs if run.ended_at and run.status != "cancelled")
    used = [usages[run.uid] for run in runs if run.uid in usages]
    costs = [usage.usd for usage in used if usage.usd is not None]
    return {
        "runs": len(runs),
        "succeeded": statuses["succeeded"],
        "failed": statuses["failed"],
        "success_rate": statuses["succeeded"] / len(took_s) if took_s else None,
        "p50_s": _percentile(took_s, 0.5),
        "p95_s": _percentile(took_s, 0.95),
        "input_tokens": sum(usage.input_tokens for usage in used),
        "output_tokens": sum(usage.output_tokens for usage in used),
        "usd": sum(costs) if costs else None,
        "unpriced": sum(usage.usd is None and usage.tokens > 0 for usage in used),
        "refusals": sum(refusals.get(run.uid, 0) for run in runs),
    }


def _percentile(ordered: Sequence[float], share: float) -> float | None:
    return round(ordered[math.ceil(len(ordered) * share) - 1], 3) if ordered else None
