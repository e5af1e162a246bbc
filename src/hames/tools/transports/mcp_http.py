"""The HTTP side of an MCP client: tokens, the proxy, headers for tracers, and the real cause of a refusal."""

import json
from collections.abc import Mapping

import httpx2

from hames.definitions.proxies import proxy_for
from hames.errors import ToolError
from hames.journal.secrets import shorten
from hames.journal.values import JsonObject
from hames.tools.transports.http import ERROR_EXCERPT_BYTES, without_token
from hames.tools.transports.oauth import TokenSource

KEY_FIELD = "hames/idempotency-key"
REFUSED = -31999  # Hames's own JSON-RPC code for a request that provably had no effect.
_REFUSALS = (401, 402, 403, 407, 413, 429)
_HEADERS_FROM_META = {"traceparent": "traceparent", KEY_FIELD: "Idempotency-Key"}


class McpHttp:
    def __init__(self, url: str, headers: Mapping[str, str], tokens: TokenSource | None) -> None:
        self.url = httpx2.URL(url)
        self.tokens = tokens
        self.last_status: int | None = None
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
            return response
        said = " ".join(without_token(await response.aread(), token or "").decode("utf-8", "replace").split())
        reason = f"it answered HTTP {status}: {shorten(said, ERROR_EXCERPT_BYTES)}".removesuffix(": ")
        hint = " (check the tool's headers or auth)" if status in (401, 403) else ""
        return _refusal(status, message, reason + hint, may_pass=status == 429)

    async def _authorized(self, request: httpx2.Request) -> tuple[httpx2.Response, str | None]:
        """A 401 proves that nothing happened, so the request is sent once more with a new token."""
        tokens = self._http.tokens
        if tokens is None or request.url.netloc != self._http.url.netloc:
            return await super().handle_async_request(request), None
        request.headers["Authorization"] = f"Bearer {(token := await tokens.token())}"
        response = await super().handle_async_request(request)
        if response.status_code == 401:
            await response.aclose()
            request.headers["Authorization"] = f"Bearer {(token := await tokens.token(refused=token))}"
            response = await super().handle_async_request(request)
        return response, token


def _refusal(status: int, request: JsonObject, reason: str, *, may_pass: bool) -> httpx2.Response:
    error = {"code": REFUSED, "message": reason, "data": {"may_pass": may_pass}}
    return httpx2.Response(status, json={"jsonrpc": "2.0", "id": request.get("id"), "error": error})
