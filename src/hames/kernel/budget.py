"""Budgets in tokens and dollars. An attempt reserves its most before it starts, so no race can overspend."""

import asyncio
import math
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from hames.errors import StepError
from hames.journal.usage import Usage


class BudgetExceeded(StepError):
    code = "budget_exceeded"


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

    def measure(self, usage: Usage) -> float:
        return usage.tokens if self.unit == "tokens" else usage.usd or 0.0


class Budget:
    """The allowances of a scope and of all scopes around it."""

    def __init__(self, allowances: tuple[Allowance, ...] = ()) -> None:
        self.allowances = allowances

    def left(self, unit: str) -> float:
        """What is unspent, in "tokens" or "usd"; infinite with no such limit."""
        return min((each.limit - each.spent for each in self.allowances if each.unit == unit), default=math.inf)

    def charge(self, usage: Usage) -> None:
        for allowance in self.allowances:
            allowance.spent += allowance.measure(usage)

    @asynccontextmanager
    async def reserve(self, most: Usage) -> AsyncIterator[None]:
        """Hold `most` while the block runs; charge the real usage inside it. Waits while other holds are in the way."""
        while crowded := self._crowded(most):
            crowded.released.clear()
            await crowded.released.wait()
        self._hold(most, 1)
        try:
            yield
        finally:
            self._hold(most, -1)
            for allowance in self.allowances:
                allowance.released.set()

    def _crowded(self, most: Usage) -> Allowance | None:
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
