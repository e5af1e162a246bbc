"""The MCP endpoint. The MCP library takes a second to import, so it is imported on the first request."""

import asyncio
import importlib

from fastapi import APIRouter, Response

from hames.errors import UsageError
from hames.journal.values import JsonObject
from hames.server.dependencies import ThisRequest
from hames.server.problems import MEDIA_TYPE

router = APIRouter(tags=["MCP"])

JSON_RPC = {"content": {"application/json": {"schema": {"type": "object"}}}}
OR_A_STREAM: JsonObject = {"content": JSON_RPC["content"] | {"text/event-stream": {}}}
_REFUSED = {"description": "A JSON-RPC error, or a problem", "content": JSON_RPC["content"] | {MEDIA_TYPE: {}}}


@router.post("/mcp", openapi_extra={"requestBody": JSON_RPC}, responses={200: OR_A_STREAM, "4XX": _REFUSED})
async def speak_mcp(ctx: ThisRequest) -> Response:
    """Streamable HTTP, with no sessions. Each workflow and agent that the caller may start is a tool."""
    body = await ctx.request.body()  # Read it here, so that a body that is too large gets the usual error.
    if not ctx.request.headers.get("content-type", "").startswith("application/json"):
        raise UsageError("an MCP request needs the header `Content-Type: application/json`")
    module = await asyncio.to_thread(importlib.import_module, "hames.server.mcp_tools")
    response: Response = module.McpResponse(ctx, body)
    return response
