import asyncio
from unittest.mock import AsyncMock

import pytest

from hames.errors import Conflict, UsageError, WaitTimeout
from hames.runs.following import follow_until
from support.rig import call


async def test_signals_queue_in_order_and_are_used_once(rig):
    async def program(scope):
        await scope.wait_for_signal("start", "start")
        return [await scope.wait_for_signal("item", "item") for _ in range(3)]

    run = await rig.run(program)
    for item in (1, 2):
        await rig.signal(run, "item", item)
    assert (await rig.signal(run, "start"))["status"] == "waiting"
    assert (await rig.signal(run, "item", 3))["output"] == [1, 2, 3]
    with pytest.raises(Conflict, match="already ended"):
        await rig.signal(run, "item", 4)


async def test_a_run_past_its_signals_can_still_be_cancelled(rig, monkeypatch):
    monkeypatch.setattr("hames.store.tables.inbox.MAX_SIGNALS", 2)
    run = await rig.run(timed_wait)
    await rig.signal(run, "other"), await rig.signal(run, "other")
    with pytest.raises(Conflict, match="has had 2 signals"):
        await rig.signal(run, "other")
    assert (await rig.cancel(run))["status"] == "cancelled"


async def test_a_signal_that_does_not_fit_is_refused_and_the_wait_goes_on(rig):
    async def program(scope):
        await scope.wait_for_signal("start", "start")
        return await scope.wait_for_signal("count", "count", schema={"type": "integer"})

    run = await rig.run(program)
    await rig.signal(run, "count", "early and wrong")
    await rig.signal(run, "start")
    with pytest.raises(UsageError, match="does not fit"):
        await rig.signal(run, "count", "wrong")
    assert (await rig.signal(run, "count", 3))["output"] == 3
    assert len(await rig.events(run, "mail.refused")) == 1


async def timed_wait(scope):
    try:
        return await scope.wait_for_signal("papers", "papers", timeout_s=3600)
    except WaitTimeout:
        return "too late"


async def test_a_wait_times_out_by_the_wall_clock(rig):
    run = await rig.run(timed_wait)
    rig.clock.advance("2h")
    assert (await rig.settle(run))["output"] == "too late"


async def test_a_signal_sent_in_time_wins_although_no_worker_saw_it_in_time(rig):
    run = await rig.run(timed_wait)
    await rig.runs.signal((await rig.record(run)).id, "papers", "in time")
    rig.clock.advance("2h")
    assert (await rig.settle(run))["output"] == "in time"


async def test_answers_in_reverse_order_each_reach_their_own_wait(rig):
    def ask(name):
        return lambda scope: scope.wait_for_approval(name, {"who": name})

    run = await rig.run(lambda scope: scope.gather([ask("a"), ask("b")]))
    first, second = run["waits"]
    with pytest.raises(Conflict, match="several open approvals"):
        await rig.approve(run)
    await rig.approve(run, second["id"], approved=False)
    run = await rig.approve(run, first["id"])
    assert [(answer["approved"], answer["by"]) for answer in run["output"]] == [(True, "local"), (False, "local")]


async def test_a_late_copy_of_the_first_approval_is_refused_during_the_second(rig, monkeypatch):
    async def program(scope):
        for amount in (1, 1000):
            await scope.wait_for_approval("pay", {"amount": amount})

    run = await rig.run(program)
    first, stale = run["waits"][0]["id"], await rig.record(run)
    await rig.approve(run, first)
    with pytest.raises(Conflict, match="no open approval"):
        await rig.approve(run, first)
    with monkeypatch.context() as racing, pytest.raises(Conflict, match="already been answered"):
        racing.setattr(rig.store.runs, "get", AsyncMock(return_value=stale))  # It read the run before the answer.
        await rig.runs.approve(stale.id, first, True)
    assert (await rig.settle(run))["waits"][0]["args"] == {"amount": 1000}


async def test_a_signal_reaches_a_run_that_is_busy_on_another_branch(rig):
    heard = asyncio.Event()

    async def listen(scope):
        await scope.wait_for_signal("go", "go")
        heard.set()

    record = await rig.start(lambda scope: scope.gather([listen, lambda each: each.step("busy", call(heard.wait))]))
    await follow_until(rig, record, lambda stored: stored.summary is not None)
    assert (await rig.signal(record.id, "go"))["status"] == "succeeded"


async def test_parking_lets_no_finally_or_except_take_a_step(rig):
    calls = []

    async def program(scope):
        try:
            await scope.sleep("nap", 3600)
        except Exception:
            calls.append("swallowed")
        finally:
            await scope.step("cleanup", call(lambda: calls.append("cleanup"), effect="once"))

    run = await rig.run(program)
    assert (run["status"], run["waits"][0]["kind"], calls) == ("waiting", "timer", [])
    rig.clock.advance("1h")
    assert ((await rig.settle(run))["status"], calls) == ("succeeded", ["cleanup"])


async def test_a_cancelled_run_can_be_retried_and_asks_again(rig):
    run = await rig.cancel(await rig.run(timed_wait))
    assert (run["status"], run["waits"], run["tasks"]) == ("cancelled", [], {"papers": "cancelled"})
    assert (await rig.retry(run))["status"] == "waiting"
    assert (await rig.signal(run, "papers", 1))["output"] == 1


async def test_turns_of_a_thread_never_interleave(rig):
    log = []

    async def turn(scope):
        number = scope.run.request["params"]["number"]
        await scope.step("begin", call(lambda: log.append(f"begin {number}")))
        await scope.wait_for_signal("go", "go")
        await scope.step("end", call(lambda: log.append(f"end {number}")))

    turns = [await rig.start(turn, name="turn", params={"number": number}, thread="t") for number in range(3)]
    await rig.runs.signal(turns[2].id, "go", None)
    assert (await rig.cancel(turns[1].id))["status"] == "cancelled"
    await rig.signal(turns[0].id, "go")
    await rig.settle(turns[2].id)
    assert log == ["begin 0", "end 0", "begin 2", "end 2"]
    with pytest.raises(Conflict, match="later turn"):
        await rig.retry(turns[1].id)
