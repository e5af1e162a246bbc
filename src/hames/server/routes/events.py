"""A run's journal, as a stream and in pages."""

from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Response
from pydantic import BaseModel, Field

from hames.journal.events import ENDED, Event, Kind
from hames.journal.values import JsonObject
from hames.runs.following import Follower
from hames.runs.views import describe_event
from hames.server.dependencies import ThisRequest, VisibleRun
from hames.server.responses import KEEP_ALIVE, PAGE_BYTES, EventStream, JsonResponse, sse, to_bytes
from hames.server.shapes import Page
from hames.server.watch import Watch
from hames.store.records import RunRecord
from hames.store.store import Store

MAX_SEQ = 2**53

router = APIRouter(prefix="/v1/runs/{id}", tags=["events"])

After = Annotated[int, Query(ge=-1, le=MAX_SEQ, description="Only events with a higher `seq`")]


class JournalEvent(BaseModel):
    seq: int
    kind: str
    path: str
    at: str
    data: dict[str, Any]


@router.get("/events", response_class=Response, responses={200: {"content": {EventStream.media_type: {}}}})
async def stream_events(
    call: ThisRequest,
    run: VisibleRun,
    last_event_id: Annotated[int | None, Header(ge=-1, le=MAX_SEQ)] = None,
    cursor: After = -1,
) -> EventStream:
    """Each event with its `seq` as its id, and live output such as `token` with no id, until the run ends."""
    watch = call.watch()
    return EventStream(_stream(watch, watch.follow(run, cursor if last_event_id is None else last_event_id)))


class JournalPage(Page[JournalEvent]):
    pass


@router.get("/journal", response_model=JournalPage)
async def read_journal(
    call: ThisRequest, run: VisibleRun, cursor: After = -1, limit: Annotated[int, Query(ge=1, le=10_000)] = 1000
) -> JsonResponse:
    """Large events end a page before its `limit`; go on until `next` is null."""
    page = await _read(call.engine.store, run, cursor + 1, limit)
    items, following = b",".join(body for _, body in page), next_cursor(run, [event for event, _ in page])
    return JsonResponse(b'{"items":[%b],"next":%b}' % (items, to_bytes(following)))


def next_cursor(run: RunRecord, page: list[Event]) -> str | None:
    return str(page[-1].seq) if page and page[-1].seq + 1 < run.next_seq else None


async def _read(store: Store, run: RunRecord, start_seq: int, limit: int) -> list[tuple[Event, bytes]]:
    """Each event with its JSON. Large fields are loaded an event at a time, until the page reaches `PAGE_BYTES`."""
    page, size_bytes = [], 0
    for event in await store.journals.read(run.uid, start_seq, limit):
        body = to_bytes(describe_event(replace(event, data=await store.blobs.restore(run.tenant, event.data))))
        page.append((event, body))
        size_bytes += len(body)
        if size_bytes >= PAGE_BYTES:
            break
    return page


async def _stream(watch: Watch, follower: Follower) -> AsyncIterator[bytes]:
    async for (run, live, _), keep_alive in watch.updates(follower):
        if live:
            yield b"".join(sse(each, each["kind"]) for each in live)
        async for batch in follower.new_events(whole=True):
            yield b"".join(sse(event, event["kind"], event["seq"]) for event in batch)
        if run.status in ENDED and run.is_settled:
            return
        if keep_alive:
            yield KEEP_ALIVE


MAX_EVENTS = 20_000


class Outline(BaseModel):
    seq: int
    kind: str
    path: str
    offset: float = Field(description="Seconds since the run was created")
    type: str | None = Field(None, description="Of the step or task")
    status: str | None = None
    took: float | None = Field(None, description="Seconds of work")
    tool: str | None = Field(None, description="Left out if the request is large")
    tokens: int | None = None
    wait: str | None = Field(None, description="The kind of wait that opened")
    hidden: bool | None = Field(None, description="The wait is the runtime's own")
    code: str | None = Field(None, description="Of the error")
    origin: str | None = Field(None, description="The path of the step that the error came from")


class OutlinePage(Page[Outline]):
    pass


@router.get("/timeline", response_model=OutlinePage)
async def read_timeline(
    call: ThisRequest,
    run: VisibleRun,
    cursor: After = -1,
    limit: Annotated[int, Query(ge=1, le=MAX_EVENTS)] = MAX_EVENTS,
) -> JsonResponse:
    """Each event in outline. The journal has the whole of it, under the same `seq`."""
    events = await call.engine.store.journals.read(run.uid, cursor + 1, limit)
    items = [_outline(event, run.created_at) for event in events]
    return JsonResponse({"items": items, "next": next_cursor(run, events)})


def _outline(event: Event, created_at: float) -> JsonObject:
    data = event.data
    offset_s = max(round(event.at - created_at, 4), 0)  # what a fork inherits is older than the fork
    outline = {"seq": event.seq, "kind": event.kind, "path": event.path, "offset": offset_s}
    if event.kind == Kind.NOTE:  # its fields are free
        return outline
    for name in ("type", "status", "took", "hidden"):
        if value := data.get(name):
            outline[name] = value
    if data.get("type") == "tool" and "request" in data:
        outline["tool"] = data["request"]["tool"]
    if usage := data.get("usage"):
        outline["tokens"] = usage["input_tokens"] + usage["output_tokens"]
    if event.kind == Kind.WAIT_OPENED:
        outline["wait"] = data["kind"]
    if error := data.get("error"):
        outline |= {"code": error["code"], "origin": error["path"]}
    return outline
