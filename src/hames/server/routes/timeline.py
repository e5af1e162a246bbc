"""A run's journal without its contents, small enough to draw a long run from."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from hames.journal.events import Event, Kind
from hames.journal.values import JsonObject
from hames.server.dependencies import ThisCall, VisibleRun
from hames.server.responses import JsonResponse
from hames.server.routes.events import After, next_cursor
from hames.server.shapes import Page

MAX_EVENTS = 20_000

router = APIRouter(prefix="/v1/runs/{id}", tags=["events"])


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
    call: ThisCall, run: VisibleRun, cursor: After = -1, limit: Annotated[int, Query(ge=1, le=MAX_EVENTS)] = MAX_EVENTS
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
