"""Writes one run's journal: in order, one append at a time, with the folded state kept in step."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hames.journal import blobs
from hames.journal.blobs import Blob
from hames.journal.events import Event, Kind
from hames.journal.secrets import Secrets
from hames.journal.state import RunState
from hames.journal.summary import summarize
from hames.journal.values import Json, JsonObject, encode
from hames.kernel.host import Host
from hames.store.journals import Append, Appended, Release
from hames.store.records import RunRecord

_STORED = (Appended.OK, Appended.MAIL)

log = logging.getLogger("hames.kernel")


@dataclass(slots=True)
class _Sent:
    append: Append
    events: list[Event]
    waiting: list[asyncio.Future[None]]


class Recorder:
    """`record` returns at once, and the event is written soon. `commit` waits until all so far is on disk.

    Only what is about to be acted on needs a commit. Whatever else a crash loses, nothing later was stored either.
    """

    def __init__(
        self,
        host: Host,
        run: RunRecord,
        state: RunState,
        secrets: Secrets,
        on_appended: Callable[[Appended | Exception], None],
    ) -> None:
        self.state = state
        self.secrets = secrets
        self.next_seq = run.next_seq
        self.pending = Append(run)
        self.on_progress: Callable[[], None] | None = None  # called when a finished step is on disk
        self._host = host
        self._run = run
        self._on_appended = on_appended
        self._events: list[Event] = []
        self._waiting: list[asyncio.Future[None]] = []
        self._appending = False
        self._sent: _Sent | None = None
        self._waits_changed = False
        self._broken = False

    def record(
        self, kind: Kind, path: str, data: JsonObject, *, itemized: Sequence[str] = (), inline: bool = False
    ) -> Event:
        body = encode(data)
        if self.secrets.appear_in(body):
            data = self.masked(data)
            body = encode(data)
        if not inline and (itemized or len(body) > blobs.INLINE_BYTES):
            data, spilled = blobs.spill(data, itemized)
            self.pending.blobs += spilled
            body = encode(data)
        event = Event(self.next_seq, kind, path, self._host.clock.now(), data)
        self.next_seq += 1
        self.pending.add(event, body)
        self._events.append(event)
        self._waits_changed |= kind is Kind.WAIT_OPENED or path in self.state.waits
        self.state.apply(event)
        if not self._appending:
            self._queue()
        return event

    def commit(self) -> asyncio.Future[None]:
        """Cancelled, so that its caller goes no further, if the events cannot be stored."""
        stored = self._host.loop.create_future()
        if self._broken:
            stored.cancel()
        elif self._events:
            self._waiting.append(stored)
        elif self._sent:
            self._sent.waiting.append(stored)
        else:
            stored.set_result(None)
        return stored

    def release(self, release: Release) -> asyncio.Future[None]:
        """Give up the run with the events just recorded."""
        self.pending.release = release
        return self.commit()

    def abandon(self) -> None:
        """Write nothing but what is queued."""
        self._broken = True
        self._on_appended = _ignore  # with no cycle left, the run is freed at once and spares the collector
        if self.pending.seal:
            self._seal()
        for stored in self._waiting + (self._sent.waiting if self._sent else []):
            stored.cancel()

    def to_json(self, value: object, field: str) -> Json:
        """A value as it will read back. Its files are stored with the next event."""
        return blobs.to_json_with_files(value, field, self.pending.blobs)

    async def load(self, event: Event, *names: str) -> JsonObject:
        """The named fields of an event, large ones included."""
        if blobs.REFERENCES not in event.data:
            return event.data
        await self.commit()
        return await self._host.store.blobs.restore(self._run.tenant, blobs.only(event.data, *names))

    def staged(self, digest: str) -> Blob | None:
        return next((blob for blob in self.pending.blobs if blob.digest == digest), None)

    def masked(self, data: JsonObject) -> JsonObject:
        """An event's fields without secrets, and with what it takes to put those of its output back."""
        masked = {name: self.secrets.mask(value) for name, value in data.items()}
        in_output = self.secrets.found_in(data.get("output"))
        return masked | {"masked": in_output} if in_output else masked

    def _queue(self) -> None:
        if not self._broken:
            self.pending.seal, self._appending = self._seal, True
            self._host.store.journals.append(self.pending, self._finish)

    def _seal(self) -> None:
        append = self.pending
        append.seal = None
        if append.release or self._waits_changed:
            append.summary = self._summary()
        self._sent = _Sent(append, self._events, self._waiting)
        self.pending, self._events, self._waiting, self._waits_changed = Append(self._run), [], [], False

    def _summary(self) -> bytes:
        summary = summarize(self.state)
        if len(body := encode(summary)) <= blobs.INLINE_BYTES:
            return body
        summary, spilled = blobs.spill(summary)
        self.pending.blobs += spilled
        return encode(summary)

    def _finish(self, result: Appended | Exception) -> None:
        self._on_appended(result)
        sent = self._sent
        if sent is None or result not in _STORED:
            self.abandon()
            return
        self._appending, self._sent = False, None
        for stored in sent.waiting:
            if not stored.done():
                stored.set_result(None)
        if self.on_progress and sent.append.finished_a_step:
            self.on_progress()
        announce(self._host, self._run, sent.events)
        if self._events and not self._appending:
            self._queue()


def _ignore(_: object) -> None:
    pass


def announce(host: Host, run: RunRecord, events: list[Event]) -> None:
    host.store.hints.publish(run.uid)
    for observer in host.observers:
        try:
            observer(run, events)
        except Exception:
            log.exception("an observer failed")
