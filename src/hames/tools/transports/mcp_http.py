"""The HTTP side of an MCP client: tokens, the proxy, headers for tracers, and the real cause of a refusal."""

import functools
import json
from collections import deque
from collections.abc import AsyncIterator, Iterable, Mapping

import httpx2

from hames.definitions.proxies import proxy_for
from hames.errors import ToolError
from hames.journal.secrets import shorten
from hames.journal.values import JsonObject
from hames.tools.transports.http import ERROR_EXCERPT_BYTES, without_token
from hames.tools.transports.oauth import TokenSource

KEY_FIELD = "hames/idempotency-key"
REFUSED = -31999  # Hames's own JSON-RPC code for a request that provably had no effect.
MAX_HIDDEN_TOKENS = 16
_REFUSALS = (401, 402, 403, 407, 413, 429)
_HEADERS_FROM_META = {"traceparent": "traceparent", KEY_FIELD: "Idempotency-Key"}


class McpHttp:
    def __init__(self, url: str, headers: Mapping[str, str], tokens: TokenSource | None) -> None:
        self.url = httpx2.URL(url)
        self.tokens = tokens
        self.last_status: int | None = None
        self.sent_tokens: deque[str] = deque(maxlen=MAX_HIDDEN_TOKENS)  # A stream may outlive its request's token.
        self._headers = headers

    def client(self, *_: object, **__: object) -> httpx2.AsyncClient:
        """The SDK passes its own settings to a factory of clients. They are not needed."""
        return httpx2.AsyncClient(headers=self._headers, timeout=None, transport=_Transport(self))


class _Transport(httpx2.AsyncHTTPTransport):
    """The SDK reports every HTTP error alike, so a refusal is handed to it as a JSON-RPC error."""

    def __init__(self, http: McpHttp) -> None:
        super().__init__(proxy=proxy_for(str(http.url)))
        self._http = http

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        message: JsonObject = json.loads(await request.aread()) if request.method == "POST" else {}
        meta = (message.get("params") or {}).get("_meta") or {}
        request.headers.update({header: meta[field] for field, header in _HEADERS_FROM_META.items() if field in meta})
        try:
            response, token = await self._authorized(request)
        except ToolError as error:
            return _refusal(401, message, error.message, may_pass=error.retryable)
        self._http.last_status = status = response.status_code
        if status not in _REFUSALS:
            return _without_tokens(response, self._http.sent_tokens) if token else response
        said = " ".join(without_token(await response.aread(), token or "").decode("utf-8", "replace").split())
        reason = f"it answered HTTP {status}: {shorten(said, ERROR_EXCERPT_BYTES)}".removesuffix(": ")
        hint = " (check the tool's headers or auth)" if status in (401, 403) else ""
        return _refusal(status, message, reason + hint, may_pass=status == 429)

    async def _authorized(self, request: httpx2.Request) -> tuple[httpx2.Response, str | None]:
        """A 401 proves that nothing happened, so the request is sent once more with a new token."""
        tokens = self._http.tokens
        if tokens is None or request.url.netloc != self._http.url.netloc:
            return await super().handle_async_request(request), None
        request.headers["Authorization"] = f"Bearer {(token := self._noted(await tokens.token()))}"
        response = await super().handle_async_request(request)
        if response.status_code == 401:
            await response.aclose()
            request.headers["Authorization"] = f"Bearer {(token := self._noted(await tokens.token(refused=token)))}"
            response = await super().handle_async_request(request)
        return response, token

    def _noted(self, token: str) -> str:
        if token not in self._http.sent_tokens:
            self._http.sent_tokens.append(token)
        return token


class _StreamWithoutTokens(httpx2.AsyncByteStream):
    """It passes on whole lines, since a token may be split between chunks and never between lines."""

    def __init__(self, response: httpx2.Response, tokens: Iterable[str]) -> None:
        self._response = response
        self._tokens = tokens

    async def __aiter__(self) -> AsyncIterator[bytes]:
        held = bytearray()
        async for chunk in self._response.aiter_bytes():
            if end := max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1:
                yield functools.reduce(without_token, self._tokens, bytes(held) + chunk[:end])
                held.clear()
            held += chunk[end:]
        yield functools.reduce(without_token, self._tokens, bytes(held))

    async def aclose(self) -> None:
        await self._response.aclose()


def _without_tokens(response: httpx2.Response, tokens: Iterable[str]) -> httpx2.Response:
    """Results, errors and questions are all recorded, so tokens are taken out before the SDK reads any of them."""
    headers = [pair for pair in response.headers.multi_items() if pair[0] not in ("content-encoding", "content-length")]
    stream = _StreamWithoutTokens(response, tokens)
    return httpx2.Response(response.status_code, headers=headers, stream=stream, extensions=response.extensions)


def _refusal(status: int, request: JsonObject, reason: str, *, may_pass: bool) -> httpx2.Response:
    error = {"code": REFUSED, "message": reason, "data": {"may_pass": may_pass}}
    return httpx2.Response(status, json={"jsonrpc": "2.0", "id": request.get("id"), "error": error})
