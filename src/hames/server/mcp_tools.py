"""Serves workflows and agents as MCP tools."""

import base64
import itertools
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from typing import Any

import mcp_types as types
from fastapi import Response
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from pydantic import ValidationError
from starlette.types import Message, Receive, Scope, Send

from hames.definitions.agents import AgentSpec
from hames.definitions.keywords import explain_invalid
from hames.definitions.templates.engine import as_text
from hames.errors import HamesError, NotFound, UsageError
from hames.journal.values import Json, JsonObject, decode, encode, files_in
from hames.runs.views import view
from hames.runtime.catalog import Runnable
from hames.server.dependencies import RequestContext
from hames.server.protocols.parts import Call, Progress, Quiet, Rest, parts_of
from hames.server.responses import in_words
from hames.server.shapes import Body, Label
from hames.server.watch import MAX_WAIT_S, Watch
from hames.store.records import RunRecord

MAX_FILE_BYTES = 10 * 2**20  # Of all the files in one result. The others are only named in its text.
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
        # Progress needs a stream. Every other request gets plain JSON, which simple clients expect.
        self._sends_progress = "text/event-stream" in ctx.request.headers.get("accept", "") and _wants_progress(body)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def replay() -> Message:
            return self._unread.pop() if self._unread else await receive()

        server = Server("hames", version=_VERSION, on_list_tools=self._list_tools, on_call_tool=self._call_tool)
        limit_bytes = self._ctx.engine.settings.server.max_body_bytes
        manager = StreamableHTTPSessionManager(
            server, json_response=not self._sends_progress, stateless=True, max_request_body_size=limit_bytes
        )
        async with manager.run():
            await manager.handle_request(scope, replay, send)

    async def _list_tools(self, *_: object) -> types.ListToolsResult:
        tools = [
            types.Tool(name=entry.name, description=entry.description or None, input_schema=_input_schema(entry))
            for entry in await self._ctx.runs.definitions()
        ]
        return types.ListToolsResult(tools=tools)

    async def _call_tool(
        self, context: ServerRequestContext[Any], request: types.CallToolRequestParams
    ) -> types.CallToolResult:
        try:
            entry, watch = await self._ctx.runs.definition(request.name), self._ctx.watch()
            started = await self._start(request.name, entry, request.arguments or {})
            run, text = await (
                self._report(context, watch, started) if self._sends_progress else _wait(self._ctx, watch, started)
            )
            files = await self._files_of(run["output"])
        except HamesError as error:
            return _result(f"{error.code}: {error.message}", None, is_error=True)
        if run["thread"] and any(wait["kind"] == "question" for wait in run["waits"]):
            text += f" To answer, call this tool again with the answer as `message`, and the thread {run['thread']!r}."
        return _result(text, run, files, is_error=run["status"] in ("failed", "cancelled"))

    async def _start(self, name: str, entry: Runnable, arguments: JsonObject) -> RunRecord:
        if entry.kind != "agent":
            return await self._ctx.runs.start(name, arguments)
        turn = _as_turn(arguments)
        # A client can answer a question only with its next message on the thread.
        may_ask = isinstance(entry.spec, AgentSpec) and "ask_user" in entry.spec.agent.builtins
        thread = turn.thread or (f"mcp-{self._ctx.engine.host.token()}" if may_ask else None)
        return await self._ctx.runs.start(name, turn.params, message=turn.message, thread=thread)

    async def _report(self, context: ServerRequestContext[Any], watch: Watch, run: RunRecord) -> tuple[JsonObject, str]:
        """Clients restart their timeout at each notification, so one is sent even while nothing happens."""
        parts, counter = parts_of(self._ctx.engine, watch, run), itertools.count()

        async def report(message: str) -> None:
            await context.session.report_progress(next(counter), message=_well_formed(message))

        await report(latest := f"Run {run.id} is under way")
        async for part in parts:
            match part:
                case Progress(value=value):
                    await report(latest := as_text(value))
                case Call(tool=tool):
                    await report(latest := f"Calling {tool}")
                case Quiet():
                    await report(latest)
                case Rest():
                    return part.run, part.words
        shown = await view(self._ctx.engine, await self._ctx.runs.find(run.id))
        return shown, in_words(shown)

    async def _files_of(self, output: Json) -> list[types.ContentBlock]:
        blocks, room_bytes = [], MAX_FILE_BYTES
        for file in files_in(output):
            with suppress(NotFound):  # An output may name a file that this caller cannot see.
                if isinstance(file["size"], int) and file["size"] <= room_bytes:
                    data = await self._ctx.runs.download(file)
                    room_bytes -= len(data)
                    blocks.append(_block(file, data))
        return blocks


async def _wait(ctx: RequestContext, watch: Watch, started: RunRecord) -> tuple[JsonObject, str]:
    follower = await watch.until_rest(started, MAX_WAIT_S)
    run = await view(ctx.engine, follower.run)
    return run, in_words(run, await follower.holding_up())


def _wants_progress(body: bytes) -> bool:
    with suppress(ValueError, RecursionError, LookupError, TypeError):  # The library reports a bad request.
        request = decode(body)
        return request["method"] == "tools/call" and request["params"]["_meta"]["progressToken"] is not None
    return False


def _block(file: JsonObject, data: bytes) -> types.ContentBlock:
    content, content_type = base64.b64encode(data).decode(), str(file["content_type"])
    if content_type.startswith("image/"):
        return types.ImageContent(data=content, mime_type=content_type)
    if content_type.startswith("audio/"):
        return types.AudioContent(data=content, mime_type=content_type)
    uri = f"hames://files/{file['file']}"
    return types.EmbeddedResource(resource=types.BlobResourceContents(uri=uri, mime_type=content_type, blob=content))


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


def _result(
    text: str, run: JsonObject | None, files: Sequence[types.ContentBlock] = (), *, is_error: bool
) -> types.CallToolResult:
    content = [types.TextContent(text=_well_formed(text)), *files]
    return types.CallToolResult(content=content, structured_content=_well_formed(run), is_error=is_error)


def _well_formed(value: Json) -> Json:
    """The MCP library refuses lone surrogates, which models sometimes produce."""
    return decode(encode(value).decode("utf-8", "replace").encode())
