"""Canary rollouts. `Rollout` holds the rules, with no I/O. `Rollouts` stores them and counts the runs that end."""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, field

from hames.background import BackgroundTasks
from hames.clock import iso_time
from hames.errors import Conflict, NotFound
from hames.evals import statistics
from hames.evals.costs import usage_below
from hames.journal import blobs
from hames.journal.events import Event, Kind
from hames.journal.state import RunState
from hames.journal.values import JsonObject, encode
from hames.kernel.host import Host
from hames.store.records import RunRecord
from hames.store.tables.rollouts import CountedRun

SHARE_MEMORY_RUNS = 100
MAX_CHANGES = 50
TOOL_PREFIX = "tool:"
FRESH_FOR_S = 1.0
CLOSE_GRACE_S = 5

log = logging.getLogger("hames.rollouts")


@dataclass(slots=True)
class Rollout:
    """It is stored as JSON, so its field names are part of the stored format."""

    id: str
    name: str
    kind: str  # workflow, agent or tool
    stable: str
    started_at: float
    canary: str | None = None
    state: str = "held"  # held, running, promoted or rolled_back
    share: float = 0.0
    sticky: str = "user"  # user, thread or run
    reason: str | None = None
    evidence: list[float] = field(default_factory=lambda: [0.0] * len(statistics.RATIOS))
    seen_share: float = 0.0  # The canary's share of the runs that ended recently.
    history: list[JsonObject] = field(default_factory=list)  # Each change is {at, state, share, reason}, oldest first.

    @property
    def key(self) -> str:
        """The key in a run's `versions`. A tool's key has a prefix, because it may share its name with a workflow."""
        return TOOL_PREFIX + self.name if self.kind == "tool" else self.name

    @property
    def serves(self) -> str:
        """The version for every run outside the canary's share."""
        return self.canary if self.state == "promoted" and self.canary else self.stable

    @property
    def canary_share(self) -> float:
        """The share of new runs that is due the canary now. `share` is the one that was set while it ran."""
        return {"running": self.share, "promoted": 1.0}.get(self.state, 0.0)

    def note_change(self, now: float) -> None:
        """Add the state to the history, unless it is the last one there."""
        change = {"at": now, "state": self.state, "share": self.canary_share, "reason": self.reason}
        if not self.history or self.history[-1] != change | {"at": self.history[-1]["at"]}:
            self.history = [*self.history[1 - MAX_CHANGES :], change]

    def version_for(self, tenant: str, user: str, thread: str | None, run: str) -> str:
        """Choose a version by a stable hash, so that raising the share never moves anyone off the canary."""
        if self.state != "running" or self.canary is None:
            return self.serves
        unit = {"user": user, "thread": thread or run, "run": run}[self.sticky]
        place = int.from_bytes(hashlib.sha256(encode([self.id, tenant, unit])).digest()[:8]) / 2**64
        return self.canary if place < self.share else self.stable

    def count(self, on_canary: bool, failed: bool) -> None:
        """Count a run that ended, and roll back if the canary is now significantly worse."""
        if failed:
            # A few busy users can bring the canary more than its share of runs, and so of failures.
            self.evidence = statistics.after_failure(self.evidence, on_canary, max(self.share, self.seen_share))
        self.seen_share += (on_canary - self.seen_share) / SHARE_MEMORY_RUNS
        if statistics.is_worse(self.evidence):
            self.state = "rolled_back"
            self.reason = f"version {self.canary} fails significantly more often than {self.stable}"

    def describe(self) -> JsonObject:
        shown = {name: getattr(self, name) for name in ("name", "kind", "state", "serves", "sticky", "reason")}
        history = [change | {"at": iso_time(change["at"])} for change in self.history]
        times = {"started_at": iso_time(self.started_at), "changed_at": history[-1]["at"] if history else None}
        return shown | times | {"share": self.canary_share, "history": history}


class Rollouts:
    """The stored rollouts. Like definitions, they belong to the project and not to a tenant."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._store = host.store
        self._background = BackgroundTasks(log, "count a run for its rollout")
        self._known: list[Rollout] = []
        self._fresh_until = 0.0
        host.observers.append(self._observe)

    async def close(self) -> None:
        await self._background.finish(CLOSE_GRACE_S)

    async def current(self) -> list[Rollout]:
        """The rollouts are cached, so a change by another process can take a second to show."""
        if self._host.clock.now() >= self._fresh_until:
            self._known = await self._read()
            self._fresh_until = self._host.clock.now() + FRESH_FOR_S
        return self._known

    async def begin(self, new: Rollout) -> None:
        def replace_old(stored: JsonObject | None) -> JsonObject:
            old = Rollout(**stored) if stored else new
            if old.state == "running" and old.id != new.id:
                raise Conflict(f"{new.name} has a rollout under way; promote it or roll it back first")
            if old.key != new.key:
                raise Conflict(f"the {old.kind} {new.name} has a rollout; release it first")
            return asdict(new)

        new.note_change(new.started_at)
        await self._store.rollouts.update(new.name, replace_old)
        self._fresh_until = 0

    async def change(self, name: str, change: Callable[[Rollout], None] | None) -> None:
        """Apply `change` to the stored rollout, or remove the rollout if `change` is None."""

        def changed(stored: JsonObject | None) -> JsonObject | None:
            if stored is None:
                raise NotFound(f"there is no rollout of {name!r}")
            if change is None:
                return None
            change(rollout := Rollout(**stored))
            rollout.note_change(self._host.clock.now())
            return asdict(rollout)

        await self._store.rollouts.update(name, changed)
        self._fresh_until = 0

    async def release(self, name: str) -> None:
        await self.change(name, None)

    async def report(self, tenant: str | None = None) -> list[JsonObject]:
        """Describe each rollout, with figures for one tenant's runs or, if `tenant` is None, for all runs."""
        return [
            rollout.describe()
            | {"stable": await self._figures(rollout, rollout.stable, tenant)}
            | {"canary": rollout.canary and await self._figures(rollout, rollout.canary, tenant)}
            for rollout in await self._read()
        ]

    async def _read(self) -> list[Rollout]:
        return [Rollout(**state) for state in await self._store.rollouts.all()]

    async def _figures(self, rollout: Rollout, version: str, tenant: str | None) -> JsonObject:
        totals = await self._store.rollouts.totals(rollout.id, version, tenant)
        rate = totals.failed / totals.runs if totals.runs else None
        interval = list(statistics.interval(rate or 0, totals.runs))
        return {"version": version, **totals._asdict(), "failure_rate": rate, "interval": interval}

    def _observe(self, run: RunRecord, events: list[Event]) -> None:
        if events[-1].kind == Kind.RUN_ENDED and events[-1].data["status"] != "cancelled":
            is_stale = self._host.clock.now() >= self._fresh_until
            if is_stale or any(rollout.state == "running" for rollout in self._known):
                self._background.start(self._count(run, events[-1].seq))

    async def _count(self, run: RunRecord, last_seq: int) -> None:
        running = [rollout for rollout in await self.current() if rollout.state == "running"]
        events = await self._store.journals.read(run.uid, limit=last_seq + 1) if running else []
        for rollout in running:
            started = events[0].data
            if rollout.id not in started.get("rollouts", ()):
                continue
            state = RunState(events)
            if (failed := await self._has_failed(rollout, run, state, events)) is not None:
                version, usage = started["versions"][rollout.key], state.usage + await usage_below(self._store, run)
                took_s = events[-1].at - run.created_at
                ending = CountedRun(rollout.id, run.uid, run.tenant, version, failed, usage.tokens, usage.usd, took_s)
                await self._add(rollout.name, ending)

    async def _has_failed(self, rollout: Rollout, run: RunRecord, state: RunState, events: list[Event]) -> bool | None:
        """Return None if the run never used the rollout's target. A tool's failure counts even if the run recovered."""
        if rollout.kind != "tool":
            notes = (event.data for event in events if event.kind == Kind.NOTE and event.data["type"] == "version")
            was_used = run.name == rollout.name or any(note["name"] == rollout.name for note in notes)
            return state.status == "failed" if was_used else None
        outcomes = []
        for path, asked in state.requests.items():
            if asked.data["type"] == "tool" and path in state.outcomes:
                request = (await self._store.blobs.restore(run.tenant, blobs.only(asked.data, "request")))["request"]
                outcomes += [state.outcomes[path].data] if request["tool"] == rollout.name else []
        return (state.status == "failed" or any("error" in outcome for outcome in outcomes)) if outcomes else None

    async def _add(self, name: str, run: CountedRun) -> None:
        def counted(stored: JsonObject) -> JsonObject:
            rollout = Rollout(**stored)
            rollout.count(run.version == rollout.canary, run.failed)
            if rollout.state != "running":
                rollout.note_change(self._host.clock.now())
            return asdict(rollout)

        if (state := await self._store.rollouts.count(name, run, counted)) and state["state"] == "rolled_back":
            self._fresh_until = 0
            message = f"{name} was rolled back: {state['reason']}"
            log.warning("%s", message)
            self._store.notifications.alert("canary_rolled_back", "critical", name, message)


def assignment(chosen: list[tuple[Rollout, str]]) -> JsonObject:
    """The fields for a run's start event: the chosen versions, and the rollouts that will count the run's outcome."""
    counted = [rollout.id for rollout, _ in chosen if rollout.state == "running"]
    return {"versions": {rollout.key: version for rollout, version in chosen}, "rollouts": counted} if chosen else {}
