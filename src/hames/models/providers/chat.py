"""The provider for Chat Completions servers, including the embedded one: the HTTP client and its request bodies."""

import base64
import json
import os
from collections.abc import Awaitable, Callable, Mapping

import aiohttp
from yarl import URL

from hames.clock import Clock
from hames.definitions import proxies
from hames.definitions.models import ModelSpec
from hames.errors import ModelError
from hames.journal.chat_form import chat_form
from hames.journal.frozen import Frozen, once_if_frozen
from hames.journal.secrets import shorten
from hames.journal.values import File, Json, JsonObject, encode, encode_items
from hames.models.failures import MALFORMED, failure, refusal
from hames.models.messages import Message, ToolDefinition
from hames.models.outputs import json_text
from hames.models.provider import (
    CONNECT_TIMEOUT_S,
    MAX_REPLY_BYTES,
    MAX_STREAM_BYTES,
    Completion,
    Request,
    extra_fields,
)
from hames.models.providers.chat_replies import ChatStream, billed_part, read_reply
from hames.models.quirks import Quirk, adapt_history
from hames.models.tokens import estimate_request
from hames.models.tool_calls import wire_name, wire_schema

OPENAI_URL = "https://api.openai.com/v1"
CHAT_PATH = "/chat/completions"
OLLAMA_PORT = 11434
USUAL_WINDOWS = (2048, 4096, 8192)
# Gemini documents this stand-in for the signature of a call that it did not write.
_NO_SIGNATURE = {"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}}
MAX_EXCERPT_CHARS = 200
MAX_KEPT_BYTES = 4096  # How much to record of a reply that is neither JSON nor an event stream.


class ChatClient:
    """`embedded` starts the embedded server if necessary, and returns its base URL."""

    def __init__(self, spec: ModelSpec, clock: Clock, embedded: Callable[[], Awaitable[str]] | None = None) -> None:
        self._spec = spec
        self._clock = clock
        self._embedded = embedded
        self._session: aiohttp.ClientSession | None = None
        self._url = endpoint(spec.base_url, CHAT_PATH)
        self._shown_url = "the embedded server" if embedded else str(self._url.with_query(None))
        self._proxy = None if embedded else proxy_for(self._url)
        self._headers = {"Content-Type": "application/json"} | headers_for(spec)
        if embedded:
            self._headers["Connection"] = "close"  # This server sometimes drops a kept-alive connection after a stream.

    async def prepare(self) -> None:
        if self._embedded:
            self._url = endpoint(await self._embedded(), CHAT_PATH)

    async def complete(self, request: Request) -> Completion:
        request.url, request.body = self._shown_url, build_body(self._spec, request)
        try:
            async with self._open().post(
                self._url,
                data=_encode(request.body),
                headers=self._headers | {"X-Request-Id": request.id},
                proxy=self._proxy,
                allow_redirects=False,
            ) as response:
                request.status = response.status
                reply = await self._receive(response, request)
                try:
                    completion = read_reply(reply)
                except (ModelError, *MALFORMED):
                    request.received = billed_part(reply)
                    raise
                if self._spec.base_url and (counted := completion.input_tokens):
                    completion.input_was_cut = self._was_cut(request, counted, reply)
                return completion
        except (aiohttp.ClientError, OSError) as error:
            raise self._transport_failure(error, request) from None
        except MALFORMED:
            excerpt = shorten(request.raw_reply or "", MAX_EXCERPT_CHARS)
            raise failure("bad_reply", f"{self._shown_url} did not reply with a chat completion: {excerpt!r}") from None

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    def _was_cut(self, request: Request, counted: int, reply: JsonObject) -> bool:
        """Ollama drops what exceeds its window without a word. It then counts fewer tokens than the prompt must have.

        Other servers miscount too, so this is believed only of Ollama, or of a count that just fills a usual window.
        """
        is_ollama = reply.get("system_fingerprint") == "fp_ollama" or self._url.port == OLLAMA_PORT
        if not (is_ollama or any(0 <= window - counted <= window // 100 for window in USUAL_WINDOWS)):
            return False
        words = sum(len(message["content"].split()) for message in request.messages)
        return max(words, estimate_request(request.messages) // 4) > max(counted * 1.1, USUAL_WINDOWS[0])

    def _open(self) -> aiohttp.ClientSession:
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0),
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT_S),
            )
        return self._session

    async def _receive(self, response: aiohttp.ClientResponse, request: Request) -> JsonObject:
        """Detect a stream from the first bytes, because some servers ignore `stream` or send a wrong content type."""
        body = b""
        while not body.strip() and (chunk := await response.content.readany()):
            body = chunk.removeprefix(b"\xef\xbb\xbf")
        if response.status < 300 and not body.lstrip().startswith(b"{"):
            return await self._receive_stream(response, request, body)
        text = request.raw_reply = (await read_body(response, MAX_REPLY_BYTES, body)).decode("utf-8", "replace")
        if response.status >= 300:
            moved = f"redirected to {response.headers.get('Location')}" if response.status < 400 else None
            raise refusal(response.status, moved or text, response.headers, self._clock.now())
        reply: JsonObject = json.loads(text)
        return reply

    async def _receive_stream(self, response: aiohttp.ClientResponse, request: Request, chunk: bytes) -> JsonObject:
        stream, received = ChatStream(request.live), 0
        request.raw_reply = chunk[:MAX_KEPT_BYTES].decode("utf-8", "replace")
        try:
            while chunk:
                if (received := received + len(chunk)) > MAX_STREAM_BYTES:
                    raise failure("reply_too_large", f"the stream is over {MAX_STREAM_BYTES:,} bytes")
                stream.feed(chunk)
                chunk = b"" if stream.done else await self._next_chunk(response, stream)
            stream.feed(b"\n")
        finally:
            reply = stream.reply()
            request.received = billed_part(reply)
            if stream.started:
                request.raw_reply = json_text(reply)
        if stream.is_whole:
            return reply
        if stream.started or "data:" in request.raw_reply:
            raise failure("stream_broken", "the stream ended before the reply did")
        raise ValueError("neither JSON nor events")

    async def _next_chunk(self, response: aiohttp.ClientResponse, stream: ChatStream) -> bytes:
        """A model may be slow to start, so silence counts as a stall only after the first event."""
        try:
            async with self._clock.timeout(self._spec.stall_timeout if stream.started else None):
                return await response.content.readany()
        except (TimeoutError, aiohttp.ClientError) as error:
            if stream.is_whole:
                return b""
            if isinstance(error, aiohttp.ClientError):
                raise
            raise failure("stream_stalled", f"the stream was silent for {self._spec.stall_timeout:g} s") from None

    def _transport_failure(self, error: Exception, request: Request) -> ModelError:
        # The error's own text is not used, because it may contain the URL's query or the proxy's password.
        cause = getattr(error, "os_error", error)
        reason = getattr(cause, "strerror", None) or type(cause).__name__
        if request.status is not None:
            return failure("stream_broken", f"the connection broke in the middle of the reply ({reason})")
        through = f" through the proxy {self._proxy.host}" if self._proxy else ""
        return failure("unreachable", f"no reply from {self._shown_url}{through}: {reason}")


def endpoint(base_url: str | None, path: str) -> URL:
    """Return the URL of `path`. `base_url` may have a query, and may already end with the chat path."""
    base = URL(base_url or OPENAI_URL)
    return base.with_path(base.raw_path.rstrip("/").removesuffix(CHAT_PATH) + path, encoded=True, keep_query=True)


def headers_for(spec: ModelSpec) -> dict[str, str]:
    """A key from the environment is sent only to OpenAI, never to a custom base_url."""
    is_openai = spec.base_url is None and spec.provider != "local"
    key = spec.api_key or (is_openai and os.environ.get("OPENAI_API_KEY", "").strip())
    own = {"User-Agent": "hames"} | ({"Authorization": f"Bearer {key}"} if key else {})
    return own | {name.title(): value for name, value in spec.headers.items()}


def proxy_for(url: URL) -> URL | None:
    return URL(proxy) if (proxy := proxies.proxy_for(str(url))) else None


async def read_body(response: aiohttp.ClientResponse, max_bytes: int, already_read: bytes = b"") -> bytes:
    body = bytearray(already_read)
    while chunk := await response.content.readany():
        body += chunk
        if len(body) > max_bytes:
            raise failure("reply_too_large", f"the reply is over {max_bytes:,} bytes")
    return bytes(body)


def build_body(spec: ModelSpec, request: Request) -> JsonObject:
    quirks = request.dialect.quirks
    messages = adapt_history(request.messages, quirks, has_tools=bool(request.tools))
    # Most messages have only a role and content, and need no conversion.
    wire = [each if len(each) == 2 else _message(each, quirks) for each in messages]
    if request.files:
        wire = [_with_files(each, message, request.files) for each, message in zip(wire, messages, strict=True)]
    body: JsonObject = {"model": spec.model, "messages": wire}
    if request.tools:
        body["tools"] = [_tool(tool, quirks) for tool in request.tools]
    if request.output_schema is not None:
        body["response_format"] = _response_format(request.output_schema, request.dialect.output_mode)
    if request.temperature is not None and "fixed_temperature" not in quirks:
        body["temperature"] = request.temperature
    if request.live or "streams_only" in quirks:
        body["stream"] = True
        if request.dialect.stream_options:
            body["stream_options"] = {"include_usage": True}
    body |= extra_fields(spec)
    if request.max_tokens is not None:
        body[request.dialect.max_tokens_field] = request.max_tokens
    return body


@once_if_frozen
def _message(message: Message, quirks: frozenset[Quirk]) -> JsonObject:
    wire = {"role": message["role"], "content": message["content"]}
    if message["role"] == "tool":
        wire["tool_call_id"] = message["tool_call_id"]
    private = message.get("private", {})
    if calls := message.get("tool_calls"):
        extras = private.get("calls") or [_NO_SIGNATURE if "signature_on_calls" in quirks else {}] * len(calls)
        wire |= {"reasoning_content": ""} if "reasoning_on_calls" in quirks else {}
        wire["content"] = wire["content"] or None
        wire["tool_calls"] = [_call(call) | extra for call, extra in zip(calls, extras, strict=True)]
    wire |= private.get("fields", {})
    # The journal compares every message with its usual form at each turn, which is quick if they are one object.
    return usual if wire == (usual := chat_form(message)) else Frozen(wire)


def _with_files(wire: JsonObject, message: Message, files: Mapping[str, File]) -> JsonObject:
    parts = [_file(files[each["file"]]) for each in message.get("files", ())]
    return wire | {"content": [*parts, {"type": "text", "text": wire["content"]}]} if parts else wire


def _call(call: JsonObject) -> JsonObject:
    function = {"name": wire_name(call["name"]), "arguments": json_text(call["args"])}
    return {"id": call["id"], "type": "function", "function": function}


def _file(file: File) -> JsonObject:
    url = f"data:{file.content_type};base64,{base64.b64encode(file.data).decode()}"
    if file.content_type.startswith("image/"):
        return {"type": "image_url", "image_url": {"url": url}}
    return {"type": "file", "file": {"filename": file.name, "file_data": url}}


@once_if_frozen
def _tool(tool: ToolDefinition, quirks: frozenset[Quirk]) -> JsonObject:
    parameters = wire_schema(tool["input_schema"], quirks)
    function = {"name": wire_name(tool["name"]), "description": tool["description"], "parameters": parameters}
    return Frozen({"type": "function", "function": function})


def _response_format(schema: JsonObject, mode: str) -> JsonObject:
    if mode == "json":
        return {"type": "json_object"}
    strict = schema.get("type") == "object" and _is_closed(schema)
    return {"type": "json_schema", "json_schema": {"name": "output", "schema": schema, "strict": strict}}


def _is_closed(node: Json) -> bool:
    """Whether strict mode accepts the schema. It refuses objects with optional or additional properties."""
    if isinstance(node, list):
        return all(map(_is_closed, node))
    if not isinstance(node, dict):
        return True
    kind = node.get("type")
    if kind == "object" or (isinstance(kind, list) and "object" in kind):
        required = set(node.get("required", ()))
        if node.get("additionalProperties") is not False or required != set(node.get("properties", ())):
            return False
    return all(map(_is_closed, node.values()))


def _encode(body: JsonObject) -> bytes:
    # Only the messages that are new since the last request are encoded.
    data = encode(body | {"messages": 0}).replace(b'"messages":0', b'"messages":' + encode_items(body["messages"]), 1)
    # Lone surrogates start with this byte and are not valid UTF-8, so they are sent as JSON escapes.
    return data.decode("utf-8", "surrogatepass").encode("utf-8", "backslashreplace") if b"\xed" in data else data
