"""The MCP endpoint. The library takes a second to import, so that waits for the first client."""

import asyncio
import importlib

from fastapi import APIRouter, Response

from hames.server.dependencies import ThisCall

router = APIRouter(tags=["MCP"])


@router.post("/mcp", openapi_extra={"requestBody": {"content": {"application/json": {"schema": {"type": "object"}}}}})
async def speak_mcp(call: ThisCall) -> Response:
    """Streamable HTTP, with no sessions. Each workflow and agent that the caller may start is a tool."""
    body = await call.request.body()  # here, where one that is too large gets the usual answer
    module = await asyncio.to_thread(importlib.import_module, "hames.server.mcp_tools")
    response: Response = module.McpResponse(call, body)
    return response
