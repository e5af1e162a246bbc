"""A rollout's state and its rules, with no I/O."""

import hashlib
from dataclasses import dataclass, field

from hames.evals import statistics
from hames.journal.values import JsonObject, encode

SHARE_MEMORY_RUNS = 100
TOOL_PREFIX = "tool:"


@dataclass(slots=True)
class Rollout:
    """Stored as JSON, field by field."""

    id: str
    name: str
    kind: str  # workflow, agent or tool
    stable: str
    started_at: float
    canary: str | None = None
    state: str = "held"  # or running, promoted, rolled_back
    share: float = 0.0
    sticky: str = "user"  # or thread, run
    reason: str | None = None
    evidence: list[float] = field(default_factory=lambda: [0.0] * len(statistics.RATIOS))
    seen_share: float = 0.0  # of the latest runs that ended

    @property
    def key(self) -> str:
        """Among a run's versions, where a tool may have the name of a workflow."""
        return TOOL_PREFIX + self.name if self.kind == "tool" else self.name

    @property
    def serves(self) -> str:
        """The version of all runs but the canary's share."""
        return self.canary if self.state == "promoted" and self.canary else self.stable

    def version_for(self, tenant: str, user: str, thread: str | None, run: str) -> str:
        """A larger share keeps all who had the canary on it."""
        if self.state != "running" or self.canary is None:
            return self.serves
        unit = {"user": user, "thread": thread or run, "run": run}[self.sticky]
        place = int.from_bytes(hashlib.sha256(encode([self.id, tenant, unit])).digest()[:8]) / 2**64
        return self.canary if place < self.share else self.stable

    def count(self, on_canary: bool, failed: bool) -> None:
        """Take in a run's end, and roll back if the canary is now significantly worse."""
        if failed:
            # A few busy users can bring the canary more than its share of runs, and so of failures.
            self.evidence = statistics.after_failure(self.evidence, on_canary, max(self.share, self.seen_share))
        self.seen_share += (on_canary - self.seen_share) / SHARE_MEMORY_RUNS
        if statistics.is_worse(self.evidence):
            self.state = "rolled_back"
            self.reason = f"version {self.canary} fails significantly more often than {self.stable}"

    def describe(self) -> JsonObject:
        shown = ("name", "kind", "state", "serves", "share", "sticky", "reason")
        return {name: getattr(self, name) for name in shown}
