"""Routes to list the waits that need a person, and to answer them."""

from typing import Annotated, Any, Literal, Self

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field, model_validator

from hames.journal.values import JsonObject
from hames.runs.waits import ANSWERABLE
from hames.server.dependencies import Reply, Segment, ThisRequest, VisibleRun
from hames.server.responses import PAGE_BYTES, JsonResponse, page_of, to_bytes, warn
from hames.server.shapes import Body, Cursor, Page, PageSize, Run, Status, Wait
from hames.store.records import RunRecord
from hames.store.tables.runs import RunFilter

router = APIRouter(prefix="/v1", tags=["waits"])

Answerable = Literal["signal", "approval", "question", "in_doubt", "diverged", "crashing", "undo_failed"]
Position = Annotated[int, Query(ge=0, description="The `next` of the page before")]


class OpenWait(Wait):
    run: str = Field(description="The run's id")
    name: str = Field(description="The run's workflow or agent")
    user: str
    thread: str | None
    run_status: Status
    may_answer: bool


class PastWait(Wait):
    state: Literal["open", "answered", "expired", "withdrawn"]
    answer: dict[str, Any] | None = Field(description="The fields that it was answered with, and `by` and `at`")


class Said(BaseModel):
    role: Literal["user", "assistant"]
    content: str


class InboxWait(OpenWait):
    later_messages: list[str] = Field([], description="For an approval: what is queued behind it in its thread")


class WaitInContext(PastWait):
    run_status: Status
    later_messages: list[str] = Field([], description="For an approval: what is queued behind it in its thread")
    may_answer: bool
    request: dict[str, Any] = Field(description="What the run was started with")
    conversation: list[Said] = Field(description="If a model asked for this: the last messages before it did")


class Answer(Body):
    approved: bool | None = Field(None, description="For an approval")
    comment: str | None = None
    args: dict[str, Any] | None = Field(None, description="With an approval: arguments to use in place of the call's")
    text: str | None = Field(None, description="For a question")
    resolution: Literal["done", "retry", "fail"] | None = Field(None, description="For a blocked run")
    output: Any = Field(None, description="With `done`: what the effect returned")
    data: Any = Field(None, description="For a signal, which then goes to this wait only. It may be null")

    @property
    def is_signal(self) -> bool:
        return "data" in self.model_fields_set and (self.approved, self.text, self.resolution) == (None, None, None)

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        given = sum(each is not None for each in (self.approved, self.text, self.resolution, self.data))
        if given != 1 and not self.is_signal:
            raise ValueError("give either `approved`, `text`, `resolution` or `data`")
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
        return [wait for wait in await ctx.runs.waits.open_in(run) if wait["kind"] in (kind or ANSWERABLE)]

    return await page_of(((run.uid, await waits_of(run)) for run in runs), limit)


class InboxPage(Page[InboxWait]):
    total: int = Field(description="Of the waits that fit the filters")
    answerable: int = Field(description="Of those, how many the caller may answer")
    counts: dict[str, int] = Field(description="By kind, of the waits that fit `q`")
    is_partial: bool = Field(description="So many runs wait that only the newest were read")


@router.get("/inbox", response_model=InboxPage)
async def read_inbox(
    ctx: ThisRequest,
    kind: Annotated[list[Answerable] | None, Query()] = None,
    q: Annotated[str, Query(max_length=200, description="Words in a wait's run, user, tool, message or args")] = "",
    cursor: Position = 0,
    limit: Annotated[int, Query(ge=0, le=500)] = 50,
) -> JsonResponse:
    """List open waits: first what the caller may answer, of that first what blocks a run, and then the oldest."""
    inbox = await ctx.runs.waits.inbox(kind or (), q)
    totals = {"total": len(inbox.waits), "answerable": sum(wait["may_answer"] for wait in inbox.waits)}
    totals |= {"counts": inbox.counts, "is_partial": inbox.is_partial}
    page = _slice(inbox.waits, cursor, limit)
    items = [wait | await ctx.runs.waits.said_since(wait, wait["thread"]) for wait in page["items"]]
    return JsonResponse(page | totals | {"items": items})


class PastWaitPage(Page[PastWait]):
    pass


@router.get("/runs/{id}/waits", response_model=PastWaitPage)
async def list_run_waits(
    ctx: ThisRequest, run: VisibleRun, cursor: Position = 0, limit: PageSize = 100
) -> JsonResponse:
    """List the waits in which the run has asked for a person, open or not, oldest first."""
    return JsonResponse(_slice(await ctx.runs.waits.history(run.id), cursor, limit))


@router.get("/runs/{id}/waits/{wait_id}", response_model=WaitInContext)
async def get_wait(ctx: ThisRequest, run: VisibleRun, wait_id: Segment) -> JsonResponse:
    """One wait, with what led to it and how it ended."""
    return JsonResponse(await ctx.runs.waits.one(run.id, wait_id))


@router.post("/runs/{id}/waits/{wait_id}", response_model=Run)
async def answer_wait(
    ctx: ThisRequest, run: VisibleRun, reply: Reply, wait_id: Segment, answer: Answer
) -> JsonResponse:
    """A wait takes one answer. A second answer, or an answer to a wait that has ended, is a conflict."""
    if answer.resolution:
        for warning in await ctx.runs.resolve(run.id, wait_id, answer.resolution, answer.output):
            warn(warning)
    elif answer.is_signal:
        await ctx.runs.signal_wait(run.id, wait_id, answer.data)
    elif answer.text is not None:
        await ctx.runs.answer(run.id, wait_id, answer.text)
    else:
        await ctx.runs.approve(run.id, wait_id, bool(answer.approved), answer.comment, answer.args)
    return await reply(run.id)


def _slice(waits: list[JsonObject], start: int, limit: int) -> JsonObject:
    """A page of a list that is in memory. Like any other page, it ends early if its items are large."""
    end, size_bytes = start, 0
    while end < min(start + limit, len(waits)) and size_bytes < PAGE_BYTES:
        end, size_bytes = end + 1, size_bytes + len(to_bytes(waits[end]))
    return {"items": waits[start:end], "next": str(end) if start < end < len(waits) else None}
