"""A worker in a fleet, where Temporal assigns the runs. Claims, leases and epochs work as for any other worker."""

import asyncio
import contextlib
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from hames.definitions.settings import TemporalSettings
from hames.dispatch.worker import Programs, Worker, WorkerSettings
from hames.extras import needs_extra
from hames.journal.events import Event
from hames.kernel.host import Host
from hames.store.records import RunRecord
from hames.store.tables.outbox import orphans

if TYPE_CHECKING:
    from hames.dispatch.temporal.link import TemporalLink

LOOK_AGAIN_S = 1.0
# Temporal reassigns a dead worker's runs. In case it is down, slow or unaware of them, workers claim them after this.
ORPHAN_WAIT_S = 1.5


class NotHere(Exception):
    """Another worker must advance this run."""


def make_worker(
    host: Host, programs: Programs, settings: WorkerSettings | None, temporal: TemporalSettings | None, folder: Path
) -> Worker:
    return FleetWorker(host, programs, settings, temporal, folder) if temporal else Worker(host, programs, settings)


class FleetWorker(Worker):
    """Joins Temporal in `take_all_runs`. Until then it advances only the runs of its pool that it follows."""

    def __init__(
        self, host: Host, programs: Programs, settings: WorkerSettings | None, temporal: TemporalSettings, folder: Path
    ) -> None:
        self._link: TemporalLink | None = None
        self._temporal = temporal
        self._folder = folder
        self._placed: Counter[str] = Counter()
        self._adopted: dict[str, asyncio.Event] = {}
        super().__init__(host, programs, settings)

    def take_all_runs(self) -> None:
        if self._link is None:
            with needs_extra("temporal", "The Temporal dispatcher"):
                from hames.dispatch.temporal.link import TemporalLink
            self._link = TemporalLink(
                self._host, self._temporal, self._folder, self.advance_placed, self.settings.max_runs
            )
        super().take_all_runs()

    async def drain(self, grace_s: float) -> None:
        await asyncio.gather(super().drain(grace_s), *([self._link.close()] if self._link else []))

    def reserve(self, tenant: str) -> bool:
        return False

    def adopt(self, record: RunRecord, events: list[Event] | None = None) -> None:
        super().adopt(record, events)
        if adopted := self._adopted.get(record.uid):
            adopted.set()

    async def advance_placed(self, uid: str) -> RunRecord | None:
        """Advance a run that Temporal placed here until it ends or parks. Return None if the run was erased.

        Temporal also retries after its own outages, so a run with a live owner is only watched and never taken.
        """
        self._placed[uid] += 1
        adopted = self._adopted.setdefault(uid, asyncio.Event())
        try:
            while True:
                while advancing := self.advancing(uid):
                    await asyncio.wait([advancing])
                adopted.clear()
                run = next(iter(await self._store.runs.by_uids([uid])), None)
                if run is None or not self._is_owned_or_due(run):
                    return run
                if not await self.may_take(run):
                    raise NotHere(f"this worker does not have the code of {run.name}")
                if run.owner is None:
                    self.nudge()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(LOOK_AGAIN_S):
                        await adopted.wait()
        finally:
            self._placed[uid] -= 1
            if not self._placed[uid]:
                del self._placed[uid], self._adopted[uid]

    def _is_owned_or_due(self, run: RunRecord) -> bool:
        return run.owner is not None or (run.wake_at is not None and run.wake_at <= self._host.clock.now())

    async def _due(self, now: float) -> list[RunRecord]:
        if not self.takes_all:
            return [run for run in await super()._due(now) if self.serves(run.name)]
        orphaned = await orphans(self._store, now - ORPHAN_WAIT_S)
        uids = self._placed.keys() | {run.uid for run in orphaned if self.serves(run.name)}
        return await self._due_among(uids, now) if uids else []

    def serves(self, name: str) -> bool:
        return self._temporal.pool_of(name) == self._temporal.pool
