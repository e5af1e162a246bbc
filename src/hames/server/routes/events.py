"""A run's journal, as a stream and in pages."""

from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Response
from pydantic import BaseModel

from hames.dispatch.views import describe_event
from hames.journal.events import ENDED, Event
from hames.server.dependencies import ThisCall, VisibleRun
from hames.server.responses import KEEP_ALIVE, PAGE_BYTES, EventStream, JsonResponse, sse, to_bytes
from hames.server.shapes import Page
from hames.server.watch import Sight
from hames.store.records import RunRecord
from hames.store.store import Store

EVENTS_PER_WRITE = 100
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
    call: ThisCall,
    run: VisibleRun,
    last_event_id: Annotated[int | None, Header(ge=-1, le=MAX_SEQ)] = None,
    cursor: After = -1,
) -> EventStream:
    """Each event with its `seq` as its id, and live output such as `token` with no id, until the run ends."""
    after = cursor if last_event_id is None else last_event_id
    return EventStream(_stream(call.engine.store, call.watch().sights(run), after + 1))


class JournalPage(Page[JournalEvent]):
    pass


@router.get("/journal", response_model=JournalPage)
async def read_journal(
    call: ThisCall, run: VisibleRun, cursor: After = -1, limit: Annotated[int, Query(ge=1, le=10_000)] = 1000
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
        body = to_bytes(describe_event(event) | {"data": await store.blobs.restore(run.tenant, event.data)})
        page.append((event, body))
        size_bytes += len(body)
        if size_bytes >= PAGE_BYTES:
            break
    return page


async def _stream(store: Store, sights: AsyncIterator[Sight], next_seq: int) -> AsyncIterator[bytes]:
    async for run, live, keep_alive in sights:
        if live:
            yield b"".join(sse(each, each["kind"]) for each in live)
        while next_seq < run.next_seq and (page := await _read(store, run, next_seq, EVENTS_PER_WRITE)):
            yield b"".join(sse(body, event.kind, event.seq) for event, body in page)
            next_seq = page[-1][0].seq + 1
        if run.status in ENDED and run.is_settled:
            return
        if keep_alive:
            yield KEEP_ALIVE
