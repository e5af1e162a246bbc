import asyncio

import pytest

import hames


@hames.workflow
async def either(ctx):
    await ctx.wait("begin")
    first = await ctx.race(a=ctx.wait("a"), b=ctx.wait("b"), late=ctx.sleep("1h"))
    await ctx.wait("next")
    return first, await ctx.race(a=ctx.wait("a"), b=ctx.wait("b"))


@pytest.mark.parametrize("is_racing", [True, False])
async def test_the_winner_stays_and_the_losers_signal_stays_queued(project, is_racing):
    project.objects.append(either)
    run, runs = await project.run("either"), await project.runs()
    if is_racing:
        await project.signal(run, "begin")
    for name, data in (("a", 1), ("b", "x" * 5000), *[("begin", None)] * (not is_racing)):
        await runs.signal(run["id"], name, data)
    assert [wait["signal"] for wait in (await project.settle(run))["waits"]] == ["next"]
    await project.restart()
    assert (await project.signal(run, "next"))["output"] == [["a", 1], ["b", "x" * 5000]]


async def test_a_timer_can_win(project):
    project.objects.append(either)
    run = await project.signal(await project.run("either"), "begin")
    project.clock.advance("2h")
    await project.settle(run)
    await project.signal(run, "b", 2)
    assert (await project.signal(run, "next"))["output"] == [["late", None], ["b", 2]]


@hames.workflow
async def hurry(ctx):
    name, _ = await ctx.race(paid=ctx.tool("charge"), stop=ctx.wait("stop"))
    await ctx.wait("next")
    await ctx.tool("ship")
    return name


@pytest.mark.parametrize("is_lost", [False, True])
async def test_a_losers_effect_ends_or_holds_the_race_in_doubt(project, shop, until, is_lost):
    project.objects.append(hurry)
    shop.faults["charge"] = [ConnectionResetError()] * is_lost
    gate, id = shop.hold("charge"), await project.start("hurry")
    await until(lambda: shop.ledger)
    await (await project.runs()).signal(id, "stop")
    worker = (await project.engine()).worker
    await until(lambda: any("race:winner" in each.view.state.outcomes for each in worker.active.values()))
    gate.set()
    run = await project.settle(id)
    if is_lost:
        assert [wait["kind"] for wait in run["waits"]] == ["in_doubt"]
        await project.restart()
        run = await project.resolve(run, "done", {})
    await project.restart()
    assert ((await project.signal(run, "next"))["output"], shop.ledger) == ("stop", ["charge", "ship"])


async def test_a_failure_wins_too_and_a_retry_runs_the_race_again(project, shop):
    project.objects.append(hurry)
    shop.refuse("charge")
    run = await project.run("hurry")
    assert run["error"]["message"] == "charge refused"
    assert (await project.signal(await project.retry(run), "next"))["output"] == "paid"


@pytest.mark.parametrize("first", ["child", "signal", "soon"])
async def test_what_ended_first_wins_even_if_no_worker_saw_it_happen(project, first):
    @hames.workflow
    async def kid(ctx):
        await ctx.wait("go")

    @hames.workflow
    async def flow(ctx):
        child = await ctx.start("kid", id="kid")
        entrants = {
            "late": ctx.sleep("2h"),
            "soon": ctx.sleep("1h"),
            "signal": ctx.wait("stop"),
            "child": child.result(),
        }
        return (await ctx.race(**entrants))[0]

    project.objects += [kid, flow]
    run, runs = await project.run("flow"), await project.runs()
    happenings = {"child": lambda: project.signal("kid", "go"), "signal": lambda: runs.signal(run["id"], "stop")}
    for name in sorted(["soon", "signal", "child"], key=lambda name: name != first):
        await happenings[name]() if name in happenings else project.clock.advance("3h")
    assert (await project.settle(run))["output"] == first


async def test_a_loser_in_a_slow_step_after_its_wait_is_stopped(project, until):
    asked = []

    async def hang():
        asked.append(True)
        await asyncio.Event().wait()

    @hames.workflow
    async def flow(ctx):
        async def slow():
            await ctx.sleep(0)
            await ctx.step("hang", hang, effect="read")

        return await ctx.race(slow=slow(), stop=ctx.wait("stop"))

    project.objects.append(flow)
    id = await project.start("flow")
    await until(lambda: asked)
    assert (await project.signal(id, "stop", 1))["output"] == ["stop", 1]
