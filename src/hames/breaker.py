"""A circuit breaker whose state all processes on a store share. Tools and models each have their own policy for it."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Generic, TypeVar

from hames.journal.values import Json
from hames.kernel.host import Host

FRESH_FOR_S = 1.0
KEPT_S = 24 * 3600

C = TypeVar("C", bound="Circuit")
T = TypeVar("T")


@dataclass(slots=True)
class Circuit:
    """The state that processes share. A policy subclasses this to add the fields that it needs."""

    degraded: str | None = None  # Why the circuit is open, if it is.
    changed_at: float = 0.0
    next_trial_at: float = 0.0

    def turn(self, now: float, degraded: str | None, trial_interval_s: float) -> None:
        self.degraded, self.changed_at, self.next_trial_at = degraded, now, now + trial_interval_s


class Breaker(Generic[C]):
    def __init__(self, host: Host, key: str, circuit: type[C], announce: Callable[[C, C], None]) -> None:
        """`announce` gets the state before and after each update by this process, so only one process alerts."""
        self.status = circuit()
        self._host = host
        self._key = key
        self._circuit = circuit
        self._announce = announce
        self._unshared: list[Callable[[C], None]] = []
        self._fresh_until = 0.0
        self._trial_held_until = 0.0
        self._syncing = asyncio.Lock()

    @property
    def has_unshared(self) -> bool:
        return bool(self._unshared)

    def admits_trial(self, interval_s: float) -> bool:
        """Whether this call may test an open circuit. If so, others are refused until it ends or `interval_s` is up."""
        now = self._host.clock.now()
        if now < max(self.status.next_trial_at, self._trial_held_until):
            return False
        self._trial_held_until = now + interval_s
        return True

    def end_trial(self) -> None:
        self._trial_held_until = 0.0

    def note(self, change: Callable[[C], None]) -> None:
        """Apply a change to the local state now, and to the shared state at the next `update`."""
        change(self.status)
        self._unshared.append(change)

    async def refresh(self) -> None:
        """Load the shared state, unless it was loaded within the last `FRESH_FOR_S`."""
        if self._fresh_until and self._syncing.locked():
            return  # Another task is already syncing, and this call should not wait for it.
        async with self._syncing:
            if self._host.clock.now() >= self._fresh_until:
                self._adopt(self._circuit(**await self._host.store.shared.get(self._key) or {}))

    async def update(self, change: Callable[[C], T]) -> T:
        """Apply the changes queued by `note`, and then `change`, to the shared state."""
        async with self._syncing:
            noted, self._unshared = self._unshared, []

            def merge(stored: Json) -> tuple[Json, tuple[C, C, T]]:
                before, after = self._circuit(**stored or {}), self._circuit(**stored or {})
                for each in noted:
                    each(after)
                result = change(after)
                return {each.name: getattr(after, each.name) for each in fields(after)}, (before, after, result)

            before, after, result = await self._host.store.shared.update(self._key, merge, KEPT_S)
            self._announce(before, after)
            self._adopt(after)
            return result

    def _adopt(self, shared: C) -> None:
        for change in self._unshared:
            change(shared)
        self.status = shared
        self._fresh_until = self._host.clock.now() + FRESH_FOR_S
