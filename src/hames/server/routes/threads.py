"""Listing, reading, importing, searching and deleting conversations."""

from collections.abc import AsyncIterator
from typing import Annotated, Literal

from fastapi import APIRouter, Query
from pydantic import BaseModel, ConfigDict, Field

from hames.journal.values import Json
from hames.runs.threads import MAX_FOUND, MAX_IMPORTED, ImportedMessage
from hames.server.dependencies import Segment, ThisRequest
from hames.server.responses import JsonResponse, page_of
from hames.server.shapes import Label, Page, PageSize

router = APIRouter(prefix="/v1/threads", tags=["threads"])


class Thread(BaseModel):
    id: str
    user: str = Field(description="Its owner, who was the first to add to it")


class Message(BaseModel):
    index: int = Field(description="Its position among the thread's messages, from 0")
    role: Literal["user", "assistant"]
    content: str
    name: str | None = None
    at: str | None = None


class Import(BaseModel):
    model_config = ConfigDict(extra="forbid")

    messages: list[ImportedMessage] = Field(max_length=MAX_IMPORTED)


class ThreadId(BaseModel):
    id: str


class ThreadPage(Page[Thread]):
    pass


class MessagePage(Page[Message]):
    pass


@router.get("", response_model=ThreadPage)
async def list_threads(
    ctx: ThisRequest,
    user: Label | None = None,
    q: Annotated[Label | None, Query(description="A part of the id or the owner, in any letter case")] = None,
    cursor: Label | None = None,
    limit: PageSize = 100,
) -> JsonResponse:
    """List threads in the order of their ids."""
    found = await ctx.runs.threads.page(user, cursor or "", limit + 1, q or "")
    return JsonResponse({"items": found[:limit], "next": found[limit - 1]["id"] if len(found) > limit else None})


@router.get("/{thread}/messages", response_model=MessagePage)
async def read_messages(
    ctx: ThisRequest,
    thread: Segment,
    cursor: Annotated[int, Query(ge=-1, description="Only messages with a higher `index`")] = -1,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 1000,
) -> JsonResponse:
    """List what users and agents said, oldest first. A thread that does not exist has no messages."""
    messages = await ctx.runs.threads.messages(thread)

    async def later() -> AsyncIterator[tuple[str, list[Json]]]:
        for message in messages[cursor + 1 :]:
            yield str(message["index"]), [message]

    return await page_of(later(), limit)


@router.post("/{thread}/messages", response_model=ThreadId)
async def import_messages(ctx: ThisRequest, thread: Segment, body: Import) -> JsonResponse:
    """Add history for the thread's next turn to remember. It starts no run, and calls no model."""
    await ctx.runs.threads.append(thread, [message.model_dump() for message in body.messages])
    return JsonResponse({"id": thread})


@router.get("/{thread}/search", response_model=MessagePage)
async def search_messages(
    ctx: ThisRequest,
    thread: Segment,
    text: Annotated[str, Query(max_length=10_000)],
    limit: Annotated[int, Query(ge=1, le=MAX_FOUND)] = 10,
) -> JsonResponse:
    """Find the messages that best match a text, best first."""
    return JsonResponse({"items": await ctx.runs.threads.search(thread, text, limit), "next": None})


@router.delete("/{thread}", response_model=ThreadId)
async def delete_thread(ctx: ThisRequest, thread: Segment) -> JsonResponse:
    """Erase the thread and its runs. It is a conflict if one of them has not finished."""
    await ctx.runs.threads.delete(thread)
    return JsonResponse({"id": thread})
