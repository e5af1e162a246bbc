"""The endpoints for other agents: MCP and A2A. Each library takes a second to import, so that waits for a request."""

import asyncio
import importlib
from typing import TYPE_CHECKING

from fastapi import APIRouter, Response

from hames.errors import UsageError
from hames.journal.values import JsonObject
from hames.server.dependencies import Segment, ThisRequest
from hames.server.problems import MEDIA_TYPE
from hames.server.responses import JsonResponse

if TYPE_CHECKING:
    from hames.server.protocols.a2a import Endpoint

router = APIRouter()

_JSON: JsonObject = {"content": {"application/json": {"schema": {"type": "object"}}}}
_OR_A_STREAM = {"content": _JSON["content"] | {"text/event-stream": {}}}
_REFUSED = {"description": "A JSON-RPC error, or a problem", "content": _JSON["content"] | {MEDIA_TYPE: {}}}


@router.post("/mcp", tags=["MCP"], openapi_extra={"requestBody": _JSON}, responses={200: _OR_A_STREAM, "4XX": _REFUSED})
async def speak_mcp(ctx: ThisRequest) -> Response:
    """Streamable HTTP, with no sessions. Each workflow and agent that the caller may start is a tool."""
    body = await ctx.request.body()  # Read it here, so that a body that is too large gets the usual error.
    if not ctx.request.headers.get("content-type", "").startswith("application/json"):
        raise UsageError("an MCP request needs the header `Content-Type: application/json`")
    module = await asyncio.to_thread(importlib.import_module, "hames.server.mcp_tools")
    response: Response = module.McpResponse(ctx, body)
    return response


@router.get("/a2a/{name}/.well-known/agent-card.json", tags=["A2A"], responses={200: _JSON})
async def get_agent_card(ctx: ThisRequest, name: Segment) -> JsonResponse:
    """The card of an agent or a workflow that the caller may start."""
    return JsonResponse((await _endpoint(ctx, name)).card())


@router.post("/a2a/{name}/", include_in_schema=False)  # Some clients add the slash.
@router.post("/a2a/{name}", tags=["A2A"], openapi_extra={"requestBody": _JSON}, responses={200: _OR_A_STREAM})
async def speak_a2a(ctx: ThisRequest, name: Segment) -> Response:
    """A2A 1.0 and 0.3 over JSON-RPC. A task is a run, and an agent's context is a thread."""
    await ctx.request.body()  # The SDK would turn the error for a body that is too large into one of its own.
    return await (await _endpoint(ctx, name)).respond()


async def _endpoint(ctx: ThisRequest, name: str) -> "Endpoint":
    entry = await ctx.runs.definition(name)
    module = await asyncio.to_thread(importlib.import_module, "hames.server.protocols.a2a")
    endpoint: Endpoint = module.Endpoint(ctx, name, entry)
    return endpoint
