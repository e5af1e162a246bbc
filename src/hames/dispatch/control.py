"""What callers do to runs: start, answer, cancel, retry, look and follow. Every front door goes through here."""

import asyncio
import contextlib
import hashlib
import json
import re
from collections.abc import AsyncGenerator, Callable
from typing import Literal

from hames.clock import iso_time
from hames.definitions.schemas import explain, violations
from hames.dispatch.programs import Caller, NewRun
from hames.dispatch.views import pick_wait
from hames.dispatch.worker import Worker
from hames.errors import Conflict, NotFound, UsageError
from hames.journal import blobs
from hames.journal.events import BLOCKING_WAITS, ENDED, Event, Kind
from hames.journal.state import RunState
from hames.journal.summary import summarize
from hames.journal.values import BadValue, Json, JsonObject, decode, encode, to_json
from hames.kernel.host import Host
from hames.kernel.recorder import announce
from hames.store.blobs import compress_large
from hames.store.hints import DUE
from hames.store.inbox import Mail
from hames.store.journals import Append
from hames.store.records import RunRecord

FOLLOW_POLL_S = 0.25
_canonical = json.JSONEncoder(sort_keys=True, check_circular=False).encode
_LABEL = re.compile(r"[^\x00-\x1f\x7f\ud800-\udfff]{1,200}")


class Control:
    """Callers are taken at their word: permissions are checked before this."""

    def __init__(self, host: Host, worker: Worker) -> None:
        self._host = host
        self._store = host.store
        self._worker = worker

    async def start(self, new: NewRun, *, here: bool = True) -> RunRecord:
        """Returns once the run is on disk. With `here`, this worker begins at once if it has room.

        An id that exists gives that run, or a `Conflict` if it was started with another request.
        """
        owned = here and self._worker.reserve(new.caller.tenant)
        try:
            first, started = self._first_append(new, owned)
            first.blobs = await compress_large(first.blobs)
            # Shielded: a run stored as this worker's must be adopted, even if the caller has gone.
            created = self._store.journals.create(first)
            created.add_done_callback(lambda done: self._on_created(done, first.run, [started, *new.inherited], owned))
        except BaseException:
            if owned:
                self._worker.unreserve(new.caller.tenant)
            raise
        record = await asyncio.shield(created)
        if record.request_digest != first.run.request_digest:
            raise Conflict(f"run {record.id} exists, and was started with another request")
        return record

    async def find(self, tenant: str, id: str) -> RunRecord:
        record = await self._store.runs.find(tenant, id) if _LABEL.fullmatch(id) else None
        if record is None:
            raise NotFound(f"there is no run {id!r}")
        return record

    async def refresh(self, run: RunRecord) -> RunRecord:
        return await self.find(run.tenant, run.id)

    async def events(self, run: RunRecord) -> list[Event]:
        """Events with their large fields loaded."""
        events = await self._store.journals.read(run.uid)
        for event in events:
            event.data = await self._store.blobs.restore(run.tenant, event.data)
        return events

    async def view(self, run: RunRecord, *, exact: bool = True) -> JsonObject:
        """The run as users get it. Without `exact`, a run under way shows its last stored summary, which is cheap."""
        if run.summary and (run.is_settled or not exact):
            summary = decode(run.summary)
        else:
            limit = run.next_seq if exact else 1
            summary = summarize(RunState(await self._store.journals.read(run.uid, limit=limit)))
        return describe(run, await self._store.blobs.restore(run.tenant, summary))

    async def watch(self, run: RunRecord, *, advance: bool = True) -> AsyncGenerator[RunRecord]:
        """The run now, and whenever it may have changed. With `advance`, this worker runs it if no other does."""
        changed = asyncio.Event()
        following = self._worker.following(run.uid) if advance else contextlib.nullcontext()
        with following, self._store.hints.listen(run.uid, lambda live: None if live else changed.set()):
            while True:
                yield await self.refresh(run)
                poll = asyncio.get_running_loop().call_later(FOLLOW_POLL_S, changed.set)
                try:
                    await changed.wait()
                finally:
                    poll.cancel()
                changed.clear()

    async def follow(self, run: RunRecord, until: Callable[[RunRecord], bool], *, advance: bool = True) -> RunRecord:
        """Watch the run until `until` holds."""
        async with contextlib.aclosing(self.watch(run, advance=advance)) as states:
            while not until(run := await anext(states)):
                pass
        return run

    async def open_waits(self, run: RunRecord) -> list[JsonObject]:
        summary = blobs.only(decode(run.summary), "waits") if run.summary else {"waits": []}
        waits: list[JsonObject] = (await self._store.blobs.restore(run.tenant, summary))["waits"]
        return waits

    async def signal(self, run: RunRecord, name: str, data: Json, caller: Caller) -> None:
        """A signal that no wait is open for is queued."""
        data = checked_json(data, "the signal's data")
        for wait in await self.open_waits(run):
            if wait["kind"] == "signal" and wait["signal"] == name:
                if found := violations(wait.get("schema", True), data):
                    raise UsageError(f"signal {name!r} does not fit its schema: {explain(found)}", code="bad_signal")
                break
        await self._post(run, Kind.SIGNAL, caller, {"name": require_label(name, "a signal's name"), "data": data})

    async def find_wait(self, run: RunRecord, kinds: tuple[str, ...], wait: str | None) -> JsonObject:
        """The open wait of these kinds with this id or path, or else the only one."""
        return pick_wait(run.id, await self.open_waits(run), kinds, wait)

    async def approve(
        self, run: RunRecord, wait: str | None, approved: bool, caller: Caller, comment: str | None = None
    ) -> None:
        found = await self.find_wait(run, ("approval",), wait)
        await self._answer(run, found, {"approved": approved, "comment": comment}, caller)

    async def resolve(
        self,
        run: RunRecord,
        wait: str | None,
        resolution: Literal["done", "retry", "fail"],
        caller: Caller,
        output: Json = None,
    ) -> None:
        found = await self.find_wait(run, BLOCKING_WAITS, wait)
        if resolution == "done" and found["kind"] != "in_doubt":
            raise UsageError(f"a {found['kind']} run has no effect to call done; retry it or fail it")
        await self._answer(run, found, {"resolution": resolution, "output": checked_json(output, "output")}, caller)

    async def cancel(self, run: RunRecord, caller: Caller) -> None:
        await self._post(run, Kind.CANCEL, caller, {})

    async def retry(self, run: RunRecord, caller: Caller) -> None:
        await self._post(run, Kind.RETRY, caller, {"permissions": list(caller.permissions)})

    def _first_append(self, new: NewRun, owned: bool) -> tuple[Append, Event]:
        host, caller = self._host, new.caller
        uid, now = host.new_uid(), host.clock.now()
        for label, what in ((new.id, "a run's id"), (new.thread, "a thread's name"), (caller.user, "a user's name")):
            if label is not None:
                require_label(label, what)
        forked = [new.context["fork"]["digest"]] if "fork" in new.context else []
        identity = _canonical([new.name, new.request, new.thread, caller.user, *forked])
        record = RunRecord(
            *(uid, caller.tenant, new.id or uid[:20], new.name, new.kind, new.version, caller.user, new.snapshot),
            request_digest=hashlib.sha256(identity.encode()).hexdigest()[:32],
            created_at=now,
            thread=new.thread,
            next_seq=1 + len(new.inherited),
        )
        if owned:
            record.status, record.owner, record.epoch = "running", self._worker.id, 1
        else:
            record.wake_at = now
        data = {"request": new.request, "by": caller.user, "roles": list(caller.roles), **new.context}
        data |= {"permissions": list(caller.permissions), "tasks": new.tasks}
        first = Append(record, blobs=list(new.files), thread_owner=new.thread_owner)
        if len(body := encode(data)) > blobs.INLINE_BYTES:
            data, spilled = blobs.spill(data)
            first.blobs += spilled
            body = encode(data)
        started = Event(0, Kind.RUN_STARTED, "", now, data)
        first.add(started, body)
        for event in new.inherited:
            first.add(event, encode(event.data))
        return first, started

    def _on_created(self, created: asyncio.Future[RunRecord], new: RunRecord, events: list[Event], owned: bool) -> None:
        if owned:
            self._worker.unreserve(new.tenant)
        if created.cancelled() or created.exception() or (record := created.result()).uid != new.uid:
            return
        announce(self._host, record, events[:1])
        if owned and record.owner == self._worker.id:
            self._worker.adopt(record, events)
        else:
            self._store.hints.publish(DUE)

    async def _answer(self, run: RunRecord, wait: JsonObject, data: JsonObject, caller: Caller) -> None:
        if not await self._post(run, Kind.ANSWER, caller, {"wait": wait["id"], "data": data}, id=wait["id"]):
            raise Conflict(f"wait {wait['id']} of run {run.id} has already been answered")

    async def _post(self, run: RunRecord, kind: Kind, caller: Caller, data: JsonObject, id: str | None = None) -> bool:
        mail = Mail(kind, data | caller.authorship() | {"sent_at": self._host.clock.now()})
        posted = await self._store.inbox.post(run, mail, nonce=self._host.token(), id=id)
        self._store.hints.publish(DUE)
        self._store.hints.publish(run.uid)
        return posted


def describe(run: RunRecord, summary: JsonObject) -> JsonObject:
    if run.status not in ENDED:  # a retry leaves the last ending in the summary until the run is next released
        summary = summary | {"output": None, "error": None, "stop_reason": None}
    return {
        "id": run.id,
        "name": run.name,
        "status": run.status,
        **{name: summary[name] for name in ("output", "error", "stop_reason", "tasks", "waits", "usage")},
        "kind": run.kind,
        "version": run.version,
        "user": run.username,
        "thread": run.thread,
        "created_at": iso_time(run.created_at),
        "ended_at": None if run.ended_at is None else iso_time(run.ended_at),
    }


def require_label(text: str, what: str) -> str:
    if not _LABEL.fullmatch(text):
        raise UsageError(f"{what} must be 1 to 200 characters, with no control characters")
    return text


def checked_json(value: object, field: str) -> Json:
    try:
        return to_json(value, field)
    except BadValue as error:
        raise UsageError(error.message, code=error.code) from error
