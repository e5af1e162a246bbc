"""`Runs` over HTTP. The server authorizes each request with its own `RunService`."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, NamedTuple, cast
from urllib.parse import quote, urlencode

import aiohttp
from yarl import URL

from hames.errors import Conflict, Forbidden, HamesError, NotFound, UsageError
from hames.journal.events import BLOCKING_WAITS, PARKED, JournalEvent
from hames.journal.values import File, Json, JsonObject
from hames.runs.interface import Resolution, is_at_rest, pick_wait

PROGRESS_EVERY_S = 0.5
OUTAGE_RETRIES = 120  # a follower sits through a minute of a restart
MAX_PAGE = 500
_ERRORS: dict[int, type[HamesError]] = {403: Forbidden, 404: NotFound, 409: Conflict}


class Unavailable(HamesError):
    code = "server_unavailable"


class RemoteRun(NamedTuple):
    id: str
    name: str


@contextlib.asynccontextmanager
async def connect(
    url: str, key: str, user: str | None = None, roles: Sequence[str] = ()
) -> AsyncIterator["RemoteRuns"]:
    """With a `user`, the key acts for them."""
    url, key = url.rstrip("/"), key.strip()
    if not url.startswith(("http://", "https://")):
        raise UsageError("--url must start with http:// or https://")
    if not (key and key.isascii() and key.isprintable()):
        raise UsageError("--url needs a key in HAMES_KEY; `hames keys create` makes one", code="unauthorized")
    headers = {"Authorization": f"Bearer {key}"}
    for name, value in (("Hames-User", user), ("Hames-Roles", ",".join(roles))):
        headers |= {name: _escape(value)} if value else {}
    timeout = aiohttp.ClientTimeout(sock_connect=10, sock_read=60)
    async with aiohttp.ClientSession(headers=headers, timeout=timeout) as session:
        yield RemoteRuns(session, url)


class RemoteRuns:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session = session
        self._url = url

    async def params_schema(self, name: str) -> JsonObject | None:
        definition = await self._json("GET", ["definitions", name])
        return definition["params"] or None

    async def start(
        self,
        name: str,
        params: JsonObject | None = None,
        *,
        message: str | None = None,
        id: str | None = None,
        thread: str | None = None,
        detach: bool = False,
    ) -> RemoteRun:
        body = {"name": name, "params": await self._uploaded(params), "message": message, "id": id, "thread": thread}
        return _started(await self._json("POST", ["runs"], body))

    async def tools(self) -> list[JsonObject]:
        return await self._items(["tools"])

    async def tool_schema(self, name: str) -> JsonObject:
        schema: JsonObject = (await self._json("GET", ["tools", name]))["input_schema"]
        return schema

    async def call_tool(self, name: str, args: JsonObject, *, id: str | None = None) -> RemoteRun:
        return _started(await self._json("POST", ["tools", name, "call"], await self._uploaded(args), id=id, wait=0))

    async def follow(self, id: str, on_event: Callable[[JournalEvent], None]) -> JsonObject:
        last_seq, failures = -1, 0
        while True:
            try:
                run = await self._json("GET", ["runs", id], wait=PROGRESS_EVERY_S)
                for event in await self.events(id, last_seq):
                    on_event(event)
                    last_seq = event["seq"]
                if is_at_rest(run, await self._earlier_turn(run)):
                    return run
                failures = 0
            except Unavailable:
                if last_seq < 0 or (failures := failures + 1) > OUTAGE_RETRIES:
                    raise
                await asyncio.sleep(PROGRESS_EVERY_S)

    async def show(self, id: str) -> JsonObject:
        return await self._json("GET", ["runs", id])

    async def newest(
        self,
        limit: int,
        *,
        statuses: Sequence[str] = (),
        name: str | None = None,
        thread: str | None = None,
        user: str | None = None,
    ) -> list[JsonObject]:
        wanted = {"status": statuses, "name": name, "thread": thread, "user": user}
        return await self._items(["runs"], limit, limit=min(limit, MAX_PAGE), **wanted)

    async def events(self, id: str, after_seq: int = -1) -> list[JournalEvent]:
        return cast(list[JournalEvent], await self._items(["runs", id, "journal"], cursor=after_seq))

    async def signal(self, id: str, name: str, data: Json = None) -> None:
        await self._json("POST", ["runs", id, "signals", name], data)

    async def approve(self, id: str, wait: str | None, approved: bool, comment: str | None = None) -> None:
        await self._answer(id, ("approval",), wait, {"approved": approved, "comment": comment})

    async def resolve(self, id: str, wait: str | None, resolution: Resolution, output: Json = None) -> list[str]:
        run = await self._answer(id, BLOCKING_WAITS, wait, {"resolution": resolution, "output": output})
        return list(run.get("warnings", ()))

    async def cancel(self, id: str, *, force: bool = False) -> None:
        await self._json("POST", ["runs", id, "cancel"], force="true" if force else None)

    async def retry(self, id: str) -> None:
        await self._json("POST", ["runs", id, "retry"])

    async def fork(self, id: str, asked: JsonObject) -> RemoteRun:
        return _started(await self._json("POST", ["runs", id, "fork"], asked))

    async def download(self, file: JsonObject) -> bytes:
        return await self._request("GET", ["files", str(file["file"])])

    async def _answer(self, id: str, kinds: tuple[str, ...], wait: str | None, answer: JsonObject) -> JsonObject:
        found = pick_wait(id, (await self.show(id))["waits"], kinds, wait)
        return await self._json("POST", ["runs", id, "waits", found["id"]], answer)

    async def _earlier_turn(self, run: JsonObject) -> JsonObject | None:
        if run["status"] != "queued" or not run["thread"]:
            return None
        return next(iter(await self.newest(1, statuses=PARKED, thread=run["thread"])), None)

    async def _uploaded(self, value: Any) -> Json:
        if isinstance(value, File):
            return _parse(await self._request("POST", ["files"], value.data, value.content_type, name=value.name))
        if isinstance(value, dict):
            return {key: await self._uploaded(item) for key, item in value.items()}
        return [await self._uploaded(item) for item in value] if isinstance(value, list) else value

    async def _items(self, path: list[str], at_most: int | None = None, /, **query: Any) -> list[JsonObject]:
        items: list[JsonObject] = []
        while True:
            page = await self._json("GET", path, **query)
            items += page["items"]
            query["cursor"] = page["next"]
            if page["next"] is None or (at_most and len(items) >= at_most):
                return list(items[:at_most])

    async def _json(self, method: str, path: list[str], body: Json = None, /, **query: Any) -> JsonObject:
        data = None if body is None else json.dumps(body).encode()
        return _parse(await self._request(method, path, data, "application/json", **query))

    async def _request(
        self, method: str, path: list[str], data: bytes | None = None, content_type: str = "", /, **query: Any
    ) -> bytes:
        given = urlencode({name: value for name, value in query.items() if value is not None}, True, errors="replace")
        headers = {} if data is None else {"Content-Type": content_type}
        try:
            url = URL(f"{self._url}/v1/{'/'.join(map(_escape, path))}?{given}", encoded=True)
            async with self._session.request(method, url, data=data, headers=headers, allow_redirects=False) as reply:
                body = await reply.read()
        except ValueError as error:
            raise UsageError(f"--url is not a valid URL: {error}") from error
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Unavailable(f"cannot reach the server at {self._url}: {error}") from error
        if reply.status == 200:
            return body
        is_ours = reply.content_type == "application/problem+json"
        problem = _parse(body) if is_ours else {"detail": f"{self._url} answered {reply.status} {reply.reason}"}
        kind = Unavailable if reply.status == 429 or reply.status >= 500 else _ERRORS.get(reply.status, UsageError)
        raise kind(problem.get("detail", ""), code=problem.get("code"))


def _started(run: JsonObject) -> RemoteRun:
    return RemoteRun(run["id"], run["name"])


def _escape(text: str) -> str:
    return quote(text, safe="", errors="replace")


def _parse(body: bytes) -> JsonObject:
    try:
        document: JsonObject = json.loads(body)
    except ValueError:
        raise UsageError("--url does not name a Hames server: its answer is not JSON") from None
    return document
