"""A project's rollouts in its store: which version a new run gets, and what became of the runs."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from typing import NamedTuple

from hames.clock import iso_time
from hames.errors import Conflict, NotFound
from hames.evals import statistics
from hames.evals.canary import Rollout
from hames.journal import blobs
from hames.journal.events import Event, Kind
from hames.journal.state import RunState
from hames.journal.values import JsonObject, decode, encode
from hames.kernel.host import Host
from hames.store.database import Transaction
from hames.store.records import RunRecord
from hames.tools.chores import Chores

FRESH_FOR_S = 1.0
CLOSE_GRACE_S = 5

log = logging.getLogger("hames.rollouts")


class _Ending(NamedTuple):
    """A row of `rollout_runs`."""

    rollout: str
    run: str
    tenant: str
    version: str
    failed: bool
    tokens: int
    usd: float | None
    took_s: float


class Rollouts:
    """They belong to the project and to no tenant, as definitions do."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._store = host.store
        self._chores = Chores(log, "count a run for its rollout")
        self._known: list[Rollout] = []
        self._fresh_until = 0.0
        host.observers.append(self._observe)

    async def close(self) -> None:
        await self._chores.finish(CLOSE_GRACE_S)

    async def current(self) -> list[Rollout]:
        """Another process's change shows within a second."""
        if self._host.clock.now() >= self._fresh_until:
            self._known = await self._read()
            self._fresh_until = self._host.clock.now() + FRESH_FOR_S
        return self._known

    async def begin(self, new: Rollout) -> None:
        async def work(transaction: Transaction) -> None:
            if old := await _locked(transaction, new.name):
                if old.state == "running" and old.id != new.id:
                    raise Conflict(f"{new.name} has a rollout under way; promote it or roll it back first")
                if old.key != new.key:
                    raise Conflict(f"the {old.kind} {new.name} has a rollout; release it first")
                await transaction.execute("DELETE FROM rollout_runs WHERE rollout = $1", old.id)
            await _save(transaction, new)

        await self._store.commits.write(work)
        self._fresh_until = 0

    async def change(self, name: str, change: Callable[[Rollout], None]) -> None:
        async def work(transaction: Transaction) -> None:
            rollout = await _required(transaction, name)
            change(rollout)
            await _save(transaction, rollout)

        await self._store.commits.write(work)
        self._fresh_until = 0

    async def release(self, name: str) -> None:
        async def work(transaction: Transaction) -> None:
            rollout = await _required(transaction, name)
            await transaction.execute("DELETE FROM rollout_runs WHERE rollout = $1", rollout.id)
            await transaction.execute("DELETE FROM rollouts WHERE name = $1", name)

        await self._store.commits.write(work)
        self._fresh_until = 0

    async def report(self, tenant: str | None = None) -> list[JsonObject]:
        """With the figures of one tenant's runs, or of all."""
        return [
            rollout.describe()
            | {"started_at": iso_time(rollout.started_at)}
            | {"stable": await self._figures(rollout, rollout.stable, tenant)}
            | {"canary": rollout.canary and await self._figures(rollout, rollout.canary, tenant)}
            for rollout in await self._read()
        ]

    async def _read(self) -> list[Rollout]:
        rows = await self._store.database.read("SELECT state FROM rollouts ORDER BY name")
        return [Rollout(**decode(state)) for (state,) in rows]

    async def _figures(self, rollout: Rollout, version: str, tenant: str | None) -> JsonObject:
        [(runs, failed, *means)] = await self._store.database.scan(
            "SELECT COUNT(*), COUNT(*) FILTER (WHERE failed), AVG(tokens), AVG(usd), AVG(took_s) FROM rollout_runs "
            "WHERE rollout = $1 AND version = $2 AND tenant = COALESCE($3, tenant)",
            *(rollout.id, version, tenant),
        )
        rate = failed / runs if runs else None
        figures = {"version": version, "runs": runs, "failed": failed, "failure_rate": rate}
        figures["interval"] = list(statistics.interval(rate or 0, runs))
        averages = (None if mean is None else float(mean) for mean in means)
        return figures | dict(zip(("tokens", "usd", "mean_s"), averages, strict=True))

    def _observe(self, run: RunRecord, events: list[Event]) -> None:
        if events[-1].kind == Kind.RUN_ENDED and events[-1].data["status"] != "cancelled":
            is_stale = self._host.clock.now() >= self._fresh_until
            if is_stale or any(rollout.state == "running" for rollout in self._known):
                self._chores.start(self._count(run, events[-1].seq))

    async def _count(self, run: RunRecord, last_seq: int) -> None:
        running = [rollout for rollout in await self.current() if rollout.state == "running"]
        events = await self._store.journals.read(run.uid, limit=last_seq + 1) if running else []
        for rollout in running:
            started = events[0].data
            if rollout.id in started.get("rollouts", ()):
                state = RunState(events)
                if (failed := await self._has_failed(rollout, run, state, events)) is not None:
                    version, usage = started["versions"][rollout.key], state.usage
                    took_s = events[-1].at - run.created_at
                    ending = _Ending(rollout.id, run.uid, run.tenant, version, failed, usage.tokens, usage.usd, took_s)
                    await self._add(rollout.name, ending)

    async def _has_failed(self, rollout: Rollout, run: RunRecord, state: RunState, events: list[Event]) -> bool | None:
        """None if the run never used it. A tool's failure counts even where the run got over it."""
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

    async def _add(self, name: str, ending: _Ending) -> None:
        async def work(transaction: Transaction) -> Rollout | None:
            rollout = await _locked(transaction, name)
            if rollout is None or rollout.id != ending.rollout or rollout.state != "running":
                return None
            # A run that is retried counts once, with its first ending.
            added = await transaction.execute(
                "INSERT INTO rollout_runs VALUES ($1, $2, $3, $4, $5, $6, $7, $8) ON CONFLICT DO NOTHING "
                "RETURNING version, failed",
                *ending,
            )
            for version, failed in added:
                rollout.count(version == rollout.canary, bool(failed))
            await _save(transaction, rollout)
            return rollout

        if (rollout := await self._store.commits.write(work, patient=True)) and rollout.state == "rolled_back":
            self._fresh_until = 0
            message = f"{rollout.name} was rolled back: {rollout.reason}"
            log.warning("%s", message)
            self._store.hints.alert("canary_rolled_back", "critical", name, message)


def assignment(chosen: list[tuple[Rollout, str]]) -> JsonObject:
    """What a run's start records: its versions, and the rollouts that will count its end."""
    counted = [rollout.id for rollout, _ in chosen if rollout.state == "running"]
    return {"versions": {rollout.key: version for rollout, version in chosen}, "rollouts": counted} if chosen else {}


async def _locked(transaction: Transaction, name: str) -> Rollout | None:
    rows = await transaction.execute("SELECT state FROM rollouts WHERE name = $1 FOR UPDATE", name)
    return Rollout(**decode(rows[0][0])) if rows else None


async def _required(transaction: Transaction, name: str) -> Rollout:
    if rollout := await _locked(transaction, name):
        return rollout
    raise NotFound(f"there is no rollout of {name!r}")


async def _save(transaction: Transaction, rollout: Rollout) -> None:
    await transaction.execute(
        "INSERT INTO rollouts VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET state = excluded.state",
        *(rollout.name, encode(asdict(rollout))),
    )
