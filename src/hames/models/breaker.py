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
        self._open: JsonObject | None = None  # {until, code, message, timeout}, as other processes see it too
        self._next_sync_at = 0.0

    @property
    def is_open(self) -> bool:
        return self._open is not None

    async def admit(self, timeout_s: float, *, has_fallback: bool) -> None:
        """With nowhere else to go, a call is refused only where trying would cost it a timeout."""
        now = self._host.clock.now()
        if now >= self._next_sync_at:
            self._next_sync_at = now + SYNC_INTERVAL_S
            self._adopt(await self._host.store.shared.get(self._key))
        if self._open is None or (self._open["code"] == "timeout" and timeout_s > self._open["timeout"]):
            return  # impatient callers must not shut out one that would wait longer
        if now >= self._open["until"]:
            self._open["until"] = now + COOL_DOWN_S  # this call is the trial, and others stay away meanwhile
        elif has_fallback or self._open["code"] in _SLOW:
            message = f"it is down ({self._open['message']}); the next trial is in {self._open['until'] - now:.0f} s"
            raise ModelError(message, code="model_down")

    async def note_answer(self) -> None:
        self._failures = 0
        if self.is_open:
            await self._become(None)

    async def note_failure(self, error: ModelError, timeout_s: float) -> None:
        if error.code not in OUTAGES:
            await self.note_answer()  # a refusal too shows that the provider is there
            return
        self._failures += 1
        if self.is_open or self._failures >= OPENS_AFTER:
            until = self._host.clock.now() + COOL_DOWN_S
            await self._become({"until": until, "code": error.code, "message": error.message, "timeout": timeout_s})

    async def _become(self, state: JsonObject | None) -> None:
        was_open, self._open = self.is_open, state
        if was_open != self.is_open:
            self._announce()
        await self._host.store.shared.put(self._key, state, COOL_DOWN_S)

    def _adopt(self, shared: JsonObject | None) -> None:
        if shared and (self._open is None or shared["until"] > self._open["until"]):
            self._open = shared

    def _announce(self) -> None:
        message = f"model {self._name!r} is " + (f"down: {self._open['message']}" if self._open else "up again")
        log.warning("%s", message)
        self._host.store.hints.alert("model_down", "critical", self._name, message, resolved=self._open is None)
