"""A client for an MCP server, over stdio, streamable HTTP or the older SSE. It reconnects after a restart.

When a connection dies, nobody can tell whether a request got through. So an effect is sent only over a connection that
has just answered, and this module never resends it.
"""

import asyncio
import base64
import logging
import mimetypes
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from hames.definitions.base import Effect
from hames.definitions.keywords import explain_invalid
from hames.definitions.schema.checks import schema_mistake
from hames.definitions.schema.repair import without_flaws
from hames.definitions.templates.engine import as_text
from hames.errors import UNCERTAIN, OutcomeUnknown, ToolError
from hames.extras import needs_extra
from hames.journal.secrets import shorten
from hames.journal.values import File, Json, JsonObject, encode
from hames.kernel.steps import Attempt
from hames.tools.attachments import ATTACHMENTS
from hames.tools.contract import DISPLAY_CHARS, UnusableReply, reply_too_large
from hames.tools.transports.http import json_or_text, traceparent_of
from hames.tools.transports.mcp_questions import Answers, Asked, ServerAsks, question_key
from hames.tools.transports.oauth import TokenSource

with needs_extra("mcp", "A tool with `mcp`"):
    from mcp import Client, MCPError, StdioServerParameters
    from mcp.client.sse import sse_client
    from mcp.client.streamable_http import streamable_http_client
    from mcp.shared.exceptions import SessionNotFoundError
    from mcp_types import (
        HEADER_MISMATCH,
        INVALID_PARAMS,
        METHOD_NOT_FOUND,
        URL_ELICITATION_REQUIRED,
        CallToolResult,
        ElicitRequest,
        ElicitResult,
        InputRequest,
        InputRequiredResult,
        TextContent,
    )
    from mcp_types.methods import validate_server_result
    from mcp_types.version import MODERN_PROTOCOL_VERSIONS

    from hames.tools.transports.mcp_http import KEY_FIELD, REFUSED, McpHttp
    from hames.tools.transports.mcp_open_calls import OpenCall, OpenCalls

MAX_TOOL_PAGES = 100
CONNECT_TIMEOUT_S = 60
CLOSE_GRACE_S = 5
COME_BACK_AFTER_S = 0.25  # For a server that has no result yet, and no question either.
UNLIMITED_S = 10 * 365 * 86400
_SIGNS_OF_SSE = (400, 404, 405)  # The specification has a client try the older transport after these.
_TOOL_SHAPE_VERSION = "2025-11-25"

log = logging.getLogger("hames.tools")


class _Link:
    """One connection to the server. The `holder` task keeps it open until `ended` is set."""

    holder: asyncio.Task[None]

    def __init__(self) -> None:
        self.client: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        self.ended = asyncio.Event()
        self.calls = OpenCalls()


class McpServer:
    def __init__(
        self,
        name: str,
        target: Sequence[str],
        headers: Mapping[str, str],
        env: Mapping[str, str],
        folder: Path,
        tokens: TokenSource | None = None,
        *,
        is_legacy: bool = False,
    ) -> None:
        """`target` is either a single URL or the words of a command."""
        self._name = name
        self._target = target
        self._headers = headers
        self._env = env
        self._folder = folder
        self._tokens = tokens
        self._mode = "legacy" if is_legacy else "auto"
        self._warned: set[str] = set()
        self._link: _Link | None = None
        self._held: dict[tuple[str, str], OpenCall] = {}  # The calls that wait for an answer, in an older protocol.
        self._holders: set[asyncio.Task[None]] = set()

    async def list_tools(self) -> list[JsonObject]:
        client, tools, cursor = (await self._live_link(probe=True)).client.result(), [], None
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
                "input": tool.input_schema,
                "output": tool.output_schema,
                "read_only": bool(tool.annotations and tool.annotations.read_only_hint),
            }
            for tool in tools
        ]

    async def call(
        self, attempt: Attempt, name: str, args: JsonObject, answers: Answers, effect: Effect, max_reply_bytes: int
    ) -> object:
        """It raises `ServerAsks` if the server needs an answer that is not among `answers`."""
        is_effect = effect != "read"
        meta = {"traceparent": traceparent_of(attempt)}
        if attempt.key:
            meta[KEY_FIELD] = attempt.key
        try:
            result = await self._send(attempt, name, args, meta, answers, effect, probe=is_effect)
        except (OutcomeUnknown, ToolError):
            if is_effect:
                raise
            result = await self._send(attempt, name, args, meta, answers, effect, probe=True)
        if len(encode(result.model_dump(mode="json"))) > max_reply_bytes:
            raise reply_too_large(max_reply_bytes)
        text = "\n".join(block.text for block in result.content if isinstance(block, TextContent))
        if result.is_error:
            # A server sets `is_error` both when it refuses the arguments and when its work fails halfway.
            message = f"{self._name}.{name} failed: {shorten(text, 2000)}"
            raise UnusableReply(message, code="tool_failed", details={UNCERTAIN: True} if is_effect else None)
        if text:
            attempt.detail["display"] = shorten(text, DISPLAY_CHARS)
        parts = [_content(block) for block in result.content]
        if (structured := result.structured_content) is not None:
            if not (others := [part for part in parts if not _repeats(part, structured)]):
                return structured
            return structured | {ATTACHMENTS: others} if isinstance(structured, dict) else [structured, *others]
        return parts[0] if len(parts) == 1 else parts or None

    async def close(self) -> None:
        while self._held:
            self._held.popitem()[1].give_up()
        self._drop(self._link)
        if self._holders:
            await asyncio.wait(self._holders, timeout=CLOSE_GRACE_S)

    async def _mend_listing(self, message: Any, call_next: Any) -> Any:
        """The SDK refuses a whole listing for one flaw, so flaws are taken out before it looks."""
        result = await call_next(message)
        if message.method == "tools/list" and isinstance(result.get("tools"), list):
            return result | {"tools": [tool for listed in result["tools"] if (tool := self._usable(listed))]}
        return result

    def _usable(self, listed: Json) -> JsonObject | None:
        tool = dict(listed) if isinstance(listed, dict) else {}
        name = f"{self._name}.{tool.get('name')}"
        tool["inputSchema"] = {"type": "object"} | (self._valid_schema(name, tool.get("inputSchema")) or {})
        output_schema = self._valid_schema(name, tool.pop("outputSchema", None))
        try:
            validate_server_result("tools/list", _TOOL_SHAPE_VERSION, {"tools": [tool]})
        except ValidationError as error:
            self._warn(f"{name} is left out, since its definition is not valid: {explain_invalid(error)}")
            return None
        return (
            tool | {"outputSchema": output_schema} if output_schema and output_schema.get("type") == "object" else tool
        )

    def _valid_schema(self, name: str, schema: Json) -> JsonObject | None:
        if not isinstance(schema, dict):
            return None
        repaired, dropped = without_flaws(schema)
        if mistake := schema_mistake(repaired):
            self._warn(f"{name} has an invalid schema, so only its server checks it: {mistake}")
            return None
        if dropped:
            self._warn(f"{name} has an invalid {' and '.join(sorted(set(dropped)))} in its schema, which is left out")
        return repaired

    def _warn(self, message: str) -> None:
        """Tools are listed before every effect, so each flaw is logged only once."""
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)

    async def _send(
        self, attempt: Attempt, name: str, args: JsonObject, meta: Any, answers: Answers, effect: Effect, *, probe: bool
    ) -> CallToolResult:
        asked, latest = answers.asked, list(answers.latest.values())
        if asked.get("was_refused") and any(answer["action"] != "accept" for answer in latest):
            raise ToolError(f"{self._name}.{name} needs a visit to a page, which was declined", code="rejected")
        held = self._held.pop((attempt.run.record.uid, asked.get("held", "")), None)
        if held and not held.has_failed:
            with self._classifying(name):
                return await self._follow(attempt, held, latest[0], {})
        if "held" in asked and effect == "once":
            raise ServerAsks(Asked(was_lost=True))
        link = await self._live_link(probe)
        client = link.client.result()
        with self._classifying(name):
            if client.protocol_version in MODERN_PROTOCOL_VERSIONS:
                return await _call_in_rounds(client, name, args, meta, answers, effect)
            call = OpenCall(link.calls, name, partial(client.call_tool, name, args, meta=meta))
            return await self._follow(attempt, call, None, {} if asked.get("was_refused") else dict(answers.earlier))

    async def _follow(
        self, attempt: Attempt, call: "OpenCall", answer: JsonObject | None, known: dict[str, JsonObject]
    ) -> CallToolResult:
        """Each `known` answer is given once. A server that asks again did not like it."""
        while isinstance(question := await call.next(answer), dict):
            if (answer := known.pop(question_key(question), None)) is None:
                key = attempt.run.record.uid, (id := attempt.run.host.token())  # A fork inherits the id.
                self._held[key] = call
                call.hold(partial(self._held.pop, key, None))
                raise ServerAsks(Asked(requests={"": question}, held=id))
        return question

    @contextmanager
    def _classifying(self, name: str) -> Iterator[None]:
        try:
            yield
        except ToolError:
            raise
        except Exception as error:
            message = f"{self._name}.{name} failed: {_reason(error)}"
            if "back-channel" in message:  # This is how the Python SDK refuses `ctx.elicit` in the current protocol.
                message += " The tool asks in the way of the older protocol, so set `legacy: true` in its file"
            match error:
                case MCPError(code=code) if code == REFUSED:
                    raise self._unreachable(error) from None
                case MCPError(code=code, data={"elicitations": [*pages]}) if code == URL_ELICITATION_REQUIRED and pages:
                    requests = {page["url"]: {"message": page["message"], "url": page["url"]} for page in pages}
                    raise ServerAsks(Asked(requests=requests, was_refused=True)) from None
            lost_session = isinstance(error, SessionNotFoundError)
            if lost_session or (isinstance(error, MCPError) and error.code in (INVALID_PARAMS, METHOD_NOT_FOUND)):
                raise ToolError(message, code="mcp_error", retryable=lost_session) from None
            raise OutcomeUnknown(message, code="mcp_error") from None

    async def _live_link(self, probe: bool) -> _Link:
        if (link := self._link) and link.client.done() and (probe or link.ended.is_set()):
            with suppress(Exception):
                if not link.ended.is_set():
                    await link.client.result().list_tools()
                    return link
            self._drop(link)
        link = self._link = self._link or self._open()
        try:
            await asyncio.shield(link.client)
        except Exception as error:
            self._drop(link)
            raise self._unreachable(error) from None
        return link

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
                client = await self._connect(stack, link.calls)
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

    async def _connect(self, stack: AsyncExitStack, calls: "OpenCalls") -> Client:
        async def enter(transport: Any, mode: str = self._mode) -> Client:
            client = Client(
                transport,
                mode=mode,
                cache=None,
                validate_tool_results=False,
                middleware=[self._mend_listing],
                elicitation_callback=calls.on_question,
            )
            return await stack.enter_async_context(client)

        url, *rest = self._target
        if not url.startswith(("http://", "https://")):
            return await enter(StdioServerParameters(command=url, args=rest, env=dict(self._env), cwd=self._folder))
        http = McpHttp(url, self._headers, self._tokens)
        shared = await stack.enter_async_context(http.client())
        try:
            return await enter(
                streamable_http_client(
                    url, http_client=shared, max_sse_event_size=None, keep_open_on_network_error=True
                )
            )
        except Exception:
            if (status := http.last_status) not in _SIGNS_OF_SSE:
                raise
        try:
            older = sse_client(
                url, sse_read_timeout=UNLIMITED_S, httpx_client_factory=http.client, max_sse_event_size=None
            )
            return await enter(older, "legacy")
        except Exception:
            if (refusal := http.last_status) in (401, 403):
                status = refusal
            message = f"it answered HTTP {status}, and takes neither streamable HTTP nor SSE at this URL"
            raise MCPError(REFUSED, message, {"may_pass": True}) from None

    def _unreachable(self, error: Exception) -> ToolError:
        cause = _cause(error)
        if isinstance(cause, MCPError) and cause.code == REFUSED:
            message, may_pass = (
                f"the MCP server {self._name} refused: {cause.message}",
                cause.data.get("may_pass", False),
            )
            return ToolError(message, code="mcp_error", retryable=may_pass)
        message = f"the MCP server {self._name} cannot be reached: {_reason(error)}"
        return ToolError(message, code="unreachable", retryable=True)


async def _call_in_rounds(
    client: Client, name: str, args: JsonObject, meta: Any, answers: Answers, effect: Effect
) -> CallToolResult:
    """In the current protocol, a server that needs input ends the call, and is called again with it."""

    async def send(responses: dict[str, JsonObject], state: str | None) -> CallToolResult | InputRequiredResult:
        given: Any = {key: ElicitResult.model_validate(response) for key, response in responses.items()} or None
        call = partial(client.session.call_tool, name, args, input_responses=given, request_state=state, meta=meta)
        try:
            return await call(allow_input_required=True)
        except MCPError as error:
            if error.code != HEADER_MISMATCH:
                raise
        await client.list_tools()  # The listing says which arguments must also go in headers.
        return await call(allow_input_required=True)

    is_resumed = "state" in answers.asked
    known = {} if is_resumed else dict(answers.earlier)
    try:
        result = await send(answers.latest if is_resumed else {}, answers.asked.get("state"))
    except MCPError as error:
        if error.code != INVALID_PARAMS or answers.asked.get("state") is None:
            raise
        # The state has expired, or its server was restarted.
        if effect == "once":
            raise ServerAsks(Asked(was_lost=True)) from None
        result, known = await send({}, None), dict(answers.earlier)
    while isinstance(result, InputRequiredResult):
        requests = {key: _question(name, request) for key, request in (result.input_requests or {}).items()}
        responses = {key: known.pop(question_key(request), {}) for key, request in requests.items()}
        if not all(responses.values()):
            raise ServerAsks(Asked(requests=requests, state=result.request_state))
        await asyncio.sleep(0 if requests else COME_BACK_AFTER_S)
        result = await send(responses, result.request_state)
    return result


def _question(tool: str, request: "InputRequest") -> JsonObject:
    if not isinstance(request, ElicitRequest):
        raise ToolError(f"{tool} needs {request.method}, which Hames does not offer", code="mcp_error")
    return request.params.model_dump(mode="json", by_alias=True, exclude_none=True)


def _repeats(part: object, structured: Json) -> bool:
    """Servers also send a structured result as text, for older clients. Some SDKs wrap the result in one field."""
    values = [structured, *(structured.values() if isinstance(structured, dict) and len(structured) == 1 else ())]
    values += values[-1] if isinstance(values[-1], list) else ()
    return any(part == value or (isinstance(part, str) and part in (str(value), as_text(value))) for value in values)


def _content(block: Any) -> object:
    part = getattr(block, "resource", block)
    if (text := getattr(part, "text", None)) is not None:
        return json_or_text(text) if text.startswith(("{", "[")) else text
    if data := getattr(part, "data", None) or getattr(part, "blob", None):
        content_type = part.mime_type or "application/octet-stream"
        return File(base64.b64decode(data), block.type + (mimetypes.guess_extension(content_type) or ""), content_type)
    return block.model_dump(mode="json", by_alias=True, exclude_none=True)


def _cause(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def _reason(error: BaseException) -> str:
    return str(cause := _cause(error)) or type(cause).__name__
