"""Budgets that a run shares with its descendants. Each member of the tree records what it has spent and reserved."""

from typing import NamedTuple

from hames.store.drivers.database import Transaction
from hames.store.tables.base import Table

# A member that died during a call cannot give its reservation back.
RESERVATION_LASTS_S = 600.0


class Share(NamedTuple):
    owner: str  # The uid of the run that set the budget.
    budget: str
    member: str


class Budgets(Table):
    async def draw(self, share: Share, spent: float, reserved: float, limit: float, now: float) -> tuple[float, bool]:
        """Record a member's totals. Return what the other members have spent, and whether `reserved` fits the limit."""

        async def work(transaction: Transaction) -> tuple[float, bool]:
            await transaction.execute("SELECT 1 FROM runs WHERE uid = $1 FOR UPDATE", share.owner)
            [(spent_by_others, held_by_others)] = await transaction.execute(
                "SELECT COALESCE(SUM(spent), 0), COALESCE(SUM(CASE WHEN reserved_until > $4 THEN reserved END), 0) "
                "FROM budget_shares WHERE run = $1 AND budget = $2 AND member <> $3",
                *(*share, now),
            )
            fits = spent_by_others + held_by_others + spent + reserved <= limit
            if fits:
                await transaction.execute(
                    "INSERT INTO budget_shares VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT (run, budget, member) "
                    "DO UPDATE SET spent = $4, reserved = $5, reserved_until = $6",
                    *(*share, float(spent), float(reserved), now + RESERVATION_LASTS_S),
                )
            return spent_by_others, fits

        return await self._commits.write(work, patient=True)
