"""The client for every server that speaks Chat Completions, the embedded one included."""

import json
from collections.abc import Awaitable, Callable

import aiohttp

from hames.clock import Clock
from hames.definitions.models import ModelSpec
from hames.errors import ModelError
from hames.journal.secrets import shorten
from hames.journal.values import JsonObject, encode
from hames.models.exchange import CONNECT_TIMEOUT_S, MAX_REPLY_BYTES, MAX_STREAM_BYTES, Completion, Request
from hames.models.failures import MALFORMED, failure, refusal
from hames.models.outputs import json_text
from hames.models.providers.chat_reply import read_reply
from hames.models.providers.chat_request import build_body
from hames.models.providers.chat_stream import ChatStream
from hames.models.providers.openai_http import CHAT_PATH, endpoint, headers_for, proxy_for

MAX_EXCERPT_CHARS = 200
MAX_KEPT_BYTES = 4096  # of a reply that was neither JSON nor events


class ChatClient:
    """`embedded` starts the embedded server if need be, and gives its base URL."""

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
            self._headers["Connection"] = "close"  # it now and then drops a connection that is kept after a stream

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
                return read_reply(await self._receive(response, request))
        except (aiohttp.ClientError, OSError) as error:
            raise self._transport_failure(error, request) from None
        except MALFORMED:
            excerpt = shorten(request.raw_reply or "", MAX_EXCERPT_CHARS)
            raise failure("bad_reply", f"{self._shown_url} did not reply with a chat completion: {excerpt!r}") from None

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    def _open(self) -> aiohttp.ClientSession:
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0),
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT_S),
            )
        return self._session

    async def _receive(self, response: aiohttp.ClientResponse, request: Request) -> JsonObject:
        """Servers ignore `stream` and mislabel what they send, so the first bytes say which kind of reply it is."""
        body = bytearray()
        while not body.strip() and (chunk := await response.content.readany()):
            body = bytearray(chunk.removeprefix(b"\xef\xbb\xbf"))
        if response.status < 300 and not body.lstrip().startswith(b"{"):
            return await self._receive_stream(response, request, bytes(body))
        while chunk := await response.content.readany():
            body += chunk
            if len(body) > MAX_REPLY_BYTES:
                raise failure("reply_too_large", f"the reply is over {MAX_REPLY_BYTES:,} bytes")
        text = request.raw_reply = body.decode("utf-8", "replace")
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
            if stream.started:
                request.raw_reply = json_text(reply)
        if stream.is_whole:
            return reply
        if stream.started or "data:" in request.raw_reply:
            raise failure("stream_broken", "the stream ended before the reply did")
        raise ValueError("neither JSON nor events")

    async def _next_chunk(self, response: aiohttp.ClientResponse, stream: ChatStream) -> bytes:
        """A model may take long to begin, so only silence after that is a stall."""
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
        # Not the error's own text, which may quote the URL's query or the proxy's password.
        cause = getattr(error, "os_error", error)
        reason = getattr(cause, "strerror", None) or type(cause).__name__
        if request.status is not None:
            return failure("stream_broken", f"the connection broke in the middle of the reply ({reason})")
        through = f" through the proxy {self._proxy.host}" if self._proxy else ""
        return failure("unreachable", f"no reply from {self._shown_url}{through}: {reason}")


def _encode(body: JsonObject) -> bytes:
    data = encode(body)
    # Raw lone surrogates, which start with this byte, are not UTF-8. As escapes they are still JSON.
    return data.decode("utf-8", "surrogatepass").encode("utf-8", "backslashreplace") if b"\xed" in data else data
