"""Turns committed events into metrics, traces and alerts. Runs only queue the events, for a background task."""

import asyncio
import contextlib
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from hames.definitions.settings import Settings
from hames.extras import needs_extra
from hames.journal.events import Event, Kind
from hames.journal.values import JsonObject
from hames.kernel.host import Host
from hames.store.notifications.hub import ALERT
from hames.store.records import RunRecord
from hames.telemetry import metrics
from hames.telemetry.alerts import Alerts, alert_about
from hames.telemetry.backlog import Backlog
from hames.telemetry.calls import CALL_STEPS, RecordedCall, holds_request, load_call
from hames.telemetry.metrics import count_call, count_event

if TYPE_CHECKING:
    from hames.telemetry.traces import Traces

GATHER_FOR_S = 1.0
MAX_WAITING_COMMITS = 200_000
COMMITS_AT_ONCE = 20
CLOSE_GRACE_S = 3

log = logging.getLogger("hames.telemetry")


class Telemetry:
    def __init__(self, host: Host, settings: Settings, folder: Path) -> None:
        self.tally = metrics.Tally(host.store.shared)
        self.alerts = Alerts(host, settings, folder, self._count_dropped)
        self._host = host
        self._traces: Traces | None = None
        if settings.telemetry.otlp_endpoint:
            with needs_extra("otel", "Exporting traces"):
                from hames.telemetry import traces
            self._traces = traces.Traces(host, settings.telemetry, self._count_dropped, settings.egress.proxy)
        self._backlog = Backlog(host.clock, self._process_commits, MAX_WAITING_COMMITS, GATHER_FOR_S)
        self._senders: list[Alerts | Traces] = [self.alerts, self._traces] if self._traces else [self.alerts]
        host.observers.append(self._observe)
        host.store.notifications.on_published[ALERT] = self.alerts.add

    async def catch_up(self) -> None:
        """Wait until the stored totals include everything that this process has seen."""
        await self._backlog.flush()
        await self.tally.save(self._host.clock.now())

    async def flush(self) -> None:
        """Like `catch_up`, but also wait until traces and alerts are sent or dropped."""
        await self._backlog.flush()
        await asyncio.gather(*(sender.backlog.flush() for sender in self._senders))
        await self.catch_up()

    async def close(self) -> None:
        posters = [sender.poster for sender in self._senders if sender.poster]
        for poster in posters:
            poster.is_closing = True
        with contextlib.suppress(Exception):  # A receiver or a store that is down must not delay the exit.
            await asyncio.wait_for(self.flush(), CLOSE_GRACE_S)
        await self._backlog.abandon()
        for sender in self._senders:
            await sender.backlog.abandon()
        for poster in posters:
            await poster.close()

    def _observe(self, run: RunRecord, events: list[Event]) -> None:
        is_relevant = self._traces or len(events) > 1 or events[0].data.get("type") != "function"
        if is_relevant and not self._backlog.add((run, events)):
            self._count_dropped("events", len(events))

    def _count_dropped(self, what: str, count: int) -> None:
        self.tally.count(metrics.DROPPED, what, by=count)

    async def _process_commits(self, commits: list[tuple[RunRecord, list[Event]]]) -> None:
        intents: dict[tuple[str, str], Event] = {}
        alerts: dict[tuple[str, str], JsonObject] = {}
        for run, events in commits:
            await self._backlog.pace(COMMITS_AT_ONCE)
            for event in events:
                try:
                    call = await self._call_of(run, event, intents) if event.data.get("type") in CALL_STEPS else None
                    if alert := self._process_event(run, event, call):
                        alerts.setdefault((alert["name"], alert["subject"]), alert)
                except Exception:  # For example, the run was erased in the meantime.
                    log.debug("could not read event %d of run %s", event.seq, run.id, exc_info=True)
                    self._count_dropped("events", 1)
        for alert in alerts.values():
            self.alerts.add(alert)
        await self.tally.save(self._host.clock.now())

    def _process_event(self, run: RunRecord, event: Event, call: RecordedCall | None) -> JsonObject | None:
        """Count the event and pass it to the tracer. Return the alert that it causes, if any."""
        if call:
            count_call(self.tally, call)
        else:
            count_event(self.tally, run, event)
        if self._traces:
            self._traces.see(run, event, call)
        if alert := alert_about(run, event, call):
            log.info("%s", alert["message"], extra={"run": run})
        return alert

    async def _call_of(
        self, run: RunRecord, event: Event, intents: dict[tuple[str, str], Event]
    ) -> RecordedCall | None:
        store = self._host.store
        if event.kind == Kind.INTENT:
            intents[run.uid, event.path] = event
        if event.kind not in (Kind.STEP_DONE, Kind.STEP_FAILED):
            return None
        intent = intents.pop((run.uid, event.path), None)
        if not (intent or holds_request(event)):
            intent = await store.journals.intent_before(run.uid, event)
        return await load_call(store, run.tenant, event, intent)
