import asyncio
from datetime import datetime

import pytest

from hames.definitions.workflow.spec import ScheduleSpec
from hames.dispatch.schedules import Scheduler
from hames.errors import UsageError
from hames.runs.caller import Caller
from hames.runs.starting import NewRun, create_run
from hames.store.tables.runs import RunFilter
from hames.testing import MovableClock
from support.rig import Rig


class SetClock(MovableClock):
    """Stands still, and can be set back."""

    def __init__(self, time):
        super().__init__()
        self.set(time)

    def set(self, time):
        self._now = datetime.fromisoformat(time).timestamp()

    def now(self):
        return self._now

    def advance(self, seconds):
        self._now += seconds


async def count(scope):
    return (scope.run.facts()["previous"] or 0) + 1


async def wait_for_go(scope):
    await scope.wait_for_signal("go", "go")


async def tick(rig, schedule, body=count):
    """One look at the schedule by a process that has just started. Gives the times of all its runs so far."""

    async def start(name, schedule, id, previous):
        rig.bodies[name] = body
        new = NewRun(name, "python", "", {"params": {}, "previous": previous.get("output")}, Caller(schedule.user), id)
        await create_run(rig, new)
        await rig.settle(id)

    await Scheduler(rig.host, start).fire_due([("job", schedule)])
    return sorted(run.id.removeprefix("schedule:job:") for run in await rig.store.runs.newest(RunFilter("default"), 99))


@pytest.fixture
async def rig(tmp_path):
    async with Rig(tmp_path, clock=SetClock("2027-01-01T00:30:00Z")) as opened:
        yield opened


async def test_each_time_fires_once_across_processes_and_sees_the_output_before_it(rig, tmp_path):
    hourly = ScheduleSpec(cron="0 * * * *")
    async with Rig(tmp_path, clock=rig.clock) as second, Rig(tmp_path, clock=rig.clock) as third:
        for _ in range(4):
            await asyncio.gather(*(tick(process, hourly) for process in (rig, second, third)))
            rig.clock.advance(3600)
    rig.clock.advance(-3600)
    assert await tick(rig, hourly) == ["20270101T010000Z", "20270101T020000Z", "20270101T030000Z"]
    assert (await rig.settle("schedule:job:20270101T030000Z"))["output"] == 3


@pytest.mark.parametrize(("missed", "hours"), [("skip", []), ("once", ["03"]), ("all", ["01", "02", "03"])])
async def test_times_that_passed_with_no_server_up(rig, missed, hours):
    hourly = ScheduleSpec(cron="0 * * * *", missed=missed)
    await tick(rig, hourly)
    rig.clock.advance(3 * 3600)
    await rig.restart()
    assert [time[9:11] for time in await tick(rig, hourly)] == hours


@pytest.mark.parametrize(("overlap", "while_busy", "after"), [("skip", 1, 1), ("queue", 1, 2), ("allow", 3, 3)])
async def test_times_that_come_while_the_last_run_goes_on(rig, overlap, while_busy, after):
    hourly = ScheduleSpec(cron="0 * * * *", overlap=overlap)
    await tick(rig, hourly)
    for _ in range(3):
        rig.clock.advance(3600)
        fired = await tick(rig, hourly, wait_for_go)
    assert len(fired) == while_busy
    await rig.signal("schedule:job:20270101T010000Z", "go")
    assert len(await tick(rig, hourly, wait_for_go)) == after


async def test_a_crash_after_the_start_does_not_fire_it_again(rig):
    hourly = ScheduleSpec(cron="0 * * * *")
    await tick(rig, hourly)
    rig.clock.advance(3600)

    async def start_and_die(name, schedule, id, previous):
        await rig.run(count, name=name, id=id, caller=Caller(schedule.user))
        raise SystemError

    with pytest.raises(SystemError):
        await Scheduler(rig.host, start_and_die).fire_due([("job", hourly)])
    assert await tick(rig, hourly) == ["20270101T010000Z"]


@pytest.mark.parametrize("setback_s", [600, 3 * 3600])
async def test_a_clock_that_is_set_back_repeats_nothing(rig, setback_s):
    hourly = ScheduleSpec(cron="0 * * * *")
    for _ in range(5 * 6 + 4):
        await tick(rig, hourly)
        rig.clock.advance(600)
    fired = await tick(rig, hourly)
    rig.clock.advance(-setback_s - 600)
    for _ in range(setback_s // 600 + 2):
        assert await tick(rig, hourly) == fired
        rig.clock.advance(600)


async def test_a_clock_that_was_a_year_ahead_does_not_silence_the_schedule(rig):
    hourly = ScheduleSpec(cron="0 * * * *")
    for time in ("2028-01-01T00:30:00Z", "2027-01-01T00:30:00Z", "2027-01-01T01:00:00Z"):
        rig.clock.set(time)
        fired = await tick(rig, hourly)
    assert fired == ["20270101T010000Z"]


@pytest.mark.parametrize(
    ("evening", "fired"), [("2026-10-24T22:00:00Z", "20261025T003000Z"), ("2027-03-27T22:00:00Z", "20270328T010000Z")]
)
async def test_a_time_that_summer_time_repeats_or_leaves_out_fires_once(rig, evening, fired):
    nightly = ScheduleSpec(cron="30 2 * * *", timezone="Europe/Berlin")
    rig.clock.set(evening)
    for _ in range(36):
        times = await tick(rig, nightly)
        rig.clock.advance(600)
    assert times == [fired]


async def test_a_run_that_cannot_start_raises_one_alert(rig):
    hourly, alerts = ScheduleSpec(cron="0 * * * *"), []

    async def refuse(*_):
        raise UsageError("url is required")

    with rig.store.notifications.listen("alert", alerts.append):
        for seconds in (3600, 1, 1):
            await Scheduler(rig.host, refuse).fire_due([("job", hourly)])
            rig.clock.advance(seconds)
    assert [(alert["subject"], "url is required" in alert["message"]) for alert in alerts] == [("job", True)]
