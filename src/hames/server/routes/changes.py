"""Routes to fork a run, and to read the results of evals and rollouts."""

from typing import Annotated, Any

from fastapi import APIRouter, Path
from pydantic import Field

from hames.evals.results import newest_evals, report_eval
from hames.server.dependencies import Reply, ThisRequest, VisibleRun
from hames.server.responses import JsonResponse
from hames.server.shapes import Body, Cursor, Label, Page, PageSize, Run

router = APIRouter(prefix="/v1", tags=["changes"])


class Fork(Body):
    at: str = Field(min_length=1, max_length=2000, description="The path of the task or call to take again")
    id: Label | None = Field(None, description="The new run's")
    version: Label | None = None
    model: Label | None = Field(None, description="Put every question to this model")
    output: Any = Field(None, description="If it is given, the outcome at that path. It needs runs:resolve")
    redo_effects: bool = Field(False, description="Do the later effects again. It needs runs:resolve")


class EvalPage(Page[dict[str, Any]]):
    pass


class RolloutPage(Page[dict[str, Any]]):
    pass


@router.post("/runs/{id}/fork", response_model=Run)
async def fork_run(ctx: ThisRequest, run: VisibleRun, reply: Reply, fork: Fork) -> JsonResponse:
    """Fork a run and return the new run, which has no more permissions than the caller."""
    forked = await ctx.runs.fork(run.id, fork.model_dump(exclude_unset=True))
    return await reply(forked.id)


@router.get("/evals", response_model=EvalPage)
async def list_evals(ctx: ThisRequest, cursor: Cursor = None, limit: PageSize = 20) -> JsonResponse:
    """List evals, newest first, each with the figures of its variants."""
    ctx.caller.require_overview()
    found = await newest_evals(ctx.engine.store, ctx.caller.tenant, limit + 1, cursor)
    return JsonResponse({"items": found[:limit], "next": found[limit - 1]["id"] if len(found) > limit else None})


@router.get("/evals/{eval_id}", response_model=dict[str, Any])
async def get_eval(ctx: ThisRequest, eval_id: Annotated[str, Path(pattern=r"^[0-9a-f]{32}$")]) -> JsonResponse:
    """Get one eval, with the `results` of its runs."""
    ctx.caller.require_overview()
    return JsonResponse(await report_eval(ctx.engine.store, ctx.caller.tenant, eval_id))


@router.get("/rollouts", response_model=RolloutPage)
async def list_rollouts(ctx: ThisRequest) -> JsonResponse:
    """List rollouts, with figures from this tenant's runs."""
    ctx.caller.require_overview()
    return JsonResponse({"items": await ctx.engine.rollouts.report(ctx.caller.tenant), "next": None})
