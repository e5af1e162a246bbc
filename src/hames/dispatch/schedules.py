"""Cron schedules. Every long-lived process runs the scheduler, yet each scheduled time starts only one run.

A schedule's state is one shared value: `seen` is the time it was checked up to, and `pending` lists the times still to
start. A time leaves the list only after its run is stored. The time is in the run's id, so no run starts twice.
"""

import logging
from collections.abc import Awaitable, Callable, Iterable
from datetime import UTC, datetime
from itertools import islice, takewhile
from typing import TypeAlias
from zoneinfo import ZoneInfo

from cronsim import CronSim

from hames.definitions.workflow.spec import ScheduleSpec
from hames.errors import Conflict, UsageError
from hames.journal.blobs import only
from hames.journal.values import JsonObject, decode
from hames.kernel.host import Host
from hames.store.records import DEFAULT_TENANT, SCHEDULED_ID_PREFIX, RunRecord
from hames.store.tables.runs import RunFilter

Start: TypeAlias = Callable[[str, ScheduleSpec, str, JsonObject], Awaitable[object]]  # (name, schedule, id, previous)

MISSED_AFTER_S = 60
MAX_PENDING = 1000
# If the clock goes back by more than this, it was wrong before. Waiting for it to catch up would stall the schedule.
MAX_SETBACK_S = 3600
_TTL_S = 10 * 365 * 86400

log = logging.getLogger("hames.schedules")


class Scheduler:
    def __init__(self, host: Host, start: Start) -> None:
        self._clock = host.clock
        self._store = host.store
        self._start = start

    async def fire_due(self, schedules: Iterable[tuple[str, ScheduleSpec]]) -> None:
        for name, schedule in schedules:
            for time in await self._pending(name, schedule):
                if not await self._fire(name, schedule, time):
                    break

    async def _pending(self, name: str, schedule: ScheduleSpec) -> list[float]:
        now, key = self._clock.now(), _key(name, schedule)
        state = await self._store.shared.get(key)
        if state is None or state["seen"] > now + MAX_SETBACK_S or _times(schedule, state["seen"], now, limit=1):
            last = await self._newest(name, schedule)
            is_busy = last is not None and last.ended_at is None
            state = await self._store.shared.update(key, lambda old: (_check(old, schedule, now, is_busy),) * 2, _TTL_S)
        return list(state["pending"])

    async def _fire(self, name: str, schedule: ScheduleSpec, time: float) -> bool:
        """Start the run for this time. Return False if it must wait for the previous run to end."""
        id = f"{SCHEDULED_ID_PREFIX}{name}:{datetime.fromtimestamp(time, UTC):%Y%m%dT%H%M%SZ}"
        last = await self._newest(name, schedule)
        if schedule.overlap != "allow" and last and last.id != id and last.ended_at is None:
            return False
        try:
            await self._start(name, schedule, id, await self._previous_output(name, schedule))
        except Conflict:
            pass  # Another process started the run, with a different previous output.
        except UsageError as error:
            message = f"the scheduled run {id} could not start: {error}"
            log.warning(message)
            self._store.notifications.alert("schedule_failed", "error", name, message)

        def forget(state: JsonObject) -> tuple[JsonObject, None]:
            return state | {"pending": [other for other in state["pending"] if other != time]}, None

        await self._store.shared.update(_key(name, schedule), forget, _TTL_S)
        return True

    async def _newest(self, name: str, schedule: ScheduleSpec, *statuses: str) -> RunRecord | None:
        wanted = RunFilter(DEFAULT_TENANT, statuses, name, schedule.user, id_prefix=SCHEDULED_ID_PREFIX)
        return next(iter(await self._store.runs.newest(wanted, 1)), None)

    async def _previous_output(self, name: str, schedule: ScheduleSpec) -> JsonObject:
        """The last successful run's output in its stored form: under `output`, with the data needed to unmask it."""
        run = await self._newest(name, schedule, "succeeded")
        if not (run and run.summary):
            return {}
        return await self._store.blobs.restore(DEFAULT_TENANT, only(decode(run.summary), "output"))


def _check(state: JsonObject | None, schedule: ScheduleSpec, now: float, is_busy: bool) -> JsonObject:
    """The schedule's state after checking for times up to `now`."""
    if state is None:
        return {"seen": now, "pending": []}
    if state["seen"] > now + MAX_SETBACK_S:
        return state | {"seen": now}
    times = _times(schedule, state["seen"], now, limit=MAX_PENDING if schedule.missed == "all" else 1)
    if schedule.missed == "skip":
        times = [time for time in times if now - time <= MISSED_AFTER_S]
    if schedule.overlap == "skip" and (is_busy or state["pending"]):
        times = []
    return {"seen": max(now, state["seen"]), "pending": (state["pending"] + times)[-MAX_PENDING:]}


def _times(schedule: ScheduleSpec, after: float, until: float, limit: int) -> list[float]:
    """The last `limit` scheduled times in this span, earliest first."""
    end = datetime.fromtimestamp(int(until) + 1, ZoneInfo(schedule.timezone))
    backwards = (time.timestamp() for time in CronSim(schedule.cron, end, reverse=True))
    return sorted(islice(takewhile(lambda time: time > after, backwards), limit))


def _key(name: str, schedule: ScheduleSpec) -> str:
    """A changed schedule gets a new key, so it starts with no missed times."""
    return f"schedule:{name}:{schedule.timezone}:{schedule.cron}"
