"""Serves workflows and agents as MCP tools."""

from importlib.metadata import version
from typing import Any

import mcp_types as types
from fastapi import Response
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from pydantic import ValidationError
from starlette.types import Message, Receive, Scope, Send

from hames.definitions.keywords import explain_invalid
from hames.errors import HamesError, UsageError
from hames.journal.values import JsonObject, decode, encode
from hames.runs.views import view
from hames.runtime.catalog import Runnable
from hames.server.dependencies import RequestContext
from hames.server.responses import in_words
from hames.server.shapes import Body, Label
from hames.server.watch import MAX_WAIT_S

_VERSION = version("hames")


class Turn(Body):
    message: str
    thread: Label | None = None
    params: dict[str, Any] | None = None


class McpResponse(Response):
    """Answers one request with a new MCP server, which knows only that request's caller."""

    def __init__(self, ctx: RequestContext, body: bytes) -> None:
        super().__init__()
        self._unread: list[Message] = [{"type": "http.request", "body": body}]
        self._ctx = ctx

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def replay() -> Message:
            return self._unread.pop() if self._unread else await receive()

        server = Server("hames", version=_VERSION, on_list_tools=self._list_tools, on_call_tool=self._call_tool)
        limit_bytes = self._ctx.engine.settings.server.max_body_bytes
        manager = StreamableHTTPSessionManager(
            server, json_response=True, stateless=True, max_request_body_size=limit_bytes
        )
        async with manager.run():
            await manager.handle_request(scope, replay, send)

    async def _list_tools(self, *_: object) -> types.ListToolsResult:
        tools = [
            types.Tool(name=entry.name, description=entry.description or None, input_schema=_input_schema(entry))
            for entry in await self._ctx.runs.definitions()
        ]
        return types.ListToolsResult(tools=tools)

    async def _call_tool(self, _: object, request: types.CallToolRequestParams) -> types.CallToolResult:
        try:
            run, text = await self._run(request.name, request.arguments or {})
        except HamesError as error:
            return _result(f"{error.code}: {error.message}", None, is_error=True)
        return _result(text, run, is_error=run["status"] in ("failed", "cancelled"))

    async def _run(self, name: str, arguments: JsonObject) -> tuple[JsonObject, str]:
        entry, watch = await self._ctx.runs.definition(name), self._ctx.watch()
        if entry.kind == "agent":
            turn = _as_turn(arguments)
            started = await self._ctx.runs.start(name, turn.params, message=turn.message, thread=turn.thread)
        else:
            started = await self._ctx.runs.start(name, arguments)
        follower = await watch.until_rest(started, MAX_WAIT_S)
        run = await view(self._ctx.engine, follower.run)
        return run, in_words(run, await follower.holding_up())


def _input_schema(entry: Runnable) -> JsonObject:
    params = (entry.params or {}) | {"type": "object"}
    if entry.kind != "agent":
        return params
    properties = {
        "message": {"type": "string"},
        "thread": {"type": "string", "description": "Give the same name again to continue a conversation"},
    }
    definitions: JsonObject = {name: params.pop(name) for name in ("$defs", "definitions") if name in params}
    required = ["message", "params"] if params.get("required") else ["message"]
    with_params = properties | {"params": params} if entry.params else properties
    return {"type": "object", "properties": with_params, "required": required, **definitions}


def _as_turn(arguments: JsonObject) -> Turn:
    try:
        return Turn.model_validate(arguments)
    except ValidationError as error:
        raise UsageError(explain_invalid(error)) from error


def _result(text: str, run: JsonObject | None, is_error: bool) -> types.CallToolResult:
    # The MCP library refuses lone surrogates, which models sometimes produce.
    text, run = decode(encode([text, run]).decode("utf-8", "replace").encode())
    return types.CallToolResult(content=[types.TextContent(text=text)], structured_content=run, is_error=is_error)
