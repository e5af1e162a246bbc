"""Routes for chat: AG-UI, the Vercel AI SDK, Chat Completions, and the keys that a back end mints for its pages."""

import asyncio
import importlib
from typing import Annotated, Any

from fastapi import APIRouter, Header, Response
from fastapi import Body as FromBody
from pydantic import BaseModel, Field

from hames.runs import minted
from hames.server.auth import header_text
from hames.server.dependencies import Segment, ThisRequest
from hames.server.protocols import ai_sdk, chat_completions
from hames.server.protocols.chats import Chat, find_agent
from hames.server.responses import EventStream, JsonResponse
from hames.server.shapes import Body, Label, Page

router = APIRouter(prefix="/v1", tags=["chat"])

_STREAM: dict[int | str, dict[str, Any]] = {200: {"content": {EventStream.media_type: {}}}}


class KeyRequest(Body):
    user: Label
    roles: list[Label] = Field(min_length=1, description="Some of the caller's own roles")
    expires_in: float = Field(minted.DEFAULT_LIFE_S, gt=0, le=minted.MAX_LIFE_S, description="Seconds")


class MintedKey(BaseModel):
    key: str
    expires_at: str


class UIMessagePage(Page[dict[str, Any]]):
    pass


@router.post("/keys", response_model=MintedKey)
async def mint_key(ctx: ThisRequest, body: KeyRequest) -> JsonResponse:
    """Mint a short-lived key for one end user. It needs the permission `users:act`."""
    key = await minted.mint_key(ctx.engine, ctx.caller, body.user, body.roles, body.expires_in)
    return JsonResponse(key, headers={"Cache-Control": "no-store"})


@router.post("/ag-ui/{agent}", response_class=Response, responses=_STREAM)
async def speak_ag_ui(
    ctx: ThisRequest, agent: Segment, body: Annotated[dict[str, Any], FromBody(description="A RunAgentInput")]
) -> Response:
    """Take a turn, answer its interrupts, or rejoin it. With no user message, send the thread so far."""
    found = await find_agent(ctx, agent)
    # The protocol's library is slow to import, and most servers never need it.
    ag_ui = await asyncio.to_thread(importlib.import_module, "hames.server.protocols.ag_ui")
    response: Response = await ag_ui.respond(ctx, agent, found, body)
    return response


@router.post("/ai-sdk/{agent}", response_class=Response, responses=_STREAM)
async def speak_ai_sdk(ctx: ThisRequest, agent: Segment, body: ai_sdk.UIChatRequest) -> Response:
    """Take a turn, answer its approvals and questions, or rejoin it. The answer is a UI message stream."""
    return await ai_sdk.respond(ctx, agent, await find_agent(ctx, agent), body)


@router.get(
    "/ai-sdk/{agent}/{thread}/stream",
    response_class=Response,
    responses=_STREAM | {204: {"description": "There is nothing to rejoin"}},
)
async def rejoin_ai_sdk(ctx: ThisRequest, agent: Segment, thread: Segment) -> Response:
    """Stream the thread's last turn from its start, unless it ended over 15 minutes ago."""
    return await ai_sdk.rejoin(ctx, Chat(ctx, agent, await find_agent(ctx, agent), thread))


@router.get("/ai-sdk/{agent}/{thread}/messages", response_model=UIMessagePage)
async def read_ai_sdk_messages(ctx: ThisRequest, agent: Segment, thread: Segment) -> JsonResponse:
    """The agent's last 100 turns of the thread, as `UIMessage`s."""
    messages = await ai_sdk.history(ctx, Chat(ctx, agent, await find_agent(ctx, agent), thread))
    return JsonResponse({"items": messages, "next": None})


@router.get("/models", tags=["OpenAI"])
async def list_models(ctx: ThisRequest) -> JsonResponse:
    agents = [entry for entry in await ctx.runs.definitions() if entry.kind == "agent"]
    return JsonResponse({"object": "list", "data": [chat_completions.as_model(agent.name) for agent in agents]})


@router.get("/models/{model}", tags=["OpenAI"])
async def get_model(ctx: ThisRequest, model: Segment) -> JsonResponse:
    await find_agent(ctx, model)
    return JsonResponse(chat_completions.as_model(model))


@router.post("/chat/completions", tags=["OpenAI"], responses=_STREAM)
async def complete_chat(
    ctx: ThisRequest,
    chat: chat_completions.ChatRequest,
    hames_thread: Annotated[str | None, Header(description="The agent keeps this conversation's history")] = None,
    idempotency_key: Annotated[str | None, Header(description="The run's id")] = None,
) -> Response:
    """Run one turn of an agent. If it must wait for a person, the reply says so in its text and in `hames.waits`."""
    return await chat_completions.respond(ctx, chat, header_text(hames_thread), header_text(idempotency_key))
