"""Routes that read a run's journal: as a stream, in pages, and as a timeline."""

from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Annotated, Any, Literal, cast

from fastapi import APIRouter, Header, Query, Response
from pydantic import BaseModel, Field

from hames.journal.events import ENDED, Event
from hames.runs.debugging import DebuggingService
from hames.runs.following import Follower
from hames.runs.interface import AT_REST
from hames.runs.views import describe_event
from hames.server.dependencies import ThisRequest, VisibleRun
from hames.server.event_schemas import STREAM
from hames.server.responses import KEEP_ALIVE, PAGE_BYTES, EventStream, JsonResponse, sse, to_bytes
from hames.server.shapes import Page
from hames.server.watch import Watch
from hames.store.records import RunRecord

MAX_SEQ = 2**53
MAX_EVENTS = 20_000

router = APIRouter(prefix="/v1/runs/{id}", tags=["events"])

After = Annotated[int, Query(ge=-1, le=MAX_SEQ, description="Only events with a higher `seq`")]


class JournalEvent(BaseModel):
    seq: int
    kind: str
    path: str
    at: str
    data: dict[str, Any]


@router.get("/events", response_class=Response, responses={200: {"content": {EventStream.media_type: STREAM}}})
async def stream_events(
    ctx: ThisRequest,
    run: VisibleRun,
    last_event_id: Annotated[int | None, Header(ge=-1, le=MAX_SEQ)] = None,
    cursor: After = -1,
    until: Annotated[
        Literal["end", "rest"], Query(description="With `rest`, also stop when the run needs someone")
    ] = "end",
) -> EventStream:
    """Stream events until the run ends. An event's id is its `seq`. Live output, such as `token`, has no id."""
    watch = ctx.watch()
    return EventStream(_stream(watch, watch.follow(run, cursor if last_event_id is None else last_event_id), until))


class JournalPage(Page[JournalEvent]):
    pass


@router.get("/journal", response_model=JournalPage)
async def read_journal(
    ctx: ThisRequest, run: VisibleRun, cursor: After = -1, limit: Annotated[int, Query(ge=1, le=10_000)] = 1000
) -> JsonResponse:
    """Large events may end a page before its `limit`, so keep reading until `next` is null."""
    store, bodies, size_bytes = ctx.engine.store, [], 0
    events = await store.journals.read(run.uid, cursor + 1, limit)
    for event in events:  # Large fields are loaded for one event at a time, until the page is full.
        bodies.append(to_bytes(describe_event(replace(event, data=await store.blobs.restore(run.tenant, event.data)))))
        size_bytes += len(bodies[-1])
        if size_bytes >= PAGE_BYTES:
            break
    cursor_json = to_bytes(_next_cursor(run, events[: len(bodies)]))
    return JsonResponse(b'{"items":[%b],"next":%b}' % (b",".join(bodies), cursor_json))


def _next_cursor(run: RunRecord, page: list[Event]) -> str | None:
    return str(page[-1].seq) if page and page[-1].seq + 1 < run.next_seq else None


async def _stream(watch: Watch, follower: Follower, until: str) -> AsyncIterator[bytes]:
    async for update, keep_alive in watch.updates(follower):
        async for batch in follower.events(update, whole=True):
            yield b"".join(sse(event, event["kind"], cast(int | None, event.get("seq"))) for event in batch)
        if until == "rest" and await follower.is_at_rest():
            yield sse({"kind": AT_REST}, AT_REST)
            return
        if update.run.status in ENDED and update.run.is_settled:
            return
        if keep_alive:
            yield KEEP_ALIVE


class Outline(BaseModel):
    seq: int
    kind: str
    path: str
    offset: float = Field(description="Seconds since the run was created")
    type: str | None = Field(None, description="Of the step or task")
    status: str | None = None
    took: float | None = Field(None, description="Seconds of work")
    tool: str | None = Field(None, description="It may be left out if many requests are large")
    calls: list[str] | None = Field(None, description="The tools that a model asked for, unless its reply is large")
    tokens: int | None = None
    wait: str | None = Field(None, description="The kind of wait that opened")
    hidden: bool | None = Field(None, description="The wait is the runtime's own")
    code: str | None = Field(None, description="Of the error")
    origin: str | None = Field(None, description="The path of the step that the error came from")
    edited: bool | None = Field(None, description="A fork gave this output")
    of: list[str] | None = Field(None, description="The paths that an undo undoes")
    by: str | None = Field(None, description="Who started the run, or sent the signal, answer, cancel or retry")
    mail: int | None = Field(None, description="The `seq` of the signal, answer, cancel or retry that this consumed")
    note: str | None = Field(None, description="The type of a note")
    agent: str | None = Field(None, description="The agent that begins at a note's path")


class OutlinePage(Page[Outline]):
    pass


@router.get("/timeline", response_model=OutlinePage)
async def read_timeline(
    ctx: ThisRequest,
    run: VisibleRun,
    cursor: After = -1,
    limit: Annotated[int, Query(ge=1, le=MAX_EVENTS)] = MAX_EVENTS,
) -> JsonResponse:
    """List an outline of each event. The journal has the full event under the same `seq`."""
    events = await ctx.engine.store.journals.read(run.uid, cursor + 1, limit)
    items = await DebuggingService(ctx.runs).outlines(run, events)
    return JsonResponse({"items": items, "next": _next_cursor(run, events)})
