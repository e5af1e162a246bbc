"""Requests to a Hames server, with its errors raised as Hames's own."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Sequence
from typing import Any, Self
from urllib.parse import quote, urlencode

import aiohttp
from yarl import URL

from hames.errors import Conflict, Forbidden, HamesError, NotFound, UsageError
from hames.journal.values import Json, JsonObject

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=60)
_ERRORS: dict[int, type[HamesError]] = {403: Forbidden, 404: NotFound, 409: Conflict}


class Unavailable(HamesError):
    code = "server_unavailable"


class Pool:
    """Inside `async with`, requests share connections. Outside it, each request opens and closes its own."""

    def __init__(self, proxy: str | None = None) -> None:
        self.proxy = proxy
        self._shared: aiohttp.ClientSession | None = None
        self._loop: asyncio.AbstractEventLoop | None = None

    async def __aenter__(self) -> Self:
        self._shared, self._loop = _open_session(), asyncio.get_running_loop()
        return self

    async def __aexit__(self, *_: object) -> None:
        if shared := self._shared:
            self._shared = None
            await shared.close()

    def session(self) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientSession]:
        if self._shared and self._loop is asyncio.get_running_loop():
            return contextlib.nullcontext(self._shared)
        return _open_session()


class Connection:
    def __init__(
        self, pool: Pool, url: str, key: str, user: str | None = None, roles: Sequence[str] | None = None
    ) -> None:
        """With a `user`, the key acts for them. They get the key's own roles unless `roles` names some."""
        self._pool = pool
        self._url = url.rstrip("/")
        self._headers = {"Authorization": f"Bearer {key.strip()}"}
        self._headers |= {} if user is None else {"Hames-User": _escape(user)}
        self._headers |= {} if roles is None else {"Hames-Roles": _escape(",".join(roles))}

    async def json(self, method: str, path: list[str], body: Json = None, /, **query: Any) -> JsonObject:
        data = None if body is None else json.dumps(body).encode()
        return parse(await self.read(method, path, data, "application/json", **query))

    async def items(self, path: list[str], /, **query: Any) -> AsyncIterator[Json]:
        while True:
            page = await self.json("GET", path, **query)
            for item in page["items"]:
                yield item
            if page["next"] is None:
                return
            query["cursor"] = page["next"]

    async def read(
        self, method: str, path: list[str], data: bytes | None = None, content_type: str = "", /, **query: Any
    ) -> bytes:
        async with self._request(method, path, data, content_type, query) as reply:
            return await reply.read()

    async def server_sent(self, path: list[str], /, **query: Any) -> AsyncIterator[JsonObject]:
        """The data of each server-sent event."""
        async with self._request("GET", path, None, "", query) as reply:
            unfinished = bytearray()  # aiohttp's own reader of lines refuses long ones.
            async for chunk in reply.content.iter_any():
                unfinished += chunk
                if b"\n" in chunk:
                    *lines, unfinished = unfinished.split(b"\n")
                    for line in lines:
                        if line.startswith(b"data: "):
                            yield parse(bytes(line.removeprefix(b"data: ")))

    @contextlib.asynccontextmanager
    async def _request(
        self, method: str, path: list[str], data: bytes | None, content_type: str, query: JsonObject
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        given = urlencode({name: value for name, value in query.items() if value is not None}, True, errors="replace")
        headers = self._headers | ({} if data is None else {"Content-Type": content_type})
        try:
            url = URL(f"{self._url}/v1/{'/'.join(map(_escape, path))}?{given}", encoded=True)
            async with (
                self._pool.session() as session,
                session.request(
                    method, url, data=data, headers=headers, allow_redirects=False, proxy=self._pool.proxy
                ) as reply,
            ):
                if reply.status != 200:
                    raise await self._error(reply)
                yield reply
        except ValueError as error:
            raise UsageError(f"the server's URL is not a valid URL: {error}") from error
        except aiohttp.ClientHttpProxyError as error:  # Its text may hold the proxy's password.
            raise Unavailable(f"cannot reach the server at {self._url}: the proxy answered {error.status}") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Unavailable(f"cannot reach the server at {self._url}: {error}") from error

    async def _error(self, reply: aiohttp.ClientResponse) -> HamesError:
        problem = {"detail": f"{self._url} answered {reply.status} {reply.reason}"}
        if reply.content_type == "application/problem+json":
            problem = parse(await reply.read())
        kind = Unavailable if reply.status == 429 or reply.status >= 500 else _ERRORS.get(reply.status, UsageError)
        return kind(problem.get("detail", ""), code=problem.get("code"))


def require_usable(url: str, key: str, url_name: str, key_name: str) -> None:
    """The names are those under which the user gave the two."""
    if not url.startswith(("http://", "https://")):
        raise UsageError(f"{url_name} must start with http:// or https://")
    if not (key.strip() and key.isascii() and key.strip().isprintable()):
        raise UsageError(f"{url_name} needs a key in {key_name}; `hames keys create` makes one", code="unauthorized")


def parse(body: bytes) -> JsonObject:
    try:
        document: JsonObject = json.loads(body)
    except ValueError:
        raise UsageError("the URL does not name a Hames server: its answer is not JSON") from None
    return document


def _open_session() -> aiohttp.ClientSession:
    """Each waiting caller holds a connection, so their number has no limit here."""
    return aiohttp.ClientSession(timeout=_TIMEOUT, connector=aiohttp.TCPConnector(limit=0))


def _escape(text: str) -> str:
    return quote(text, safe="", errors="replace")
