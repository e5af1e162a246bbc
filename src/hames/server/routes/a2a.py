"""The A2A endpoints. The A2A library takes a second to import, so it is imported on the first request."""

import asyncio
import importlib
from typing import TYPE_CHECKING

from fastapi import APIRouter, Response

from hames.server.dependencies import Segment, ThisRequest
from hames.server.responses import JsonResponse
from hames.server.routes.mcp import JSON_RPC, OR_A_STREAM

if TYPE_CHECKING:
    from hames.server.protocols.a2a import Endpoint

router = APIRouter(tags=["A2A"])


@router.get("/a2a/{name}/.well-known/agent-card.json", responses={200: JSON_RPC})
async def get_agent_card(ctx: ThisRequest, name: Segment) -> JsonResponse:
    """The card of an agent or a workflow that the caller may start."""
    return JsonResponse((await _endpoint(ctx, name)).card())


@router.post("/a2a/{name}/", include_in_schema=False)  # Some clients add the slash.
@router.post("/a2a/{name}", openapi_extra={"requestBody": JSON_RPC}, responses={200: OR_A_STREAM})
async def speak_a2a(ctx: ThisRequest, name: Segment) -> Response:
    """A2A 1.0 and 0.3 over JSON-RPC. A task is a run, and an agent's context is a thread."""
    await ctx.request.body()  # Read it here, so that a body that is too large gets the usual error.
    return await (await _endpoint(ctx, name)).respond()


async def _endpoint(ctx: ThisRequest, name: str) -> "Endpoint":
    entry = await ctx.runs.definition(name)
    module = await asyncio.to_thread(importlib.import_module, "hames.server.protocols.a2a")
    endpoint: Endpoint = module.Endpoint(ctx, name, entry)
    return endpoint
