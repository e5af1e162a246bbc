"""A client for an MCP server, over stdio or streamable HTTP. It reconnects when the server restarts.

When a connection dies, nobody can tell whether a request got through. So an effect is sent only over a connection that
has just answered, and this module never resends it.
"""

import asyncio
import base64
import json
import logging
import mimetypes
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

from hames.definitions.base import Effect
from hames.definitions.schema.checks import schema_mistake
from hames.errors import UNCERTAIN, OutcomeUnknown, ToolError
from hames.extras import needs_extra
from hames.journal.secrets import shorten
from hames.journal.values import File, JsonObject, encode
from hames.kernel.steps import Attempt
from hames.tools.contract import DISPLAY_CHARS, UnusableReply, reply_too_large, traceparent
from hames.tools.transports.http import json_or_text

with needs_extra("mcp", "A tool with `mcp`"):
    import httpx2
    from mcp import Client, MCPError, StdioServerParameters
    from mcp.client.streamable_http import streamable_http_client
    from mcp.shared.exceptions import SessionNotFoundError
    from mcp_types import INVALID_PARAMS, METHOD_NOT_FOUND, CallToolResult, TextContent

MAX_TOOL_PAGES = 100
CONNECT_TIMEOUT_S = 60
CLOSE_GRACE_S = 5
KEY_FIELD = "hames/idempotency-key"
_HEADERS_FROM_META = {"traceparent": "traceparent", KEY_FIELD: "Idempotency-Key"}

log = logging.getLogger("hames.tools")


class _Link:
    """One connection to the server. The `holder` task keeps it open until `ended` is set."""

    holder: asyncio.Task[None]

    def __init__(self) -> None:
        self.client: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        self.ended = asyncio.Event()


class McpServer:
    def __init__(
        self, name: str, target: Sequence[str], headers: Mapping[str, str], env: Mapping[str, str], folder: Path
    ) -> None:
        """`target` is either a single URL or the words of a command."""
        self._name = name
        self._target = target
        self._headers = headers
        self._env = env
        self._folder = folder
        self._link: _Link | None = None
        self._holders: set[asyncio.Task[None]] = set()

    async def list_tools(self) -> list[JsonObject]:
        client, tools, cursor = await self._live_client(probe=True), [], None
        for _ in range(MAX_TOOL_PAGES):
            try:
                page = await client.list_tools(cursor=cursor)
            except Exception as error:
                raise self._unreachable(error) from None
            tools += page.tools
            if not (cursor := page.next_cursor):
                break
        return [
            {
                "name": tool.name,
                "description": tool.description or "",
                "input": self._valid_schema(tool.name, tool.input_schema) or {"type": "object"},
                "output": self._valid_schema(tool.name, tool.output_schema),
                "read_only": bool(tool.annotations and tool.annotations.read_only_hint),
            }
            for tool in tools
        ]

    async def call(self, attempt: Attempt, name: str, args: JsonObject, effect: Effect, max_reply_bytes: int) -> object:
        is_effect = effect != "read"
        meta = {"traceparent": traceparent(attempt.run.record.uid, attempt.path)}
        if attempt.key:
            meta[KEY_FIELD] = attempt.key
        try:
            result = await self._send(name, args, meta, probe=is_effect)
        except (OutcomeUnknown, ToolError):
            if is_effect:
                raise
            result = await self._send(name, args, meta, probe=True)
        if len(encode(result.model_dump(mode="json"))) > max_reply_bytes:
            raise reply_too_large(max_reply_bytes)
        text = "\n".join(block.text for block in result.content if isinstance(block, TextContent))
        if result.is_error:
            # A server sets `is_error` both when it refuses the arguments and when its work fails halfway.
            message = f"{self._name}.{name} failed: {shorten(text, 2000)}"
            raise UnusableReply(message, code="tool_failed", details={UNCERTAIN: True} if is_effect else None)
        if text:
            attempt.detail["display"] = shorten(text, DISPLAY_CHARS)
        if result.structured_content is not None:
            return result.structured_content
        parts = [_content(block) for block in result.content]
        return parts[0] if len(parts) == 1 else parts or None

    async def close(self) -> None:
        self._drop(self._link)
        if self._holders:
            await asyncio.wait(self._holders, timeout=CLOSE_GRACE_S)

    def _valid_schema(self, name: str, schema: JsonObject | None) -> JsonObject | None:
        """Drop an invalid schema, so that it does not make the server's other tools unusable."""
        if schema and (mistake := schema_mistake(schema)):
            log.warning("%s.%s has an invalid schema, so only its server checks it: %s", self._name, name, mistake)
            return None
        return schema

    async def _send(self, name: str, args: JsonObject, meta: Any, probe: bool) -> CallToolResult:
        client = await self._live_client(probe)
        try:
            return await client.call_tool(name, args, meta=meta)
        except Exception as error:
            message = f"{self._name}.{name} failed: {_reason(error)}"
            lost_session = isinstance(error, SessionNotFoundError)
            if lost_session or (isinstance(error, MCPError) and error.code in (INVALID_PARAMS, METHOD_NOT_FOUND)):
                raise ToolError(message, code="mcp_error", retryable=lost_session) from None
            raise OutcomeUnknown(message, code="mcp_error") from None

    async def _live_client(self, probe: bool) -> Client:
        if (link := self._link) and link.client.done() and (probe or link.ended.is_set()):
            with suppress(Exception):
                if not link.ended.is_set():
                    await link.client.result().list_tools()
                    return link.client.result()
            self._drop(link)
        link = self._link = self._link or self._open()
        try:
            return await asyncio.shield(link.client)
        except Exception as error:
            self._drop(link)
            raise self._unreachable(error) from None

    def _open(self) -> _Link:
        link = _Link()
        link.holder = asyncio.get_running_loop().create_task(self._hold(link))
        self._holders.add(link.holder)
        link.holder.add_done_callback(self._holders.discard)
        return link

    def _drop(self, link: _Link | None) -> None:
        if link:
            link.ended.set()
            if not link.client.done():
                link.holder.cancel()
            self._link = None if self._link is link else self._link

    async def _hold(self, link: _Link) -> None:
        """Keep a connection open in its own task, because the SDK requires the same task to open and close it."""
        try:
            async with AsyncExitStack() as stack, asyncio.timeout(CONNECT_TIMEOUT_S) as limit:
                client = Client(await self._transport(stack), cache=None, validate_tool_results=False)
                async with client:
                    limit.reschedule(None)
                    link.client.set_result(client)
                    await link.ended.wait()
        except Exception as error:
            if not link.client.done():
                link.client.set_exception(error)
        finally:
            link.ended.set()
            if not link.client.done():
                link.client.set_exception(ConnectionError("the connection was closed"))
            link.client.exception()  # This marks any error as seen, in case no call is waiting any more.

    async def _transport(self, stack: AsyncExitStack) -> Any:
        first, *rest = self._target
        if not first.startswith(("http://", "https://")):
            return StdioServerParameters(command=first, args=rest, env=dict(self._env), cwd=self._folder)
        http = httpx2.AsyncClient(headers=self._headers, timeout=None, event_hooks={"request": [_copy_meta]})
        await stack.enter_async_context(http)
        return streamable_http_client(first, http_client=http, max_sse_event_size=None, keep_open_on_network_error=True)

    def _unreachable(self, error: Exception) -> ToolError:
        message = f"the MCP server {self._name} cannot be reached: {_reason(error)}"
        return ToolError(message, code="unreachable", retryable=True)


async def _copy_meta(request: httpx2.Request) -> None:
    """Copy the trace context and the idempotency key into headers, where proxies and tracers look for them."""
    if request.method == "POST":
        meta = (json.loads(request.content).get("params") or {}).get("_meta") or {}
        request.headers.update({header: meta[field] for field, header in _HEADERS_FROM_META.items() if field in meta})


def _content(block: Any) -> object:
    part = getattr(block, "resource", block)
    if (text := getattr(part, "text", None)) is not None:
        return json_or_text(text) if text.startswith(("{", "[")) else text
    if data := getattr(part, "data", None) or getattr(part, "blob", None):
        content_type = part.mime_type or "application/octet-stream"
        return File(base64.b64decode(data), block.type + (mimetypes.guess_extension(content_type) or ""), content_type)
    return block.model_dump(mode="json", by_alias=True, exclude_none=True)


def _reason(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) or type(error).__name__
