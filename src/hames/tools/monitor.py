"""One tool's status in this process. It is merged with that of other processes, off the path of any call."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import asdict
from typing import TypeVar

from hames.clock import Timer
from hames.definitions.tool_settings import ToolSettings
from hames.definitions.tools import Policy, Sla
from hames.journal.values import Json
from hames.kernel.host import Host
from hames.tools.chores import Chores
from hames.tools.status import Sample, Status

T = TypeVar("T")
log = logging.getLogger("hames.tools")

SHARE_INTERVAL_S = 1.0
KEEP_STATUS_S = 24 * 3600


class Monitor:
    def __init__(self, host: Host, settings: ToolSettings, chores: Chores, label: str) -> None:
        self.status = Status()
        self.health = self  # or the monitor of the server that this tool is one of
        self._host = host
        self._settings = settings
        self._chores = chores
        self._label = label
        self._key = f"tool:status:{label}"
        self._unshared: list[tuple[Sample, Sla | None]] = []
        self._share_timer: Timer | None = None
        self._fresh_until = 0.0
        self._trial_held_until = 0.0
        self._syncing = asyncio.Lock()

    def state(self, policy: Policy) -> str:
        if policy.health_check and self.health.status.down:
            return "down"
        return "degraded" if policy.sla and self.status.degraded else "healthy"

    def reason(self, policy: Policy) -> str | None:
        if self.state(policy) == "degraded":
            return self.status.degraded
        checks = self.health.status
        if policy.health_check and checks.check_error:
            return f"its health check failed ({checks.failed_checks} in a row): {checks.check_error}"
        return None

    def admits(self, policy: Policy) -> bool:
        """False if a call should go to the fallback. Now and then, one to a degraded tool passes as a trial."""
        state = self.state(policy)
        if state != "degraded":
            return state == "healthy"
        now = self._host.clock.now()
        if now < max(self.status.next_trial_at, self._trial_held_until):
            return False
        self._trial_held_until = now + self._settings.trial_interval
        return True

    def observe(self, sample: Sample, sla: Sla | None) -> None:
        before = self.status.degraded
        self.status.add_call(sample, sla, self._settings)
        self._unshared.append((sample, sla))
        if sample.started_at >= self.status.changed_at:
            self._trial_held_until = 0.0
        if self.status.degraded != before:
            self.share()
        elif self._share_timer is None:
            self._share_timer = self._host.clock.call_later(SHARE_INTERVAL_S, self.share)

    def share(self) -> None:
        if self._share_timer:
            self._share_timer.cancel()
            self._share_timer = None
        if self._unshared:
            self._chores.start(self.update(lambda _: None))

    async def refresh(self) -> None:
        """Learn what other processes have seen, unless that was done a moment ago."""
        if self.health is not self:
            await self.health.refresh()
        if self._fresh_until and self._syncing.locked():
            return  # news is on its way, and no call should wait for it
        async with self._syncing:
            if self._host.clock.now() >= self._fresh_until:
                self._adopt(Status(**await self._host.store.shared.get(self._key) or {}))

    async def update(self, change: Callable[[Status], T]) -> T:
        """Merge this process's calls into the shared status, and change it. Whoever turns it raises the alert."""
        async with self._syncing:
            samples, self._unshared = self._unshared, []

            def merge(stored: Json) -> tuple[Json, tuple[Status, Status, T]]:
                before, after = Status(**stored or {}), Status(**stored or {})
                for sample, sla in samples:
                    after.add_call(sample, sla, self._settings)
                result = change(after)
                return asdict(after), (before, after, result)

            before, after, result = await self._host.store.shared.update(self._key, merge, KEEP_STATUS_S)
            self._announce(before, after)
            self._adopt(after)
            return result

    def _adopt(self, shared: Status) -> None:
        for sample, sla in self._unshared:
            shared.add_call(sample, sla, self._settings)
        self.status = shared
        self._fresh_until = self._host.clock.now() + SHARE_INTERVAL_S

    def _announce(self, before: Status, after: Status) -> None:
        if bool(before.degraded) != bool(after.degraded):
            self._alert("tool_degraded", "warning", after.degraded and f"is degraded: {after.degraded}")
        if before.down != after.down:
            failure = f"is down: {after.failed_checks} health checks in a row failed: {after.check_error}"
            self._alert("tool_down", "critical", failure if after.down else None)

    def _alert(self, name: str, severity: str, trouble: str | None) -> None:
        message = f"tool {self._label} {trouble or 'has recovered'}"
        log.warning("%s", message)
        self._host.store.hints.alert(name, severity, self._label, message, resolved=trouble is None)
