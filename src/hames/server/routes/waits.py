"""Routes to list the waits that need a person, and to answer them."""

from typing import Annotated, Any, Literal, Self

from fastapi import APIRouter, Query
from pydantic import Field, model_validator

from hames.journal.values import JsonObject
from hames.runs.views import open_waits
from hames.server.dependencies import Reply, Segment, ThisRequest, VisibleRun
from hames.server.responses import JsonResponse, page_of, warn
from hames.server.shapes import Body, Cursor, Page, PageSize, Run, Wait
from hames.store.records import RunRecord
from hames.store.tables.runs import RunFilter

router = APIRouter(prefix="/v1", tags=["waits"])

Answerable = Literal["signal", "approval", "question", "in_doubt", "diverged", "crashing", "undo_failed"]


class OpenWait(Wait):
    run: str = Field(description="The run's id")
    name: str = Field(description="The run's workflow or agent")
    user: str
    may_answer: bool


class Answer(Body):
    approved: bool | None = Field(None, description="For an approval")
    comment: str | None = None
    args: dict[str, Any] | None = Field(None, description="With an approval: arguments to use in place of the call's")
    text: str | None = Field(None, description="For a question")
    resolution: Literal["done", "retry", "fail"] | None = Field(None, description="For a blocked run")
    output: Any = Field(None, description="With `done`: what the effect returned")

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if sum(each is not None for each in (self.approved, self.text, self.resolution)) != 1:
            raise ValueError("give either `approved`, `text` or `resolution`")
        if self.args is not None and not self.approved:
            raise ValueError("`args` goes with `approved: true`")
        return self


class WaitPage(Page[OpenWait]):
    pass


@router.get("/waits", response_model=WaitPage)
async def list_waits(
    ctx: ThisRequest,
    kind: Annotated[list[Answerable] | None, Query()] = None,
    cursor: Cursor = None,
    limit: PageSize = 100,
) -> JsonResponse:
    """List open waits except timers and children, newest run first. `limit` counts runs. Read until `next` is null."""
    runs = await ctx.runs.records(limit + 1, RunFilter(ctx.caller.tenant, needs_answer=True, before_uid=cursor))

    async def waits_of(run: RunRecord) -> list[JsonObject]:
        about = {"run": run.id, "name": run.name, "user": run.username}
        return [
            wait | about | {"may_answer": ctx.caller.may_answer(run.username, wait)}
            for wait in await open_waits(ctx.engine, run)
            if (wait["kind"] in kind if kind else wait["kind"] not in ("timer", "child"))
        ]

    return await page_of(((run.uid, await waits_of(run)) for run in runs), limit)


@router.post("/runs/{id}/waits/{wait_id}", response_model=Run)
async def answer_wait(
    ctx: ThisRequest, run: VisibleRun, reply: Reply, wait_id: Segment, answer: Answer
) -> JsonResponse:
    """A wait takes one answer. A second answer, or an answer to a wait that has ended, is a conflict."""
    if answer.resolution:
        for warning in await ctx.runs.resolve(run.id, wait_id, answer.resolution, answer.output):
            warn(warning)
    elif answer.text is not None:
        await ctx.runs.answer(run.id, wait_id, answer.text)
    else:
        await ctx.runs.approve(run.id, wait_id, bool(answer.approved), answer.comment, answer.args)
    return await reply(run.id)
