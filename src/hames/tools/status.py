"""A tool's standing, as a pure fold over its calls and health checks.

- Calls are judged in windows. Enough slow windows in a row, or one under the SLA's availability, degrade the tool.
- Calls that start while it is degraded are trials. Enough good ones in a row bring it back.
- A call that started before the last such change says nothing of the present, and is only listed.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from hames.definitions.tool_settings import ToolSettings
from hames.definitions.tools import Sla
from hames.journal.values import JsonObject

RECENT_CALLS = 100


class Sample(NamedTuple):
    started_at: float
    latency_ms: float
    ok: bool


@dataclass(slots=True)
class Status:
    recent: list[tuple[float, bool]] = field(default_factory=list)  # latency and success
    window_opened_at: float = 0.0
    calls: int = 0
    failures: int = 0
    slow_calls: int = 0
    slow_windows: int = 0
    degraded: str | None = None  # why
    changed_at: float = 0.0
    next_trial_at: float = 0.0
    good_trials: int = 0
    checked_at: float = 0.0
    failed_checks: int = 0
    check_error: str | None = None
    down: bool = False

    def add_call(self, sample: Sample, sla: Sla | None, settings: ToolSettings) -> None:
        self.recent.append((sample.latency_ms, sample.ok))
        del self.recent[:-RECENT_CALLS]
        if sla is None or sample.started_at < self.changed_at:
            return
        now = sample.started_at + sample.latency_ms / 1000
        slow = sample.latency_ms > (sla.p95_latency_ms or math.inf)
        if self.degraded:
            self._add_trial(now, sample.ok and not slow, settings)
        elif reason := self._add_to_window(now, sample.ok, slow, sla, settings):
            self._change(now, reason, settings)

    def add_check(self, error: str | None, settings: ToolSettings) -> None:
        self.check_error = error
        self.failed_checks = self.failed_checks + 1 if error else 0
        self.down = self.failed_checks >= settings.health_failures

    def figures(self) -> JsonObject:
        """Over the most recent calls."""
        latencies = sorted(latency_ms for latency_ms, _ in self.recent)
        if not latencies:
            return {"calls": 0, "p50_ms": None, "p95_ms": None, "availability": None}
        return {
            "calls": len(latencies),
            "p50_ms": latencies[math.ceil(len(latencies) * 0.5) - 1],
            "p95_ms": latencies[math.ceil(len(latencies) * 0.95) - 1],
            "availability": sum(ok for _, ok in self.recent) / len(latencies),
        }

    def _add_to_window(self, now: float, ok: bool, slow: bool, sla: Sla, settings: ToolSettings) -> str | None:
        """Why the tool is now degraded, if it is."""
        if self.calls >= settings.window_calls and now - self.window_opened_at >= settings.window:
            is_over_p95 = self.slow_calls * 20 > self.calls
            self.slow_windows = self.slow_windows + 1 if is_over_p95 else 0
            self.calls = self.failures = self.slow_calls = 0
        if self.calls == 0:
            self.window_opened_at = now
        self.calls += 1
        self.failures += not ok
        self.slow_calls += slow
        if self.slow_windows >= settings.slow_windows and sla.p95_latency_ms:
            return f"its p95 latency was over {sla.p95_latency_ms:g} ms for {self.slow_windows} windows in a row"
        if self.failures >= settings.min_failures and 1 - self.failures / self.calls < (sla.availability or 0):
            return f"{self.failures} of {self.calls} calls failed, against an availability of {sla.availability:g}"
        return None

    def _add_trial(self, now: float, good: bool, settings: ToolSettings) -> None:
        self.good_trials = self.good_trials + 1 if good else 0
        self.next_trial_at = now if good else now + settings.trial_interval
        if self.good_trials >= settings.trials:
            self._change(now, None, settings)

    def _change(self, now: float, degraded: str | None, settings: ToolSettings) -> None:
        self.degraded, self.changed_at, self.next_trial_at = degraded, now, now + settings.trial_interval
        self.calls = self.failures = self.slow_calls = self.slow_windows = self.good_trials = 0
