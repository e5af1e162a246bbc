"""The HTTP client for tools. It sends a request, classifies a failure and decodes the reply.

Only a connection that was never made, or a 4xx, proves that nothing happened. Other failures have an unknown outcome.
"""

from __future__ import annotations

import asyncio
import json
import re
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, NoReturn
from urllib.parse import quote

from yarl import URL

from hames.clock import retry_after_s
from hames.definitions.base import Effect
from hames.definitions.proxies import proxy_for
from hames.definitions.templates.engine import as_text
from hames.definitions.tools import OAuth
from hames.errors import OutcomeUnknown, ToolError
from hames.journal.secrets import shorten
from hames.journal.values import File, Json
from hames.kernel.steps import Attempt
from hames.tools.contract import BadArguments, UnusableReply, reply_too_large, span_id, traceparent
from hames.tools.transports.egress import EgressPolicy
from hames.tools.transports.oauth import TokenSource

# aiohttp would be a quarter of the time that importing Hames takes, so it waits for the first request.
if TYPE_CHECKING:
    import aiohttp

MAX_REDIRECTS = 10
MIN_HIDDEN_TOKEN_CHARS = 12  # Hiding a shorter one could garble a reply that happens to hold it.
MAX_URL_CHARS = 16_000
MAX_RETRY_AFTER_S = 300
ERROR_EXCERPT_BYTES = 500
ERROR_BODY_TIMEOUT_S = 0.25
# A `once` request sent as the server drops an idle connection would be in doubt. Common servers wait 2 s or more.
ONCE_KEEPALIVE_S = 1.0
KEEPALIVE_S = 15.0
_TEXT_SUFFIXES = ("/xml", "+xml", "/yaml", "/x-yaml", "/javascript", "/x-ndjson", "/x-www-form-urlencoded")
_NOT_IN_HEADERS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f\ud800-\udfff]")
_HEADERS_FOR_ANY_HOST = ("accept", "content-type", "idempotency-key", "traceparent", "user-agent")


@dataclass(slots=True)
class HttpRequest:
    method: str
    url: URL
    headers: dict[str, str]
    body: bytes | None = None
    effect: Effect = "read"
    trusted: bool = True  # True if the host is written in a definition.
    auth: OAuth | None = None


class HttpClient:
    def __init__(self, egress: EgressPolicy, max_reply_bytes: int) -> None:
        self._egress = egress
        self._max_reply_bytes = max_reply_bytes
        self._sessions: dict[tuple[bool, bool], aiohttp.ClientSession] = {}
        self._tokens: dict[str, TokenSource] = {}

    def tokens(self, auth: OAuth) -> TokenSource:
        async def post(url: str, headers: dict[str, str], body: bytes) -> bytes:
            # As a `once` request it follows no redirect, which would carry the secret elsewhere.
            return (await self.fetch(HttpRequest("POST", URL(url), headers, body, "once")))[1]

        if (key := auth.model_dump_json()) not in self._tokens:
            self._tokens[key] = TokenSource(auth, post)
        return self._tokens[key]

    def proxy_for(self, url: URL) -> URL | None:
        proxy = proxy_for(str(url)) if self._egress.uses_proxy else None
        return URL(proxy) if proxy else None

    async def call(self, attempt: Attempt, request: HttpRequest) -> object:
        """Send a step's request, and return the reply as JSON, text or a `File`."""
        request.headers["traceparent"] = traceparent_of(attempt)
        if attempt.key:
            request.headers["Idempotency-Key"] = attempt.key
        response, body = await self.fetch(request)
        return decode_reply(response, body)

    async def fetch(self, request: HttpRequest) -> tuple[aiohttp.ClientResponse, bytes]:
        """Follow redirects and return a 2xx reply. Any other reply raises an error."""
        import aiohttp

        for _ in range(MAX_REDIRECTS + 1):
            try:
                response, body = await self._authorized_exchange(request)
            except (aiohttp.ClientHttpProxyError, aiohttp.ClientProxyConnectionError) as error:
                # The error's own text may hold the proxy's password.
                reason = f"answered {error.status}" if isinstance(error, aiohttp.ClientHttpProxyError) else "is away"
                message = f"cannot connect to {request.url.host_port_subcomponent}: the proxy {reason}"
                raise ToolError(message, code="unreachable", retryable=True) from None
            except (aiohttp.ClientConnectorError, aiohttp.InvalidURL) as error:
                cause = error.__cause__ or error
                reason = "connection refused" if isinstance(cause, ConnectionRefusedError) else str(cause)
                message = f"cannot connect to {request.url.host_port_subcomponent}: {reason}"
                raise ToolError(message, code="unreachable", retryable=isinstance(error, OSError)) from None
            except aiohttp.ClientError as error:
                raise OutcomeUnknown(
                    f"{_describe_request(request)} broke off: {error}", code="connection_lost"
                ) from None
            if response.status < 300:
                return response, body
            request = _redirected(request, response) or _fail(request, response, body)
        raise ToolError(
            f"{_describe_request(request)} was redirected more than {MAX_REDIRECTS} times", code="too_many_redirects"
        )

    async def close(self) -> None:
        while self._sessions:
            await self._sessions.popitem()[1].close()

    async def _authorized_exchange(self, request: HttpRequest) -> tuple[aiohttp.ClientResponse, bytes]:
        """A 401 proves that nothing happened, so even an effect may be sent once more with a new token."""
        if request.auth is None:
            response, body = await self._exchange(request)
            # Masking knows the password, but not the base64 that it is a part of.
            scheme, _, pair = request.headers.get("Authorization", "").partition(" ")
            return response, without_token(body, pair, is_cut=response.status >= 300) if scheme == "Basic" else body
        token = None
        for _ in range(2):
            token = await self.tokens(request.auth).token(refused=token)
            authorized = replace(request, headers=request.headers | {"Authorization": f"Bearer {token}"})
            response, body = await self._exchange(authorized)
            if response.status != 401:
                break
        return response, without_token(body, token or "", is_cut=response.status >= 300)

    async def _exchange(self, request: HttpRequest) -> tuple[aiohttp.ClientResponse, bytes]:
        import aiohttp

        proxy = self.proxy_for(request.url)
        if not request.trusted:
            self._egress.check_literal(request.url.raw_host or "")
            if proxy:
                await self._egress.check_for_proxy(request.url.raw_host or "")
        session = self._session(request.trusted or proxy is not None, request.effect == "once")
        async with session.request(
            request.method, request.url, headers=request.headers, data=request.body, allow_redirects=False, proxy=proxy
        ) as response:
            if response.status < 300:
                return response, await self._read(response)
            start = b""
            with suppress(aiohttp.ClientError, TimeoutError):  # The status already tells the outcome.
                async with asyncio.timeout(ERROR_BODY_TIMEOUT_S):
                    while len(start) < ERROR_EXCERPT_BYTES and not response.content.at_eof():
                        start += await response.content.read(ERROR_EXCERPT_BYTES - len(start))
            return response, start if response.content.at_eof() else start + b"..."

    async def _read(self, response: aiohttp.ClientResponse) -> bytes:
        limit = self._max_reply_bytes
        if (response.content_length or 0) > limit and response.method != "HEAD":
            raise reply_too_large(limit)
        chunks, size = [], 0
        while not response.content.at_eof():
            chunks.append(await response.content.readany())
            size += len(chunks[-1])
            if size > limit:
                raise reply_too_large(limit)
        return b"".join(chunks)

    def _session(self, trusted: bool, once: bool) -> aiohttp.ClientSession:
        """Sessions are kept separate, so that an untrusted URL cannot reuse a connection that a trusted URL opened."""
        import aiohttp

        from hames.tools.transports.resolver import GuardedResolver

        if session := self._sessions.get((trusted, once)):
            return session
        connector = aiohttp.TCPConnector(
            limit=0,  # Each tool has its own concurrency cap.
            resolver=None if trusted else GuardedResolver(self._egress),
            keepalive_timeout=ONCE_KEEPALIVE_S if once else KEEPALIVE_S,
        )
        session = self._sessions[trusted, once] = aiohttp.ClientSession(
            connector=connector,
            cookie_jar=aiohttp.DummyCookieJar(),  # One tenant's cookie must not be sent with another's call.
            headers={"User-Agent": "hames"},
            timeout=aiohttp.ClientTimeout(),
        )
        # aiohttp would resend a PUT or DELETE whose connection dropped, and it has no public switch for that.
        session._retry_connection = False
        return session


def traceparent_of(attempt: Attempt) -> str:
    """A run that was started within a caller's trace passes that trace on."""
    uid, joined = attempt.run.record.uid, attempt.run.state.started.data.get("trace")
    return f"00-{joined['id']}-{span_id(uid, attempt.path)}-01" if joined else traceparent(uid, attempt.path)


def without_token(body: bytes, token: str, *, is_cut: bool = False) -> bytes:
    """Some servers quote the token. An error's body is only an excerpt, so it may end in the middle of one."""
    if len(token) < MIN_HIDDEN_TOKEN_CHARS:
        return body
    for spelling in {token, token.replace("/", "\\/"), token.replace("=", "\\u003d"), quote(token, safe="")}:
        body = body.replace(spelling.encode(), b"[access token]")
    if is_cut and (start := body.rfind(token[:MIN_HIDDEN_TOKEN_CHARS].encode())) >= 0:
        return body[:start] + b"[access token]"
    return body


def parse_url(text: Json, base: URL | None = None) -> URL:
    """Parse and validate a URL that comes from data, not from a definition."""
    with suppress(ValueError):
        if isinstance(text, str) and len(text) <= MAX_URL_CHARS:
            url = base.join(URL(text)) if base else URL(text.strip())
            if url.scheme in ("http", "https") and url.host and url.port:
                return url
    message = f"{shorten(str(text), 200)!r} is not an http:// or https:// URL of at most {MAX_URL_CHARS:,} characters"
    raise ToolError(message, code="bad_url")


def header_value(name: str, value: Json) -> str:
    text = as_text(value)
    if _NOT_IN_HEADERS.search(text):
        raise BadArguments(f"the header {name} may hold no line break or other control character")
    return text


def _redirected(request: HttpRequest, response: aiohttp.ClientResponse) -> HttpRequest | None:
    """Only 307 and 308 prove that a request had no effect, so `idempotent` follows only those. `once` follows none."""
    status, location = response.status, response.headers.get("Location")
    followed = {"read": (301, 302, 303, 307, 308), "idempotent": (307, 308), "once": ()}[request.effect]
    if status not in followed or not location:
        return None
    url = parse_url(location, request.url)
    moved = replace(request, url=url)
    upgraded = url.host == request.url.host and (request.url.port, url.port, url.scheme) == (80, 443, "https")
    if url.origin() != request.url.origin() and not upgraded:
        moved.trusted, moved.auth = False, None
        moved.headers = {name: text for name, text in request.headers.items() if name.lower() in _HEADERS_FOR_ANY_HOST}
    return replace(moved, method="GET", body=None) if status == 303 else moved


def _fail(request: HttpRequest, response: aiohttp.ClientResponse, body: bytes) -> NoReturn:
    status = response.status
    excerpt = " ".join(body.decode("utf-8", "replace").split())
    message = f"{_describe_request(request)} answered {status}: {excerpt}".removesuffix(": ")
    if not 400 <= status < 500:
        raise OutcomeUnknown(message, code="http_error", details={"status": status})
    pause_s = retry_after_s(response.headers.get("Retry-After", ""), time.time()) or 0
    retryable = status in (408, 425, 429) and pause_s <= MAX_RETRY_AFTER_S
    raise ToolError(message, code="http_error", details={"status": status}, retryable=retryable, retry_after_s=pause_s)


def _describe_request(request: HttpRequest) -> str:
    return f"{request.method} {request.url.origin()}{shorten(request.url.raw_path, 200)}"


def decode_reply(response: aiohttp.ClientResponse, body: bytes) -> object:
    declared = response.headers.get("Content-Type", "").partition(";")[0].strip().lower()
    is_text = declared.startswith("text/") or (declared.endswith(_TEXT_SUFFIXES) and not declared.startswith("image/"))
    if not body:
        return "" if is_text else None
    if declared.endswith(("/json", "+json")):
        try:
            return json.loads(body)
        except (ValueError, RecursionError) as error:
            raise UnusableReply(f"the reply is declared as JSON, and is not: {error}") from None
    disposition = response.content_disposition
    if is_text and not (disposition and disposition.type == "attachment"):
        with suppress(LookupError, ValueError):  # With an unknown or wrong charset, return a file, not garbled text.
            return body.decode(response.charset or "utf-8").removeprefix("\ufeff")
    if not declared:
        with suppress(UnicodeDecodeError):
            return json_or_text(body.decode("utf-8-sig"))
    name = (disposition and disposition.filename) or response.url.name
    return File(body, PurePosixPath(name.replace("\\", "/")).name or "file", response.content_type)


def json_or_text(text: str) -> object:
    """Decode output that has no declared content type."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
