"""Starting, finding and steering runs."""

from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query
from fastapi import Body as FromBody
from pydantic import BaseModel, Field

from hames.runs.views import list_view
from hames.server.dependencies import Reply, Segment, TagsInQuery, ThisRequest, VisibleRun
from hames.server.responses import JsonResponse, page_of, warn
from hames.server.shapes import Body, Cursor, Label, Page, PageSize, Priority, Run, Status, timestamp
from hames.store.tables.runs import RunFilter

router = APIRouter(prefix="/v1/runs", tags=["runs"])

RequestKey = Annotated[
    Label | None, Header(alias="Idempotency-Key", description="A repeat with the same key does nothing more")
]


class Start(Body):
    name: Label = Field(description="A workflow or an agent, as `name` or `name@version`")
    params: dict[str, Any] | None = None
    message: str | None = Field(None, description="For an agent")
    id: Label | None = Field(None, description="The same id with the same request gives the same run")
    thread: Label | None = Field(None, description="The conversation that this is a turn of")
    tags: dict[str, str] | None = Field(None, description="To find the run by")
    priority: Priority | None = None
    start_at: datetime | None = Field(None, strict=False, description="The run stays queued until then")
    may_answer: bool = Field(True, description="If false, a message is a new turn even if its thread has a question")


@router.post("", response_model=Run)
async def start_run(ctx: ThisRequest, reply: Reply, start: Start) -> JsonResponse:
    run = await ctx.runs.start(
        start.name,
        start.params,
        message=start.message,
        id=start.id,
        thread=start.thread,
        tags=start.tags,
        priority=start.priority,
        start_at=timestamp(start.start_at),
        may_answer=start.may_answer,
    )
    return await reply(run.id)


class RunPage(Page[Run]):
    pass


@router.get("", response_model=RunPage)
async def list_runs(
    ctx: ThisRequest,
    tags: TagsInQuery,
    status: Annotated[list[Status] | None, Query()] = None,
    name: Label | None = None,
    user: Label | None = None,
    thread: Label | None = None,
    q: Annotated[Label | None, Query(description="A part of the name, id, user or thread, in any letter case")] = None,
    last_turn: Annotated[bool, Query(description="Only the latest run of each thread")] = False,
    since: datetime | None = None,
    until: datetime | None = None,
    cursor: Cursor = None,
    limit: PageSize = 50,
) -> JsonResponse:
    """List runs, newest first. `since` and `until` bound the creation time. Large runs may end a page early."""
    wanted = RunFilter(
        ctx.caller.tenant,
        statuses=status or (),
        name=name,
        user=user,
        thread=thread,
        since=timestamp(since),
        until=timestamp(until),
        tags=tags,
        text=q and q.strip(),
        is_last_turn=last_turn,
        before_uid=cursor,
    )
    runs = await ctx.runs.records(limit + 1, wanted)
    return await page_of(((run.uid, [await list_view(ctx.engine, run)]) for run in runs), limit)


@router.get("/{id}", response_model=Run)
async def get_run(run: VisibleRun, reply: Reply) -> JsonResponse:
    return await reply(run.id)


@router.post("/{id}/signals/{name}", response_model=Run)
async def send_signal(
    ctx: ThisRequest, run: VisibleRun, reply: Reply, name: Segment, data: Annotated[Any, FromBody()] = None
) -> JsonResponse:
    """The body is the signal's data. A signal that nothing waits for yet is queued."""
    await ctx.runs.signal(run.id, name, data)
    return await reply(run.id)


@router.post("/{id}/cancel", response_model=Run)
async def cancel_run(
    ctx: ThisRequest, run: VisibleRun, reply: Reply, force: bool = False, key: RequestKey = None
) -> JsonResponse:
    """Effects in flight get 10 s to end, so that they are not left in doubt. `force` does not wait."""
    await ctx.runs.cancel(run.id, force=force, key=key)
    return await reply(run.id)


@router.post("/{id}/retry", response_model=Run)
async def retry_run(ctx: ThisRequest, run: VisibleRun, reply: Reply, key: RequestKey = None) -> JsonResponse:
    """Continue the run from its failed steps, with no more permissions than the caller has."""
    await ctx.runs.retry(run.id, key=key)
    if await ctx.runs.changed_files(run.id):
        warn("definition files have changed since the run started. It goes on with the old ones; a fork uses today's")
    return await reply(run.id)


class Changes(BaseModel):
    has_changed: bool
    files: list[str] = Field(description="Their paths, for a caller who sees all runs")
    revision: str = Field(description="It names today's files, and changes when they do")


@router.get("/{id}/changes", response_model=Changes)
async def get_changes(ctx: ThisRequest, run: VisibleRun) -> JsonResponse:
    """Whether definition files have changed since the run started. A retry keeps the old ones, and a fork does not."""
    files, today = await ctx.runs.changed_files(run.id), await ctx.engine.catalog()
    shown = files if ctx.caller.sees_all else []
    return JsonResponse({"has_changed": bool(files), "files": shown, "revision": today.snapshot.digest[:12]})
