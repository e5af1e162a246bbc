"""Limits on a scope: budgets in tokens and dollars, and working time."""

import asyncio
import hashlib
import math
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from typing import NamedTuple

from hames.clock import Clock, Timer
from hames.errors import StepError
from hames.journal import paths
from hames.journal.state import RunState
from hames.journal.values import Usage, encode
from hames.kernel.host import Host
from hames.store.tables.budgets import Share

SHARED_POLL_S = 0.2


class BudgetExceeded(StepError):
    code = "budget_exceeded"


class Ledger(NamedTuple):
    host: Host
    share: Share


class Allowance:
    """One limit, such as a run's tokens."""

    def __init__(self, unit: str, limit: float, spent: Iterable[Usage], scope: str) -> None:
        self.unit = unit
        self.limit = limit
        self.scope = scope
        self.spent = sum(self.measure(usage) for usage in spent)
        self.reserved = 0.0
        self.reservations = 0
        self.released = asyncio.Event()
        self.ledger: Ledger | None = None  # It is set if child runs share the limit.
        self._spent_by_others = 0.0

    async def draw(self, *, may_refuse: bool) -> bool:
        """Tell the ledger what this run has spent and reserved, and add what the others have spent to `spent`."""
        assert self.ledger
        host, limit = self.ledger.host, self.limit if may_refuse else math.inf
        own = self.spent - self._spent_by_others
        others, fits = await host.store.budgets.draw(self.ledger.share, own, self.reserved, limit, host.clock.now())
        self.spent += others - self._spent_by_others
        self._spent_by_others = others
        return fits

    def measure(self, usage: Usage) -> float:
        return usage.tokens if self.unit == "tokens" else usage.usd or 0.0


class Budget:
    """The allowances of a scope and of all its enclosing scopes."""

    def __init__(self, allowances: tuple[Allowance, ...] = ()) -> None:
        self.allowances = allowances

    def left(self, unit: str) -> float:
        """The unspent amount in "tokens" or "usd". It is infinite if that unit has no limit."""
        return min((each.limit - each.spent for each in self.allowances if each.unit == unit), default=math.inf)

    def charge(self, usage: Usage) -> None:
        for allowance in self.allowances:
            allowance.spent += allowance.measure(usage)

    @asynccontextmanager
    async def reserve(self, most: Usage) -> AsyncIterator[None]:
        """Reserve `most` for the block, waiting for room if needed. The block must charge the real usage."""
        while True:
            while full := self._allowance_without_room(most):
                full.released.clear()
                await full.released.wait()
            self._hold(most, 1)
            try:
                if not (refusing := await self._draw(may_refuse=True)):
                    yield
                    return
            finally:
                self._hold(most, -1)
                for allowance in self.allowances:
                    allowance.released.set()
                await self._draw(may_refuse=False)
            if not self._allowance_without_room(most):  # Only the reservations of other runs are in the way.
                await refusing.host.clock.sleep(SHARED_POLL_S * refusing.host.random.uniform(0.5, 1.5))

    async def _draw(self, *, may_refuse: bool) -> Ledger | None:
        """Update each shared allowance, and return the ledger of the first that has no room."""
        for allowance in self.allowances:
            if allowance.ledger and not await allowance.draw(may_refuse=may_refuse):
                return allowance.ledger
        return None

    def _allowance_without_room(self, most: Usage) -> Allowance | None:
        for each in self.allowances:
            if each.spent + each.measure(most) > each.limit:
                raise BudgetExceeded(
                    f"the budget of {each.limit:g} {each.unit} has {each.limit - each.spent:g} left, "
                    f"and the next call may need {each.measure(most):g}",
                    details={"unit": each.unit, "scope": each.scope},
                )
        held = (each for each in self.allowances if each.reservations)
        return next((each for each in held if each.spent + each.reserved + each.measure(most) > each.limit), None)

    def _hold(self, most: Usage, sign: int) -> None:
        for allowance in self.allowances:
            allowance.reservations += sign
            allowance.reserved += sign * allowance.measure(most)


class Deadline:
    """A limit on working time. Its clock runs only while at least one step is in flight."""

    def __init__(self, clock: Clock, left_s: float) -> None:
        self.expired = False
        self.on_expiry: Callable[[], None] | None = None
        self._clock = clock
        self._left_s = left_s
        self._in_flight = 0
        self._since = 0.0
        self._timer: Timer | None = None

    def step_started(self) -> None:
        self._in_flight += 1
        if self._in_flight == 1:
            self._since = self._clock.now()
            self._timer = self._clock.call_later(self._left_s, self._expire)

    def step_ended(self) -> None:
        self._in_flight -= 1
        if self._in_flight == 0 and self._timer:
            self._timer.cancel()
            self._left_s -= self._clock.now() - self._since
            if self._left_s < 0:
                self._expire()

    def _expire(self) -> None:
        self.expired = True
        if self.on_expiry:
            self.on_expiry()


def share_of_own(allowance: Allowance, run_uid: str, generation: int) -> Share:
    name = f"{generation}:{allowance.unit}:{allowance.limit}:{allowance.scope}"
    return Share(run_uid, hashlib.sha256(encode(name)).hexdigest()[:32], run_uid)


def inherited_budget(host: Host, run_uid: str, state: RunState) -> Budget:
    """The budgets of its ancestors that a run draws on."""
    allowances = []
    for given in state.started.data.get("budgets", ()):
        allowances.append(Allowance(given["unit"], given["limit"], (usage for _, usage in state.charges), ":parent"))
        allowances[-1].ledger = Ledger(host, Share(given["owner"], given["name"], run_uid))
    return Budget(tuple(allowances))


def worked_s(state: RunState, scope: str) -> float:
    """For how long at least one recorded step of this scope was in flight, since it was last retried."""
    retried = [state.retries[path][-1].seq for path in ("", *paths.ancestors(scope), scope) if path in state.retries]
    since_seq = max(retried, default=0)
    spans = sorted(
        (event.at - event.data["took"], event.at)
        for path, event in state.outcomes.items()
        if "took" in event.data and event.seq > since_seq and paths.is_inside(path, scope)
    )
    total, covered_until = 0.0, 0.0
    for start, end in spans:
        total += max(0.0, end - max(start, covered_until))
        covered_until = max(covered_until, end)
    return total
