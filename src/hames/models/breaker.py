"""The circuit breaker of a model. After several outages in a row, calls skip the model until a trial succeeds."""

import logging
from dataclasses import dataclass

from hames.breaker import Breaker, Circuit
from hames.errors import ModelError
from hames.kernel.host import Host
from hames.models.failures import OUTAGES

log = logging.getLogger("hames.models")

OPENS_AFTER = 5
COOL_DOWN_S = 30.0
_SLOW = ("timeout", "stream_stalled")


@dataclass(slots=True)
class Outage(Circuit):
    code: str = ""
    timeout_s: float = 0.0  # The timeout of the call that failed last.


class ModelBreaker:
    def __init__(self, host: Host, account: str, name: str) -> None:
        self._host = host
        self._name = name
        self._breaker = Breaker(host, f"model:status:{account}", Outage, self._announce)
        self._failures = 0

    @property
    def is_open(self) -> bool:
        return self._breaker.status.degraded is not None

    async def admit(self, timeout_s: float, *, has_fallback: bool) -> None:
        """Raise if the model is down. A call with no fallback is refused only if trying would cost it a timeout."""
        await self._breaker.refresh()
        outage = self._breaker.status
        until_trial_s = outage.next_trial_at - self._host.clock.now()
        is_stale = until_trial_s < -COOL_DOWN_S
        waits_longer = outage.code == "timeout" and timeout_s > outage.timeout_s
        if not self.is_open or is_stale or waits_longer or self._breaker.admits_trial(COOL_DOWN_S):
            return
        if has_fallback or outage.code in _SLOW:
            trial = f"the next trial is in {until_trial_s:.0f} s" if until_trial_s > 0 else "a trial is under way"
            raise ModelError(f"it is down ({outage.degraded}); {trial}", code="model_down")

    async def note_answer(self) -> None:
        self._failures = 0
        if self.is_open:
            await self._set_state(None, 0)

    async def note_failure(self, error: ModelError, timeout_s: float) -> None:
        if error.code not in OUTAGES:
            await self.note_answer()  # Even a refusal shows that the provider is reachable.
            return
        self._failures += 1
        if self.is_open or self._failures >= OPENS_AFTER:
            await self._set_state(error, timeout_s)

    async def _set_state(self, error: ModelError | None, timeout_s: float) -> None:
        now = self._host.clock.now()

        def turn(outage: Outage) -> None:
            outage.turn(now, error.message if error else None, COOL_DOWN_S)
            outage.code, outage.timeout_s = error.code if error else "", timeout_s

        self._breaker.note(turn)
        self._breaker.end_trial()
        await self._breaker.update(lambda _: None)

    def _announce(self, before: Outage, after: Outage) -> None:
        if (is_up := after.degraded is None) != (before.degraded is None):
            message = f"model {self._name!r} is " + ("up again" if is_up else f"down: {after.degraded}")
            log.warning("%s", message)
            self._host.store.notifications.alert("model_down", "critical", self._name, message, resolved=is_up)
