"""Whether a run's trace is worth keeping. The answer is the same in every process, since its uid is the draw."""

from dataclasses import dataclass

from hames.definitions.telemetry import TelemetrySettings
from hames.journal.events import BLOCKING_WAITS, Event, Kind
from hames.telemetry.calls import Call


@dataclass(slots=True)
class Verdict:
    """What is known of a run so far."""

    settings: TelemetrySettings
    rate: float | None = None  # the highest that anything in the run has asked for

    def add(self, event: Event, call: Call | None) -> None:
        is_blocked = event.kind == Kind.WAIT_OPENED and event.data["kind"] in BLOCKING_WAITS
        if is_blocked or "error" in event.data or (call and call.met_content_filter):
            self.rate = 1
        elif call and not call.is_model and call.tool in self.settings.tool_sample_rates:
            self.rate = max(self.rate or 0, self.settings.tool_sample_rates[call.tool])

    def keeps(self, uid: str) -> bool:
        draw = int(uid[-13:], 16) / 16**13
        return draw < (self.settings.sample_rate if self.rate is None else self.rate)
