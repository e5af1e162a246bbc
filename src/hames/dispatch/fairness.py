"""Which due runs a worker takes when it has no room for all."""

from collections import Counter
from collections.abc import Iterable, Mapping

from hames.store.records import RunRecord


def in_fair_order(due: Iterable[RunRecord], busy: Mapping[str, int]) -> list[RunRecord]:
    """The tenant with the fewest runs under way comes first, and within a tenant the run that has waited longest."""
    under_way = Counter(busy)
    ranked = []
    for run in sorted(due, key=lambda run: run.wake_at or 0.0):
        ranked.append((under_way[run.tenant], run))
        under_way[run.tenant] += 1
    return [run for _, run in sorted(ranked, key=lambda entry: entry[0])]


class Slots:
    """A worker's room for runs. A run takes a slot before it is created or claimed, and keeps it until released."""

    def __init__(self) -> None:
        self.by_tenant: Counter[str] = Counter()
        self.total = 0

    def take(self, tenant: str) -> None:
        self.by_tenant[tenant] += 1
        self.total += 1

    def free(self, tenant: str) -> None:
        self.by_tenant[tenant] -= 1
        self.total -= 1
        if not self.by_tenant[tenant]:
            del self.by_tenant[tenant]
