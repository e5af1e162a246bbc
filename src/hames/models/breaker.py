"""A model's circuit breaker: after several outages in a row, calls skip the model until a trial call succeeds."""

import logging

from hames.errors import ModelError
from hames.journal.values import JsonObject
from hames.kernel.host import Host
from hames.models.failures import OUTAGES

log = logging.getLogger("hames.models")

OPENS_AFTER = 5
COOL_DOWN_S = 30.0
SYNC_INTERVAL_S = 1.0
_SLOW = ("timeout", "stream_stalled")


class Breaker:
    def __init__(self, host: Host, key: str, name: str) -> None:
        self._host = host
        self._key = f"model-breaker:{key}"
        self._name = name
        self._failures = 0
        self._open: JsonObject | None = None  # {until, code, message}, as other processes see it too
        self._next_sync_at = 0.0

    @property
    def is_open(self) -> bool:
        return self._open is not None

    async def admit(self, *, has_fallback: bool) -> None:
        """With nowhere else to go, a call is refused only where trying would cost it a timeout."""
        now = self._host.clock.now()
        if now >= self._next_sync_at:
            self._next_sync_at = now + SYNC_INTERVAL_S
            self._adopt(await self._host.store.shared.get(self._key))
        if self._open is None:
            return
        if now >= self._open["until"]:
            self._open["until"] = now + COOL_DOWN_S  # this call is the trial, and others stay away meanwhile
        elif has_fallback or self._open["code"] in _SLOW:
            message = f"it is down ({self._open['message']}); the next trial is in {self._open['until'] - now:.0f} s"
            raise ModelError(message, code="model_down")

    async def note(self, error: ModelError | None) -> None:
        """Any answer, a refusal too, shows that the provider is there."""
        was_open = self.is_open
        if error is None or error.code not in OUTAGES:
            self._failures, self._open = 0, None
        else:
            self._failures += 1
            if was_open or self._failures >= OPENS_AFTER:
                until = self._host.clock.now() + COOL_DOWN_S
                self._open = {"until": until, "code": error.code, "message": error.message}
        if was_open != self.is_open:
            self._announce()
        if was_open or self.is_open:
            await self._host.store.shared.put(self._key, self._open, COOL_DOWN_S)

    def _adopt(self, shared: JsonObject | None) -> None:
        if shared and (self._open is None or shared["until"] > self._open["until"]):
            self._open = shared

    def _announce(self) -> None:
        message = f"model {self._name!r} is " + (f"down: {self._open['message']}" if self._open else "up again")
        log.warning("%s", message)
        alert = {"name": "model_down", "severity": "critical", "subject": self._name, "message": message}
        self._host.store.hints.publish("alert", alert | {"resolved": self._open is None})
