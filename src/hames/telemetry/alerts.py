"""The runtime's own alerts. Unresolved alerts are kept in the store, so that only one process sends each.

An alert is `{name, severity, subject, message, resolved}`. Its name and subject identify it.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, get_args

from hames.clock import iso_time
from hames.definitions.settings import Settings, Severity
from hames.errors import HamesError
from hames.journal import paths
from hames.journal.events import BLOCKING_WAITS, Event, Kind
from hames.journal.secrets import Secrets
from hames.journal.values import Json, JsonObject, encode
from hames.kernel.host import Host
from hames.store.records import RunRecord
from hames.telemetry.backlog import Backlog
from hames.telemetry.calls import RecordedCall
from hames.tools.transports.email import send_notice

if TYPE_CHECKING:
    from hames.telemetry.posting import Poster

T = TypeVar("T")

KEY = "alerts"
STANDS_FOR_S = 86400  # An alert expires after this time, unless it is raised again.
MAX_STANDING = 200
MAX_WAITING = 1000
FORGET_WITHIN_S = 0.5
SEVERITIES: tuple[str, ...] = get_args(Severity)

log = logging.getLogger("hames.alerts")


def alert_about(run: RunRecord, event: Event, call: RecordedCall | None) -> JsonObject | None:
    """An alert never quotes a user or a model. Its subject is the definition's name, so many runs make one alert."""
    data = event.data
    if event.kind == Kind.RUN_ENDED and data["status"] == "failed":
        name, severity, trouble = "run_failed", "warning", f"failed with {data['error']['code']}"
    elif event.kind == Kind.WAIT_OPENED and data["kind"] == "in_doubt":
        name, severity, trouble = "effect_in_doubt", "critical", f"has an effect in doubt at {paths.shown(event.path)}"
    elif event.kind == Kind.WAIT_OPENED and data["kind"] in BLOCKING_WAITS:
        name, severity, trouble = "run_blocked", "error", f"is blocked: {data['kind']}"
    elif call and call.met_content_filter:
        name, severity, trouble = "content_filter", "info", f"met a content filter at {paths.shown(event.path)}"
    else:
        return None
    message = f"run {run.id} of {run.name} {trouble}"
    return {"name": name, "severity": severity, "subject": run.name, "message": message, "resolved": False}


class Alerts:
    def __init__(self, host: Host, settings: Settings, folder: Path, on_dropped: Callable[[str, int], None]) -> None:
        self.backlog = Backlog(host.clock, self._handle, MAX_WAITING, 0)
        self.poster: Poster | None = None
        self._host = host
        self._settings = settings.alerts
        self._secrets = Secrets(settings.secrets, settings.public)
        self._kept_for_s = max(STANDS_FOR_S, settings.alerts.repeat_after)
        self._service = settings.telemetry.service_name
        self._send_email = partial(send_notice, settings.smtp, folder, settings.alerts.email)
        self._on_dropped = on_dropped
        if settings.alerts.webhook:
            from hames.telemetry import posting  # Importing aiohttp at the top would slow down every command.

            headers = settings.alerts.webhook_headers | {"Content-Type": "application/json"}
            self.poster = posting.Poster(host.clock, settings.alerts.webhook, headers, settings.egress.proxy)

    def add(self, alert: JsonObject) -> None:
        """Secrets are redacted first, because the subject is stored as a key and may be a URL from the environment."""
        if not self.backlog.add(alert | {name: self._secrets.redact(alert[name]) for name in ("subject", "message")}):
            self._on_dropped("alerts", 1)

    async def standing(self) -> list[JsonObject]:
        """The unresolved alerts, each with `name`, `severity`, `subject` and `raised_at`."""
        return list(self._unexpired(await self._host.store.shared.get(KEY)).values())

    async def _handle(self, alerts: list[JsonObject]) -> None:
        unsent = [alert for alert in alerts if await self._change(partial(self._note, alert))]
        try:
            while unsent:
                if not await self._deliver(unsent[0]):
                    self._on_dropped("alerts", 1)
                    await self._change(partial(_forget_sending, unsent[:1]))
                del unsent[0]
        finally:
            if unsent:  # The process is exiting, and other processes must not treat these alerts as sent.
                with suppress(Exception):
                    await asyncio.wait_for(self._change(partial(_forget_sending, unsent)), FORGET_WITHIN_S)

    async def _change(self, change: Callable[[JsonObject], T]) -> T:
        def changed(stored: Json) -> tuple[Json, T]:
            standing = self._unexpired(stored)
            result = change(standing)
            return dict(list(standing.items())[-MAX_STANDING:]), result

        return await self._host.store.shared.update(KEY, changed, self._kept_for_s)

    def _unexpired(self, stored: Json) -> JsonObject:
        oldest = self._host.clock.now() - self._kept_for_s
        return {key: alert for key, alert in (stored or {}).items() if alert["raised_at"] > oldest}

    def _note(self, alert: JsonObject, standing: JsonObject) -> bool:
        """Record the alert in `standing`. Return True if this process must send it."""
        now, settings = self._host.clock.now(), self._settings
        sent_at = standing.pop(_identity(alert), {}).get("sent_at")
        if alert["resolved"]:
            return sent_at is not None
        is_wanted = SEVERITIES.index(alert["severity"]) >= SEVERITIES.index(settings.min_severity)
        is_due = sent_at is None or now - sent_at >= settings.repeat_after
        should_send = bool(settings.webhook or settings.email) and is_wanted and is_due
        kept = {name: alert[name] for name in ("name", "severity", "subject")}
        standing[_identity(alert)] = kept | {"raised_at": now, "sent_at": now if should_send else sent_at}
        return should_send

    async def _deliver(self, alert: JsonObject) -> bool:
        """Return True if the webhook or the email got through."""
        title = f"[{self._service}] {'resolved' if alert['resolved'] else alert['severity']}: {alert['name']}"
        title += f" ({alert['subject']})"
        deliveries = {}
        if self.poster:
            added = {"service": self._service, "at": iso_time(self._host.clock.now())}
            text = f"{title}: {alert['message']}".replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
            deliveries["the webhook"] = self.poster.post(encode(alert | added | {"text": text}))
        if self._settings.email:
            deliveries["email"] = asyncio.to_thread(self._send_email, title, alert["message"])
        results = await asyncio.gather(*deliveries.values(), return_exceptions=True)
        for channel, result in zip(deliveries, results, strict=True):
            if result is not None:
                reason = result.message if isinstance(result, HamesError) else repr(result)
                log.warning("could not send the alert %s by %s: %s", alert["name"], channel, reason)
        return None in results


def _identity(alert: JsonObject) -> str:
    return f"{alert['name']}:{alert['subject']}"


def _forget_sending(alerts: list[JsonObject], standing: JsonObject) -> None:
    """Mark the alerts as unsent, so that each is sent the next time it is raised."""
    for alert in alerts:
        standing.get(_identity(alert), {}).pop("sent_at", None)
