"""A run's journal, as a stream and in pages."""

from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Response
from pydantic import BaseModel

from hames.dispatch.control import Control
from hames.dispatch.views import describe_event
from hames.journal.events import ENDED
from hames.server.dependencies import ThisCall, VisibleRun
from hames.server.responses import KEEP_ALIVE, EventStream, JsonResponse, sse
from hames.server.shapes import Page
from hames.server.watch import Sight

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
    return EventStream(_stream(call.engine.control, call.watch().sights(run), after + 1))


@router.get("/journal", response_model=Page[JournalEvent])
async def read_journal(
    call: ThisCall, run: VisibleRun, cursor: After = -1, limit: Annotated[int, Query(ge=1, le=10_000)] = 1000
) -> JsonResponse:
    events = await call.engine.control.events(run, cursor + 1, limit)
    has_more = bool(events) and events[-1].seq + 1 < run.next_seq
    return JsonResponse({"items": list(map(describe_event, events)), "next": str(events[-1].seq) if has_more else None})


async def _stream(control: Control, sights: AsyncIterator[Sight], next_seq: int) -> AsyncIterator[bytes]:
    async for run, live, keep_alive in sights:
        if live:
            yield b"".join(sse(each, each["kind"]) for each in live)
        while next_seq < run.next_seq and (events := await control.events(run, next_seq, EVENTS_PER_WRITE)):
            yield b"".join(sse(describe_event(event), event.kind, event.seq) for event in events)
            next_seq = events[-1].seq + 1
        if run.status in ENDED and run.is_settled:
            return
        if keep_alive:
            yield KEEP_ALIVE
