"""The route to fork a run."""

from typing import Any

from fastapi import APIRouter
from pydantic import Field

from hames.server.dependencies import Reply, ThisRequest, VisibleRun
from hames.server.responses import JsonResponse
from hames.server.shapes import Body, Label, Run

router = APIRouter(prefix="/v1", tags=["changes"])


class Fork(Body):
    at: str = Field(min_length=1, max_length=2000, description="The path of the task or call to take again")
    id: Label | None = Field(None, description="The new run's")
    version: Label | None = None
    model: Label | None = Field(None, description="Put every question to this model")
    output: Any = Field(None, description="If it is given, the outcome at that path. It needs runs:resolve")
    redo_effects: bool = Field(False, description="Do the later effects again. It needs runs:resolve")


@router.post("/runs/{id}/fork", response_model=Run)
async def fork_run(ctx: ThisRequest, run: VisibleRun, reply: Reply, fork: Fork) -> JsonResponse:
    """Fork a run and return the new run, which has no more permissions than the caller."""
    forked = await ctx.runs.fork(run.id, fork.model_dump(exclude_unset=True))
    return await reply(forked.id)
