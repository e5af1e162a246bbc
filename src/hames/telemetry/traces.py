"""Exports the trace of each run that ends in this process, if the sampling rules keep it."""

import asyncio
import gzip
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass

from hames.definitions.settings import TelemetrySettings
from hames.journal.events import BLOCKING_WAITS, Event, Kind
from hames.kernel.host import Host
from hames.store.records import RunRecord
from hames.telemetry import otlp
from hames.telemetry.backlog import Backlog
from hames.telemetry.calls import CALL_STEPS, RecordedCall, load_call
from hames.telemetry.posting import NotDelivered, Poster
from hames.telemetry.spans import SpanFold

MAX_WAITING_RUNS = 10_000
MAX_FOLLOWED_RUNS = 20_000
EVENTS_AT_ONCE = 25  # The exporter pauses between pages of this size, so that runs can proceed.
BATCH_BYTES = 1024 * 1024

log = logging.getLogger("hames.telemetry")


@dataclass(slots=True)
class _EndedRun:
    run: RunRecord
    seq: int
    is_kept: bool | None  # None if the run's journal must be read to decide.
    is_dropped: bool = False


class Traces:
    def __init__(
        self, host: Host, settings: TelemetrySettings, on_dropped: Callable[[str, int], None], proxy: bool
    ) -> None:
        url = (settings.otlp_endpoint or "").rstrip("/").removesuffix(otlp.PATH) + otlp.PATH
        headers = settings.otlp_headers | {"Content-Type": otlp.CONTENT_TYPE, "Content-Encoding": "gzip"}
        self.poster = Poster(host.clock, url, headers, proxy)
        self.backlog = Backlog(host.clock, self._export, MAX_WAITING_RUNS, 0)
        self._store = host.store
        self._settings = settings
        self._on_dropped = on_dropped
        self._verdicts: dict[str, Verdict] = {}  # Only for runs that were seen from their start.
        self._is_failing = False

    def see(self, run: RunRecord, event: Event, call: RecordedCall | None) -> None:
        if event.kind == Kind.RUN_STARTED and run.owner:
            if len(self._verdicts) >= MAX_FOLLOWED_RUNS:  # Runs that another process took over never end here.
                self._verdicts.clear()
            self._verdicts[run.uid] = Verdict(self._settings)
        if verdict := self._verdicts.get(run.uid):
            verdict.add(event, call)
        if event.kind in (Kind.RUN_PARKED, Kind.RUN_ENDED):
            self._verdicts.pop(run.uid, None)
        if event.kind == Kind.RUN_ENDED:
            is_kept = verdict.keeps(run.uid) if verdict and run.epoch == 1 else None
            if is_kept is not False and not self.backlog.add(_EndedRun(run, event.seq, is_kept)):
                self._on_dropped("traces", 1)

    async def _export(self, ended: list[_EndedRun]) -> None:
        kept = []
        for ending in ended:
            with self._dropping_if_unreadable(ending):
                if ending.is_kept or await self._is_sampled(ending.run, ending.seq):
                    kept.append(ending)
        batch, sent = otlp.Batch(self._settings.service_name), 0
        try:
            for done, ending in enumerate(kept):
                async with aclosing(self._fill(batch, ending)) as bodies:
                    async for body in bodies:
                        await self._send(body)
                        sent = done
            if batch.size_bytes:
                await self._send(batch.take())
        except NotDelivered as error:
            self._on_dropped("traces", sum(not ending.is_dropped for ending in kept[sent:]))
            if not self._is_failing:
                log.warning("traces are dropped until the OTLP receiver takes them: %s", error.message)
            self._is_failing = True

    @contextmanager
    def _dropping_if_unreadable(self, ending: _EndedRun) -> Iterator[None]:
        """A run may be erased while it is queued. Drop only its trace, and carry on with the other runs."""
        try:
            yield
        except Exception as error:
            log.warning("a trace is dropped, since its run could not be read: %r", error, extra={"run": ending.run})
            ending.is_dropped = True
            self._on_dropped("traces", 1)

    async def _is_sampled(self, run: RunRecord, end_seq: int) -> bool:
        verdict, intents = Verdict(self._settings), dict[str, Event]()
        async for event in self._events(run, end_seq):
            call = None
            if event.kind == Kind.INTENT:
                intents[event.path] = event
            elif event.kind == Kind.STEP_DONE and event.data.get("type") in CALL_STEPS:
                call = await load_call(self._store, run.tenant, event, intents.pop(event.path, None))
            verdict.add(event, call)
        return verdict.keeps(run.uid)

    async def _fill(self, batch: otlp.Batch, ending: _EndedRun) -> AsyncGenerator[bytes, None]:
        """Add the run's spans to the batch, and yield the batch's body each time it is full."""
        run, fold = ending.run, SpanFold(self._store, ending.run, self._settings.export_prompts)
        with self._dropping_if_unreadable(ending):
            since_seq = await self._last_end(run, ending.seq)
            async for event in self._events(run, ending.seq):
                spans = await fold.add(event)
                for span in spans if event.seq > since_seq else ():
                    batch.add(fold.trace_id, span)
                if batch.size_bytes >= BATCH_BYTES:
                    yield batch.take()

    async def _last_end(self, run: RunRecord, end_seq: int) -> int:
        """The sequence number of a retried run's previous end. The run failed there, so those spans were exported."""
        if run.epoch == 1:
            return -1
        ends = [event.seq async for event in self._events(run, end_seq - 1) if event.kind == Kind.RUN_ENDED]
        return max(ends, default=-1)

    async def _events(self, run: RunRecord, last_seq: int) -> AsyncIterator[Event]:
        for start in range(0, last_seq + 1, EVENTS_AT_ONCE):
            await self.backlog.pace(1)
            for event in await self._store.journals.read(run.uid, start, min(EVENTS_AT_ONCE, last_seq + 1 - start)):
                yield event

    async def _send(self, body: bytes) -> None:
        await self.poster.post(await asyncio.to_thread(gzip.compress, body, 1))
        self._is_failing = False


@dataclass(slots=True)
class Verdict:
    """Decides whether to keep a run's trace, from the events seen so far."""

    settings: TelemetrySettings
    rate: float | None = None  # The highest sample rate that any event of the run calls for.

    def add(self, event: Event, call: RecordedCall | None) -> None:
        is_blocked = event.kind == Kind.WAIT_OPENED and event.data["kind"] in BLOCKING_WAITS
        is_sampled_by_caller = event.kind == Kind.RUN_STARTED and event.data.get("trace", {}).get("sampled")
        if is_blocked or is_sampled_by_caller or "error" in event.data or (call and call.met_content_filter):
            self.rate = 1
        elif call and not call.is_model and call.tool in self.settings.tool_sample_rates:
            self.rate = max(self.rate or 0, self.settings.tool_sample_rates[call.tool])

    def keeps(self, uid: str) -> bool:
        draw = int(uid[-13:], 16) / 16**13
        return draw < (self.settings.sample_rate if self.rate is None else self.rate)
