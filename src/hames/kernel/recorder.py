"""Writes one run's journal in order, one append at a time, and keeps the folded state up to date."""

import asyncio
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import cast

from hames.errors import NotFound
from hames.journal import blobs, pages
from hames.journal.blobs import Blob
from hames.journal.events import Event, Kind, PackedEvent, UnmaskedEvent, stored_data, unmasked
from hames.journal.payloads import Payload
from hames.journal.secrets import Secrets
from hames.journal.state import RunState
from hames.journal.summary import needs_answer, summarize
from hames.journal.values import Json, JsonObject, decode, encode, files_in
from hames.kernel.host import Host
from hames.store.notifications.hub import DUE
from hames.store.records import RunRecord
from hames.store.tables.blobs import compress_large, needs_thread_to_compress
from hames.store.tables.effect_keys import KeyChange
from hames.store.tables.journals import Append, Appended, Release

_STORED = (Appended.OK, Appended.MAIL)

log = logging.getLogger("hames.kernel")


@dataclass(slots=True)
class _Sent:
    append: Append
    events: list[Event]
    waiting: list[asyncio.Future[None]]


class Recorder:
    """`record` returns at once and writes the event soon after. `commit` waits until all recorded events are on disk.

    An event needs a commit only before something acts on it. If a crash loses an event, it loses all later ones too.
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
        self.on_progress: Callable[[], None] | None = None  # It is called when a finished step is on disk.
        self._host = host
        self._run = run
        self._on_appended = on_appended
        self._events: list[Event] = []
        self._staged: list[Blob] = []  # These blobs are stored with the next event.
        self._plain_pages: Collection[str] = ()  # The last step's pages. They are staged, and hold no secret.
        self._compressing: asyncio.Task[None] | None = None
        self._waiting: list[asyncio.Future[None]] = []
        self._appending = False
        self._sent: _Sent | None = None
        self._summary_changed = False
        self._broken = False

    def record(
        self,
        kind: Kind,
        path: str,
        payload: Payload,
        *,
        key: KeyChange | None = None,
        itemized: Sequence[str] = (),
        inline: bool = False,
    ) -> Event:
        """Returns the event as the program sees it. `key` changes in the same transaction."""
        clear: JsonObject | None  # It is the data before masking, unless fields have left it since.
        data = clear = cast(JsonObject, payload)
        if itemized:
            data, clear = self._paged(data, itemized)
        body = encode(data)
        if data is clear and (data := self.secrets.mask(data, body)) is not clear:
            body = encode(data)
        is_masked = data is not clear
        if not inline and len(body) > blobs.INLINE_BYTES:
            data, spilled = blobs.spill(data)
            if spilled:
                self._staged += spilled
                body, clear = encode(data), None
        if self._staged:
            self._add_staged()
        stored = Event(self.next_seq, kind, path, self._host.clock.now(), data)
        self.next_seq += 1
        self.pending.add(stored, body)
        if key:
            self.pending.keys.append(key)
        self._events.append(stored)
        self._summary_changed |= kind is Kind.WAIT_OPENED or "progress" in data or path in self.state.waits
        if not is_masked:
            event = stored
        elif clear is None:
            event = unmasked(stored, self.secrets)
        else:
            event = UnmaskedEvent(stored.seq, kind, path, stored.at, clear, data)
        self.state.apply(event)
        if not self._appending:
            self._queue()
        return event

    def commit(self) -> asyncio.Future[None]:
        """If the events cannot be stored, the returned future is cancelled, so that the caller goes no further."""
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
        """Give up ownership of the run, in the same transaction as the events that were just recorded."""
        self.pending.release = release
        return self.commit()

    def abandon(self) -> None:
        """Stop writing. Only an append that is already queued may still be stored."""
        self._broken = True
        self._on_appended = _ignore  # This breaks a reference cycle, so the run is freed at once.
        if self.pending.seal:
            self._seal()
        for stored in self._waiting + (self._sent.waiting if self._sent else []):
            stored.cancel()

    def to_json(self, value: object, field: str, *, shares_frozen: bool = False) -> Json:
        """A value as it will read back from the journal. Its files are stored with the next event."""
        return blobs.to_json_with_files(value, field, self._staged, shares_frozen=shares_frozen)

    async def to_json_off_loop(self, value: object, field: str) -> Json:
        """Like `to_json`, but a large file is hashed on a thread, so that it does not hold up other runs."""
        files: list[Blob] = []
        try:
            output = blobs.to_json_with_files(value, field, files, max_bytes=blobs.LARGE_BYTES)
        except blobs.TooLargeToHash:
            files.clear()
            output = await asyncio.to_thread(blobs.to_json_with_files, value, field, files)
        self._staged += files
        return output

    async def hold_files(self, value: Json) -> bool:
        """Make this run a holder of the files that another run stored for `value`. False if one of them is gone."""
        for file in files_in(value):
            try:
                data = await self._host.store.blobs.get(self._run.tenant, file["file"])
            except NotFound:
                return False
            self._staged.append(Blob(file["file"], data, str(file["content_type"])))
        return True

    async def load(self, event: Event, *names: str, even_changed: bool = False) -> JsonObject:
        """The named fields of an event, large ones included. `even_changed` is as for `Secrets.unmask`."""
        if blobs.REFERENCES not in event.data and not even_changed:
            return event.data
        await self.commit()
        data = await self._host.store.blobs.restore(self._run.tenant, blobs.only(stored_data(event), *names))
        return data if event.kind == Kind.RUN_STARTED else self.secrets.unmask(data, even_changed=even_changed)

    def pack(self, path: str) -> None:
        """Shrink the outcome of a read whose value the program has had, and is unlikely to ask for again."""
        if self.state.requests.get(path) is (outcome := self.state.outcomes[path]):
            self.state.outcomes[path] = self.state.requests[path] = PackedEvent(outcome, self.secrets)

    def staged(self, digest: str) -> Blob | None:
        return next((blob for blob in (*self._staged, *self.pending.blobs) if blob.digest == digest), None)

    def _paged(self, data: JsonObject, itemized: Sequence[str]) -> tuple[JsonObject, JsonObject | None]:
        """Stage the new pages of the data's lists. If the lists need masking, this masks all the data first."""
        small, all_pages = pages.split(data, itemized)
        new = [page for page in all_pages if page.digest not in self._plain_pages]
        unchecked = [encode(small.get(blobs.REFERENCES)), *(page.data for page in new)]
        if any(map(self.secrets.may_change, unchecked)) and (masked := self.secrets.mask(data)) is not data:
            small, all_pages = pages.split(masked, itemized)
            self._staged += all_pages
            return small, None
        self._staged += new
        self._plain_pages = {page.digest for page in all_pages}
        return small, small

    def _add_staged(self) -> None:
        if self.pending.seal and any(map(needs_thread_to_compress, self._staged)):
            self._seal()  # The append is queued, and its commit may begin before these blobs are compressed.
        self.pending.blobs += self._staged
        self._staged = []

    def _queue(self) -> None:
        if self._broken:
            return
        self._appending = True
        if self.pending.blobs and any(map(needs_thread_to_compress, self.pending.blobs)):
            self._compressing = self._host.loop.create_task(self._compress_and_queue())
        else:
            self.pending.seal = self._seal
            self._host.store.journals.append(self.pending, self._finish)

    async def _compress_and_queue(self) -> None:
        ready = await compress_large(list(self.pending.blobs))
        self.pending.blobs[: len(ready)] = ready
        self._queue()

    def _seal(self) -> None:
        append = self.pending
        append.seal = None
        if append.release or self._summary_changed:
            self._summarize(append)
        self._sent = _Sent(append, self._events, self._waiting)
        self.pending, self._events, self._waiting, self._summary_changed = Append(self._run), [], [], False

    def _summarize(self, append: Append) -> None:
        summary = summarize(self.state)
        append.needs_answer = needs_answer(summary["waits"])
        # Large waits are left out, or each change would store them all again. Readers then fold the journal.
        if summary["waits"] and len(encode(summary["waits"])) > blobs.INLINE_BYTES:
            summary["waits"] = None
        append.summary = encode(summary)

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
        self._host.announce(self._run, sent.events)
        if sent.append.relatives or (sent.append.release and (self._run.slot or self._run.parent)):
            self._announce_others(sent.append)
        if self._events and not self._appending:
            self._queue()

    def _announce_others(self, append: Append) -> None:
        """The commit has made a child, the parent or the next run in a line due."""
        for child in append.relatives.new if append.relatives else ():
            _, seq, kind, path, at, data = child.rows[0]
            self._host.announce(child.run, [Event(seq, kind, path, at, decode(data))])
        self._host.store.notifications.publish(DUE)


def _ignore(_: object) -> None:
    pass
