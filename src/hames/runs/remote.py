"""`Runs` and `Threads` over HTTP. The server authorizes each request with its own `RunService`."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from typing import NamedTuple, cast

from hames.clock import iso_time
from hames.definitions.flow import StartTime, checked_priority, start_time
from hames.errors import RunError
from hames.journal.events import BLOCKING_WAITS, ENDED, PARKED, JournalEvent
from hames.journal.values import File, Json, JsonObject, checked_json, checked_tags, refuse, to_json
from hames.runs.connection import Connection, Pool, Unavailable, parse, require_usable
from hames.runs.interface import (
    AT_REST,
    NO_CODE,
    NO_WORKER_AFTER_S,
    LiveEvent,
    Resolution,
    RunEvent,
    Started,
    Tags,
    ThreadInfo,
    ThreadMessage,
    Wanted,
    awaits_a_stuck_child,
    is_at_rest,
    pick_wait,
)
from hames.runs.retrieval import RemoteRetrieval

PROGRESS_EVERY_S = 0.5
LONG_POLL_S = 30
OUTAGE_RETRIES = 120  # A follower sits through a minute of a restart.
MAX_PAGE = 500


class RemoteRun(NamedTuple):
    id: str
    name: str


@contextlib.asynccontextmanager
async def connect(
    url: str, key: str, user: str | None = None, roles: Sequence[str] = (), proxy: str | None = None
) -> AsyncIterator["RemoteRuns"]:
    """For the command line. With a `user`, the key acts for them."""
    require_usable(url, key, "--url", "HAMES_KEY")
    async with Pool(proxy) as pool:
        yield RemoteRuns(Connection(pool, url, key, user or None, roles or None))


class RemoteThreads:
    def __init__(self, http: Connection) -> None:
        self._http = http

    def find_all(self, user: str | None = None) -> AsyncIterator[ThreadInfo]:
        return self._http.items(["threads"], user=user, limit=MAX_PAGE)

    async def messages(self, id: str) -> list[ThreadMessage]:
        return [message async for message in self._http.items(["threads", id, "messages"])]

    async def append(self, id: str, messages: Sequence[Mapping[str, object]]) -> None:
        await self._http.json("POST", ["threads", id, "messages"], {"messages": checked_json(messages, "the messages")})

    async def search(self, id: str, text: str, limit: int) -> list[ThreadMessage]:
        return [message async for message in self._http.items(["threads", id, "search"], text=text, limit=limit)]

    async def delete(self, id: str) -> None:
        await self._http.json("DELETE", ["threads", id])


class RemoteWorkspaces:
    def __init__(self, http: Connection) -> None:
        self._http = http

    async def of_run(self, id: str) -> dict[str, JsonObject]:
        return dict((await self._http.json("GET", ["runs", id, "files"]))["files"])

    async def of_thread(self, id: str) -> dict[str, JsonObject]:
        return dict((await self._http.json("GET", ["threads", id, "files"]))["files"])

    async def read(self, thread: str, path: str) -> bytes:
        return await self._http.read("GET", ["threads", thread, "files", path])

    async def write(self, thread: str, path: str, data: bytes | None) -> None:
        method = "DELETE" if data is None else "PUT"
        await self._http.read(method, ["threads", thread, "files", path], data, "application/octet-stream")


class RemoteRuns:
    def __init__(self, http: Connection) -> None:
        self.threads = RemoteThreads(http)
        self.workspaces = RemoteWorkspaces(http)
        self.retrieval = RemoteRetrieval(http)
        self._http = http

    async def params_schema(self, name: str) -> JsonObject | None:
        definition = await self._http.json("GET", ["definitions", name])
        return definition["params"] or None

    async def start(
        self,
        name: str,
        params: Mapping[str, object] | None = None,
        *,
        message: str | None = None,
        id: str | None = None,
        thread: str | None = None,
        tags: Tags | None = None,
        priority: int | None = None,
        start_at: StartTime | None = None,
        detach: bool = False,
    ) -> RemoteRun:
        body = {"name": name, "params": await self._uploaded(params), "message": message, "id": id, "thread": thread}
        body |= {"tags": checked_tags(tags)} if tags else {}  # An older server would refuse the field.
        return _started(await self._http.json("POST", ["runs"], body | _timing(priority, start_at)))

    async def tools(self) -> list[JsonObject]:
        return [tool async for tool in self._http.items(["tools"])]

    async def tool_schema(self, name: str) -> JsonObject:
        schema: JsonObject = (await self._http.json("GET", ["tools", name]))["input_schema"]
        return schema

    async def call_tool(
        self,
        name: str,
        args: Mapping[str, object],
        *,
        id: str | None = None,
        tags: Tags | None = None,
        priority: int | None = None,
        start_at: StartTime | None = None,
    ) -> RemoteRun:
        query = {"id": id, "wait": 0, "tag": _tag_pairs(tags), **_timing(priority, start_at)}
        return _started(await self._http.json("POST", ["tools", name, "call"], await self._uploaded(args), **query))

    async def find(self, id: str) -> RemoteRun:
        return _started(await self.show(id))

    async def output(self, run: Started) -> Json:
        lacks_worker_since = None
        while (shown := await self.settled(run.id))["status"] != "succeeded":
            lacks_worker = any(wait["id"] == NO_CODE for wait in shown["waits"])
            lacks_worker_since = (lacks_worker_since or time.monotonic()) if lacks_worker else None
            is_abandoned = lacks_worker_since and time.monotonic() - lacks_worker_since > NO_WORKER_AFTER_S
            if shown["status"] in (*ENDED, "blocked") or is_abandoned or awaits_a_stuck_child(shown["waits"]):
                raise RunError(shown)
            await asyncio.sleep(PROGRESS_EVERY_S)
        return shown["output"]

    async def settled(self, id: str) -> JsonObject:
        failures = 0
        while True:
            try:
                run, failures = await self._http.json("GET", ["runs", id], wait=LONG_POLL_S), 0
                if is_at_rest(run, await self._earlier_turn(run)):
                    return run
            except Unavailable:
                if (failures := failures + 1) > OUTAGE_RETRIES:
                    raise
            await asyncio.sleep(PROGRESS_EVERY_S)

    async def stream(self, id: str, after_seq: int = -1) -> AsyncGenerator[RunEvent]:
        """If the connection breaks, the stream goes on from the last event. Text under way then starts again."""
        failures, speaking = 0, set[str]()
        while True:
            try:
                async for event in self._http.server_sent(["runs", id, "events"], cursor=after_seq, until="rest"):
                    if event["kind"] == AT_REST:
                        return
                    failures, after_seq = 0, event.get("seq", after_seq)
                    (speaking.discard if "seq" in event else speaking.add)(event["path"])
                    yield cast(RunEvent, event)
            except Unavailable:
                if (failures := failures + 1) > OUTAGE_RETRIES:
                    raise
            while speaking:
                yield LiveEvent(kind="restart", path=speaking.pop())
            await asyncio.sleep(PROGRESS_EVERY_S)

    async def follow(self, id: str, on_event: Callable[[JournalEvent], None]) -> JsonObject:
        last_seq, failures = -1, 0
        while True:
            try:
                run = await self._http.json("GET", ["runs", id], wait=PROGRESS_EVERY_S)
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
        return await self._http.json("GET", ["runs", id])

    async def newest(
        self,
        limit: int,
        *,
        statuses: Sequence[str] = (),
        name: str | None = None,
        thread: str | None = None,
        user: str | None = None,
        tags: Tags | None = None,
    ) -> list[JsonObject]:
        found = []
        async for run in self._runs(Wanted(statuses, name, user, thread, tags or {}), min(limit, MAX_PAGE)):
            found.append(run)
            if len(found) == limit:
                break
        return found

    async def find_all(self, wanted: Wanted) -> AsyncIterator[RemoteRun]:
        async for run in self._runs(wanted, MAX_PAGE):
            yield _started(run)

    async def events(self, id: str, after_seq: int = -1) -> list[JournalEvent]:
        return [event async for event in self._http.items(["runs", id, "journal"], cursor=after_seq)]

    async def signal(self, id: str, name: str, data: Json = None) -> None:
        await self._http.json("POST", ["runs", id, "signals", name], checked_json(data, "the signal's data"))

    async def approve(
        self, id: str, wait: str | None, approved: bool, comment: str | None = None, args: Json = None
    ) -> None:
        edit = {} if args is None else {"args": checked_json(args, "args")}
        await self._answer(id, ("approval",), wait, {"approved": approved, "comment": comment} | edit)

    async def answer(self, id: str, wait: str | None, text: str) -> None:
        await self._answer(id, ("question",), wait, {"text": checked_json(text, "the answer")})

    async def resolve(self, id: str, wait: str | None, resolution: Resolution, output: Json = None) -> list[str]:
        run = await self._answer(
            id, BLOCKING_WAITS, wait, {"resolution": resolution, "output": checked_json(output, "output")}
        )
        return list(run.get("warnings", ()))

    async def cancel(self, id: str, *, force: bool = False) -> None:
        await self._http.json("POST", ["runs", id, "cancel"], force="true" if force else None)

    async def retry(self, id: str) -> None:
        await self._http.json("POST", ["runs", id, "retry"])

    async def fork(self, id: str, asked: JsonObject) -> RemoteRun:
        return _started(await self._http.json("POST", ["runs", id, "fork"], asked))

    async def download(self, file: JsonObject) -> bytes:
        return await self._http.read("GET", ["files", str(file["file"])])

    def _runs(self, wanted: Wanted, page_size: int) -> AsyncIterator[JsonObject]:
        query = {"status": wanted.statuses, "name": wanted.name, "thread": wanted.thread, "user": wanted.user}
        return self._http.items(["runs"], limit=page_size, tag=_tag_pairs(wanted.tags), **query)

    async def _answer(self, id: str, kinds: tuple[str, ...], wait: str | None, answer: JsonObject) -> JsonObject:
        found = pick_wait(id, (await self.show(id))["waits"], kinds, wait)
        return await self._http.json("POST", ["runs", id, "waits", found["id"]], answer)

    async def _earlier_turn(self, run: JsonObject) -> JsonObject | None:
        if run["status"] != "queued" or not run["thread"]:
            return None
        return next(iter(await self.newest(1, statuses=PARKED, thread=run["thread"])), None)

    async def _uploaded(self, value: object) -> Json:
        """The value as JSON, with each of its files uploaded and replaced by a file value."""
        files: list[tuple[File, JsonObject]] = []

        def set_aside(part: object, field: str) -> Json:
            file = File(part) if isinstance(part, bytes) else part
            if not isinstance(file, File):
                return refuse(part, field)
            files.append((file, {}))
            return None

        if (plain := to_json(value, "params", set_aside)) is None or not files:
            return plain
        for file, uploaded in files:
            uploaded |= parse(await self._http.read("POST", ["files"], file.data, file.content_type, name=file.name))
        in_order = (uploaded for _, uploaded in files)
        return to_json(value, "params", lambda *_: next(in_order))


def _started(run: JsonObject) -> RemoteRun:
    return RemoteRun(run["id"], run["name"])


def _timing(priority: int | None, start_at: StartTime | None) -> JsonObject:
    timing: JsonObject = {} if priority is None else {"priority": checked_priority(priority)}
    return timing if start_at is None else timing | {"start_at": iso_time(max(start_time(start_at, time.time()), 0))}


def _tag_pairs(tags: Tags | None) -> list[str]:
    return [f"{key}:{value}" for key, value in checked_tags(tags).items()]
