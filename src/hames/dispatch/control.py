"""What callers do to runs: start, answer, cancel, retry, look and follow. Every front door goes through here."""

import asyncio
import contextlib
import hashlib
import json
import re
import zlib
from collections.abc import AsyncGenerator, Callable
from typing import Literal

from hames.clock import iso_time
from hames.definitions.schemas import explain, violations
from hames.dispatch.programs import Caller, NewRun, Programs
from hames.dispatch.views import pick_wait
from hames.dispatch.worker import Worker
from hames.errors import Conflict, NotFound, UsageError
from hames.journal import blobs
from hames.journal.events import BLOCKING_WAITS, ENDED, Event, Kind
from hames.journal.state import RunState
from hames.journal.summary import summarize
from hames.journal.usage import NO_USAGE
from hames.journal.values import BadValue, Json, JsonObject, encode, require_shallow, to_json
from hames.kernel.host import Host
from hames.kernel.recorder import announce
from hames.store.blobs import compress_large
from hames.store.database import StoreUnavailable
from hames.store.hints import DUE
from hames.store.inbox import Mail
from hames.store.journals import Append
from hames.store.records import RunRecord

FOLLOW_POLL_S = 0.25
# How long another process gets to claim a run that this one cannot advance.
OTHERS_CLAIM_WITHIN_S = 1.0
_canonical = json.JSONEncoder(sort_keys=True, check_circular=False).encode
_LABEL = re.compile(r"[^\x00-\x1f\x7f\ud800-\udfff]{1,200}")


class Control:
    """Callers are taken at their word: permissions are checked before this."""

    def __init__(self, host: Host, worker: Worker, programs: Programs) -> None:
        self._programs = programs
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
            created.add_done_callback(lambda done: self._on_created(done, new, first.run, started, owned))
        except BaseException:
            if owned:
                self._worker.unreserve(new.caller.tenant)
            raise
        record = await asyncio.shield(created)
        if record.request_digest != first.run.request_digest:
            raise Conflict(f"run {record.id} exists, and was started with another request")
        if record.uid != first.run.uid and new.bound:
            await self._bind_again(record, new)
        return record

    async def _bind_again(self, run: RunRecord, new: NewRun) -> None:
        """An object that is passed with the id of a run is the one that the run goes on with."""
        worker = self._worker
        if run.kind == "python" and run.status != "succeeded":
            worker.bindings.bind(run.uid, new.bound)
            worker.bindings.note_status(run.uid, run.status)
            if new.is_private and worker.serves(run.name):
                await self._store.runs.bind(run, worker.id)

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
        if exact and not (run.summary and run.is_settled):
            summary = summarize(RunState(await self._store.journals.read(run.uid, limit=run.next_seq)))
        else:
            summary = await self._store.journals.summary(run)
        summary = await self._store.blobs.restore(run.tenant, summary)
        waits = await self._with_control_fields(run, summary["waits"]) + await self._outside_waits(run)
        return describe(run, summary | {"waits": waits})

    async def list_view(self, run: RunRecord) -> JsonObject:
        """As `view` without `exact`. A run that cannot be read says so, and does not break the list that it is in."""
        try:
            return await self.view(run, exact=False)
        except (NotFound, ValueError, RecursionError, zlib.error) as error:
            problem = {"code": "unreadable", "message": f"the run's record cannot be read: {error}", "path": None}
            blank: JsonObject = {"output": None, "error": None, "stop_reason": None, "tasks": {}, "waits": []}
            return describe(run, blank | {"usage": NO_USAGE.to_json()}) | {"error": problem}

    async def lacks_worker(self, run: RunRecord, for_s: float) -> bool:
        """Whether a run has been due for this long, and neither this worker nor a known one has its code."""
        is_due = run.owner is None and run.wake_at is not None and run.wake_at + for_s <= self._host.clock.now()
        if not is_due or run.kind != "python":
            return False
        return not (await self._worker.may_take(run) or await self._worker.is_bound_elsewhere(run))

    async def _outside_waits(self, run: RunRecord) -> list[JsonObject]:
        """What keeps a queued run from starting. Its journal cannot say that, since no worker has it."""
        if run.status != "queued":
            return []
        earlier = await self._store.runs.current_turn(run) if run.held else None
        if earlier and earlier.ended_at is not None:
            message = f"an effect of run {earlier.id}, an earlier turn of this thread, is in doubt; resolve it there"
            shown = {"id": "thread", "message": message, "blocked_by": earlier.id}
        elif await self.lacks_worker(run, OTHERS_CLAIM_WITHIN_S):
            message = f"no worker has the code of {run.name}; start one that has it, or cancel the run"
            shown = {"id": "code", "message": message}
        else:
            return []
        return [shown | {"kind": "timer", "path": "", "since": iso_time(run.wake_at or run.created_at)}]

    async def _with_control_fields(self, run: RunRecord, waits: list[JsonObject]) -> list[JsonObject]:
        """Format 1 masked the signal and the permission of a wait. They are mended for good when the run next wakes."""
        if run.format > 1 or b"${" not in encode(waits):
            return waits
        secrets = await self._programs.secrets_of(run)
        return [secrets.with_control_fields({"shown": wait})["shown"] for wait in waits]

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
        return await self._with_control_fields(run, await self._store.open_waits(run))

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
    ) -> str | None:
        """Returns a warning if the answer does less than its name suggests."""
        found = await self.find_wait(run, BLOCKING_WAITS, wait)
        if resolution == "done" and found["kind"] != "in_doubt":
            raise UsageError(f"a {found['kind']} run has no effect to call done; retry it or fail it")
        output = checked_json(output, "output")
        if resolution == "done":
            await self._require_fitting(run, found, output)
        await self._answer(run, found, {"resolution": resolution, "output": output}, caller)
        if resolution == "retry" and run.status in ENDED:
            ended = "was cancelled" if run.status == "cancelled" else "has failed"
            return (
                f"recorded that it did not happen. Run {run.id} {ended}, so nothing is sent unless the run is retried"
            )
        return None

    async def _require_fitting(self, run: RunRecord, doubt: JsonObject, output: Json) -> None:
        """A doubt lacks its schema if its run ended without reaching the call again."""
        schema = doubt.get("schema") or ("tool" in doubt and await self._programs.output_schema(run, doubt["tool"]))
        if schema and (found := violations(schema, output)):
            message = f"the output does not fit the schema of {doubt['tool']}: {explain(found)}"
            raise UsageError(message, code="bad_output", details={"violations": [each._asdict() for each in found]})

    async def cancel(self, run: RunRecord, caller: Caller, *, force: bool = False) -> None:
        """Effects in flight get some seconds to end, so that they are not left in doubt. `force` does not wait."""
        await self._post(run, Kind.CANCEL, caller, {"force": True} if force else {})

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
            bound_to=self._worker.id if new.is_private and self._worker.serves(new.name) else None,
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

    def _on_created(
        self, created: asyncio.Future[RunRecord], new: NewRun, wanted: RunRecord, started: Event, owned: bool
    ) -> None:
        if owned:
            self._worker.unreserve(wanted.tenant)
        if created.cancelled():
            return
        if error := created.exception():
            if isinstance(error, StoreUnavailable):  # Its commit may have succeeded, and lost only its reply.
                self._worker.disown(wanted.uid)
            return
        if (record := created.result()).uid != wanted.uid:
            return
        if new.bound:
            self._worker.bindings.bind(record.uid, new.bound)
        announce(self._host, record, [started])
        if owned and record.owner == self._worker.id:
            self._worker.adopt(record, [started, *new.inherited])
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
        require_shallow(plain := to_json(value, field), field)
        return plain
    except BadValue as error:
        raise UsageError(error.message, code=error.code) from error
