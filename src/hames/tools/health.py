"""The health of each tool: when its circuit breaker marks it as degraded, and its periodic health checks.

- Calls are judged in windows. Several slow windows in a row, or one below the SLA's availability, degrade the tool.
- Calls that start while the tool is degraded are trials. Enough good trials in a row make it healthy again.
- A tool whose SLA names no availability also shows as degraded while most of its calls fail. That diverts no call.
- A call that started before the last change of state is out of date, so it counts only in the reported figures.
- A tool's health check runs once in each interval, however many workers there are.
"""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import re2
from yarl import URL

from hames.background import BackgroundTasks
from hames.breaker import Breaker, Circuit
from hames.clock import Timer
from hames.definitions.settings import ToolSettings
from hames.definitions.tools import HealthCheck, Policy, Sla
from hames.errors import HamesError
from hames.journal.secrets import Secrets
from hames.journal.values import JsonObject
from hames.kernel.host import Host
from hames.tools.contract import Tool
from hames.tools.transports.http import HttpClient, HttpRequest

RECENT_CALLS = 100
LATEST_CALLS = 20  # Whether a tool is failing now is judged by these.
SHARE_INTERVAL_S = 1.0
LONGEST_PAUSE_S = 5.0  # New definitions are noticed within this time.
SHORTEST_PAUSE_S = 0.02

log = logging.getLogger("hames.tools")


class Sample(NamedTuple):
    started_at: float
    latency_ms: float
    ok: bool


@dataclass(slots=True)
class Status(Circuit):
    """A tool's health, as a pure fold over its calls and health checks."""

    recent: list[tuple[float, bool]] = field(default_factory=list)  # Each call's latency in ms, and its success.
    window_opened_at: float = 0.0
    calls: int = 0
    failures: int = 0
    slow_calls: int = 0
    slow_windows: int = 0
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
            self._add_trial(now, self._fault_of(sample, slow, sla), settings)
        elif reason := self._add_to_window(now, sample.ok, slow, sla, settings):
            self._change(now, reason, settings)

    def add_check(self, error: str | None, settings: ToolSettings) -> None:
        self.check_error = error
        self.failed_checks = self.failed_checks + 1 if error else 0
        self.down = self.failed_checks >= settings.health_failures

    def failing(self, settings: ToolSettings) -> str | None:
        """Say so if the latest calls have all failed, or at least half have and the tool has not recovered since."""
        if self._failures_in_a_row() >= settings.min_failures:
            return self._describe_failures()
        latest = [ok for _, ok in self.recent[-LATEST_CALLS:]]
        failures = latest.count(False)
        is_failing = failures >= max(settings.min_failures, len(latest) / 2) and not all(latest[-settings.trials :])
        return f"{failures} of its last {len(latest)} calls failed" if is_failing else None

    def figures(self) -> JsonObject:
        """The latency and availability of the most recent calls."""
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
        """Count a call. If that degrades the tool, return the reason."""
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

    def _failures_in_a_row(self) -> int:
        return next((count for count, (_, ok) in enumerate(reversed(self.recent)) if ok), len(self.recent))

    def _describe_failures(self) -> str:
        count = self._failures_in_a_row()
        return "its last call failed" if count == 1 else f"its last {count} calls failed"

    def _fault_of(self, trial: Sample, slow: bool, sla: Sla) -> str | None:
        if not trial.ok:
            return self._describe_failures()
        return f"it took {trial.latency_ms:g} ms, against a p95 of {sla.p95_latency_ms:g} ms" if slow else None

    def _add_trial(self, now: float, fault: str | None, settings: ToolSettings) -> None:
        self.degraded = fault or self.degraded  # What degraded the tool need not be what is wrong with it now.
        self.good_trials = 0 if fault else self.good_trials + 1
        self.next_trial_at = now + settings.trial_interval if fault else now
        if self.good_trials >= settings.trials:
            self._change(now, None, settings)

    def _change(self, now: float, degraded: str | None, settings: ToolSettings) -> None:
        self.turn(now, degraded, settings.trial_interval)
        self.calls = self.failures = self.slow_calls = self.slow_windows = self.good_trials = 0


class Monitor:
    """One tool's circuit breaker. It shares results with other processes in the background, so no call waits."""

    def __init__(self, host: Host, settings: ToolSettings, background: BackgroundTasks, label: str) -> None:
        self.breaker = Breaker(host, f"tool:status:{label}", Status, self._announce)
        self.health = self  # The tools of one MCP server or OpenAPI document share a monitor for health checks.
        self._host = host
        self._settings = settings
        self._background = background
        self._label = label
        self._share_timer: Timer | None = None
        self._sla: Sla | None = None  # That of the latest call.

    @property
    def status(self) -> Status:
        return self.breaker.status

    def state(self, policy: Policy) -> str:
        if policy.health_check and self.health.status.down:
            return "down"
        return "degraded" if self._trouble(self.status, policy.sla) else "healthy"

    def reason(self, policy: Policy) -> str | None:
        if self.state(policy) == "degraded":
            return self._trouble(self.status, policy.sla)
        checks = self.health.status
        if policy.health_check and checks.check_error:
            return f"its health check failed ({checks.failed_checks} in a row): {checks.check_error}"
        return None

    def admits(self, policy: Policy) -> bool:
        """False if a call should go to the fallback. An occasional call to a degraded tool is admitted as a trial."""
        if self.state(policy) == "down":
            return False
        return not (policy.sla and self.status.degraded) or self.breaker.admits_trial(self._settings.trial_interval)

    def observe(self, sample: Sample, sla: Sla | None) -> None:
        was_degraded, self._sla = bool(self.status.degraded), sla
        self.breaker.note(lambda status: status.add_call(sample, sla, self._settings))
        if sample.started_at >= self.status.changed_at:
            self.breaker.end_trial()
        if bool(self.status.degraded) != was_degraded:
            self.share()
        elif self._share_timer is None:
            self._share_timer = self._host.clock.call_later(SHARE_INTERVAL_S, self.share)

    def share(self) -> None:
        if self._share_timer:
            self._share_timer.cancel()
            self._share_timer = None
        if self.breaker.has_unshared:
            self._background.start(self.breaker.update(lambda _: None))

    async def refresh(self) -> None:
        if self.health is not self:
            await self.health.refresh()
        await self.breaker.refresh()

    def _trouble(self, status: Status, sla: Sla | None) -> str | None:
        """Why the tool's calls make it degraded, if they do."""
        if sla and (status.degraded or sla.availability is not None):
            return status.degraded
        return status.failing(self._settings)

    def _announce(self, before: Status, after: Status) -> None:
        trouble = self._trouble(after, self._sla)
        if bool(self._trouble(before, self._sla)) != bool(trouble):
            self._alert("tool_degraded", "warning", trouble and f"is degraded: {trouble}")
        if before.down != after.down:
            failure = f"is down: {after.failed_checks} health checks in a row failed: {after.check_error}"
            self._alert("tool_down", "critical", failure if after.down else None)

    def _alert(self, name: str, severity: str, trouble: str | None) -> None:
        message = f"tool {self._label} {trouble or 'has recovered'}"
        log.warning("%s", message)
        self._host.store.notifications.alert(name, severity, self._label, message, resolved=trouble is None)


class ToolHealth:
    """The monitors of a process's tools."""

    def __init__(self, host: Host, settings: ToolSettings, http: HttpClient, background: BackgroundTasks) -> None:
        self._host = host
        self._clock = host.clock
        self._settings = settings
        self._http = http
        self._background = background
        self._monitors: dict[str, Monitor] = {}

    def monitor(self, tool: Tool) -> Monitor:
        monitor = self._monitor(tool.label)
        monitor.health = self._monitor(tool.health_of) if tool.health_of else monitor
        return monitor

    def share(self) -> None:
        for monitor in self._monitors.values():
            monitor.share()

    async def check(self, tools: Sequence[Tool], secrets: Secrets) -> None:
        """Run the health checks that are due, and wait for them to finish."""
        await asyncio.gather(*(self._check(tool, check, secrets) for tool, check in _checks_of(tools)))

    async def watch(self, get_tools: Callable[[], Awaitable[tuple[Sequence[Tool], Secrets]]]) -> None:
        """Run each health check when it is due, until cancelled. A slow check does not delay the others."""
        under_way: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                pause_s = LONGEST_PAUSE_S
                tools, secrets = await get_tools()
                for tool, check in _checks_of(tools):
                    if tool.label not in under_way or under_way[tool.label].done():
                        under_way[tool.label] = group.create_task(self._check(tool, check, secrets))
                    due_in_s = self._due_in_s(self.monitor(tool).health.status, check)
                    pause_s = min(pause_s, due_in_s if due_in_s > 0 else check.interval)
                await self._clock.sleep(max(pause_s, SHORTEST_PAUSE_S))

    def _monitor(self, label: str) -> Monitor:
        if label not in self._monitors:
            self._monitors[label] = Monitor(self._host, self._settings, self._background, label)
        return self._monitors[label]

    def _due_in_s(self, status: Status, check: HealthCheck) -> float:
        return status.checked_at + check.interval - self._clock.now()

    async def _check(self, tool: Tool, check: HealthCheck, secrets: Secrets) -> None:
        def claim(status: Status) -> bool:
            if is_due := self._due_in_s(status, check) <= 0:
                status.checked_at = self._clock.now()
            return is_due

        breaker = self.monitor(tool).health.breaker
        try:
            if self._due_in_s(breaker.status, check) <= 0 and await breaker.update(claim):
                error = secrets.redact(await self._probe(tool, check))
                await breaker.update(lambda status: status.add_check(error, self._settings))
        except Exception:
            log.exception("could not check the health of %s", tool.label)

    async def _probe(self, tool: Tool, check: HealthCheck) -> str | None:
        """Send the health check's request. Return the reason if it fails."""
        home = URL(tool.url or "")
        url = home.join(URL(check.endpoint))
        is_home = home.is_absolute() and url.origin() == home.origin()
        request = (
            HttpRequest("GET", url, dict(tool.headers), auth=tool.auth) if is_home else HttpRequest("GET", url, {})
        )
        try:
            async with self._clock.timeout(check.timeout_ms / 1000):
                _, body = await self._http.fetch(request)
        except TimeoutError:
            return f"no reply within {check.timeout_ms:g} ms"
        except HamesError as error:
            return error.message
        if check.body_regex and not re2.search(check.body_regex, body.decode("utf-8", "replace")):
            return f"its reply does not match {check.body_regex}"
        return None


def _checks_of(tools: Sequence[Tool]) -> Iterable[tuple[Tool, HealthCheck]]:
    """List each health check once, even if several tools share it."""
    checks = {tool.health_of or tool.label: (tool, check) for tool in tools if (check := tool.policy.health_check)}
    return checks.values()
