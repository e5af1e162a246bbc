import asyncio

import pytest

import hames
from hames.runs.recordings import recording_of, replay_today

ORDER = """
    [dag]
    name = "order"

    [[tasks]]
    name = "reserve"
    type = "tool"
    tool = "reserve"
    undo = { tool = "release", args = { id = "{{ output.id }}" } }

    [[tasks]]
    name = "charge"
    type = "tool"
    tool = "charge"
    depends_on = "reserve"
    undo = { tool = "refund", args = { id = "{{ output.id }}" } }

    [[tasks]]
    name = "go"
    type = "wait"
    depends_on = "charge"

    [[tasks]]
    name = "ship"
    type = "tool"
    tool = "ship"
    args = { id = "{{ charge.id }}" }
    depends_on = "go"
"""
UNDONE = ["reserve", "charge", "refund charge2", "release reserve1"]


@hames.workflow
async def order(ctx):
    async with ctx.saga() as saga:
        await saga.do(ctx.tool("reserve"), undo=lambda held: ctx.tool("release", held))
        paid = await saga.do(ctx.tool("charge"), undo=lambda paid: ctx.tool("refund", paid))
        await ctx.wait("go")
        return await ctx.tool("ship", paid)


@pytest.fixture(params=["python", "file"])
def ordering(request, project, shop):
    if request.param == "python":
        project.objects.append(order)
    else:
        project.write({"workflows/order.toml": ORDER})
    return project


async def replays(project, run):
    engine = await project.engine()
    replay = await replay_today(engine, await recording_of(engine, await project.record(run)))
    return replay.difference is None and replay.ending is None


async def test_a_saga_that_succeeds_undoes_nothing(ordering, shop):
    run = await ordering.signal(await ordering.run("order"), "go")
    assert (run["status"], shop.ledger) == ("succeeded", ["reserve", "charge", "ship charge2"])
    assert await replays(ordering, run)


async def test_a_failure_undoes_what_was_done_last_first(ordering, shop):
    shop.refuse("ship")
    run = await ordering.signal(await ordering.run("order"), "go")
    assert (run["status"], run["error"]["message"], shop.ledger) == ("failed", "ship refused", UNDONE)
    assert run["tasks"]["undo charge"] == "succeeded"
    assert await replays(ordering, run)


async def test_cancelling_a_parked_saga_undoes_it_even_after_a_restart(ordering, shop):
    run = await ordering.run("order")
    await ordering.restart()
    assert shop.ledger == ["reserve", "charge"]
    run = await ordering.cancel(run)
    assert (run["status"], shop.ledger) == ("cancelled", UNDONE)
    assert await replays(ordering, run)


async def test_an_effect_in_flight_at_a_cancel_ends_and_is_undone(ordering, shop, until):
    gate, id = shop.hold("charge"), await ordering.start("order")
    await until(lambda: "charge" in shop.ledger)
    await (await ordering.runs()).cancel(id)
    worker = (await ordering.engine()).worker
    await until(lambda: any(each.view.state.mail for each in worker.active.values()))
    gate.set()
    assert ((await ordering.settle(id))["status"], shop.ledger) == ("cancelled", UNDONE)


async def test_an_effect_that_outlasts_the_grace_of_a_cancel_is_in_doubt(ordering, shop, until, monkeypatch):
    monkeypatch.setattr("hames.kernel.run.EFFECT_GRACE_S", 0.05)
    shop.hold("charge")
    id = await ordering.start("order")
    await until(lambda: "charge" in shop.ledger)
    run = await ordering.cancel(id)
    assert (run["status"], run["waits"][0]["kind"]) == ("blocked", "in_doubt")
    assert ((await ordering.resolve(run, "done", {"id": "charge2"}))["status"], shop.ledger) == ("cancelled", UNDONE)


@pytest.mark.parametrize(
    ("resolution", "undos"),
    [("done", ["refund found", "release reserve1"]), ("retry", ["release reserve1"]), ("fail", ["release reserve1"])],
)
async def test_a_doubt_holds_a_cancel_and_is_undone_only_if_it_happened(ordering, shop, resolution, undos):
    shop.faults["charge"] = [ConnectionResetError()]
    run = await ordering.cancel(await ordering.run("order"))
    assert (run["status"], shop.ledger) == ("blocked", ["reserve", "charge"])
    run = await ordering.resolve(run, resolution, {"id": "found"})
    assert (run["status"], shop.ledger[2:]) == ("cancelled", undos)


async def test_a_forced_cancel_skips_the_undos_and_says_so(ordering, shop):
    run = await ordering.cancel(await ordering.run("order"), force=True)
    assert (run["status"], shop.ledger) == ("cancelled", ["reserve", "charge"])
    assert "with force" in run["error"]["message"] and "may not have been undone" in run["error"]["message"]


@pytest.mark.parametrize(("way_out", "refunds"), [("retry the run", 1), ("retry", 1), ("done", 0), ("fail", 0)])
async def test_a_failed_undo_blocks_the_run_until_someone_acts(ordering, shop, way_out, refunds):
    shop.refuse("refund")
    run = await ordering.cancel(await ordering.run("order"))
    [wait] = run["waits"]
    assert (run["status"], wait["kind"], wait["path"]) == ("blocked", "undo_failed", "undo charge")
    assert (wait["message"], shop.ledger) == ("refund refused", ["reserve", "charge"])
    await ordering.restart()
    run = await (ordering.retry(run) if way_out == "retry the run" else ordering.resolve(run, way_out))
    assert (run["status"], shop.ledger[2:]) == ("cancelled", ["refund charge2"] * refunds + ["release reserve1"])
    assert run["tasks"]["undo charge"] == ("failed" if way_out == "fail" else "succeeded")


@pytest.mark.parametrize("resolution", ["done", "fail", "retry"])
async def test_a_run_whose_undo_failed_replays_before_and_after_a_person_answers(ordering, shop, resolution):
    shop.refuse("ship")
    shop.refuse("refund")
    run = await ordering.signal(await ordering.run("order"), "go")
    assert (run["waits"][0]["kind"], await replays(ordering, run)) == ("undo_failed", True)
    run = await ordering.resolve(run, resolution)
    assert (run["status"], await replays(ordering, run)) == ("failed", True)


async def test_a_rejected_undo_blocks_and_is_asked_for_again_on_a_retry(ordering, shop):
    ordering.objects.append(hames.tool(shop.tools[3].function, name="refund", effect="once", approval=True))
    ordering.objects.remove(shop.tools[3])
    run = await ordering.approve(await ordering.cancel(await ordering.run("order")), approved=False)
    assert (run["status"], run["waits"][0]["kind"]) == ("blocked", "undo_failed")
    assert ((await ordering.approve(await ordering.retry(run)))["status"], shop.ledger) == ("cancelled", UNDONE)


async def test_an_undo_in_doubt_is_not_sent_again(ordering, shop):
    shop.faults["refund"] = [ConnectionResetError()]
    run = await ordering.cancel(await ordering.run("order"))
    assert run["waits"][0]["kind"] == "in_doubt"
    assert ((await ordering.resolve(run, "done", {}))["status"], shop.ledger) == ("cancelled", UNDONE)


@pytest.mark.parametrize("ending", ["failed", "cancelled"])
async def test_a_retry_does_the_undone_steps_again_with_new_keys(ordering, shop, ending):
    shop.refuse("ship", times=ending == "failed")
    run = await ordering.run("order")
    run = await (ordering.signal(run, "go") if ending == "failed" else ordering.cancel(run))
    run = await ordering.retry(run)
    run = await ordering.signal(run, "go") if ending == "cancelled" else run
    assert (run["status"], shop.ledger[4:]) == ("succeeded", ["reserve", "charge", "ship charge6"])
    assert len(set(shop.keys)) == 7
    assert await replays(ordering, run)


async def test_a_retry_that_fails_again_undoes_again(ordering, shop):
    shop.refuse("ship", times=2)
    run = await ordering.retry(await ordering.signal(await ordering.run("order"), "go"))
    assert (run["status"], shop.ledger[4:]) == ("failed", ["reserve", "charge", "refund charge6", "release reserve5"])
    assert len(set(shop.keys)) == 8


async def test_a_fork_does_again_what_its_source_undid(ordering, shop):
    shop.refuse("ship")
    source = await ordering.signal(await ordering.run("order"), "go")
    fork = await ordering.settle((await (await ordering.runs()).fork(source["id"], {"at": "ship"})).id)
    assert (fork["status"], shop.ledger[4:]) == ("succeeded", ["reserve", "charge", "ship charge6"])


async def test_a_fork_does_not_undo_what_its_source_did(ordering, shop):
    source = await ordering.run("order")
    fork = await ordering.settle((await (await ordering.runs()).fork(source["id"], {"at": "go"})).id)
    assert ((await ordering.cancel(fork))["status"], shop.ledger) == ("cancelled", ["reserve", "charge"])


@hames.workflow
async def keyed(ctx, fails: bool):
    async with ctx.saga() as saga:
        order = {"id": "A17"}
        await saga.do(ctx.tool("charge_keyed", order), undo=lambda _: ctx.tool("refund_keyed", order))
        if fails:
            raise ValueError("no stock")


async def test_an_undo_releases_its_steps_key_and_a_shared_outcome_is_not_undone(project, shop):
    project.objects.append(keyed)
    for fails in (True, True, False, False, True):
        await project.run("keyed", {"fails": fails})
    assert shop.ledger == ["charge_keyed A17", "refund_keyed A17"] * 2 + ["charge_keyed A17"]
    assert len(set(shop.keys)) == 5


async def test_an_effect_with_no_usable_result_blocks_for_a_person(project, shop):
    async def unstorable():
        return object()

    @hames.workflow
    async def flow(ctx):
        async with ctx.saga() as saga:
            await saga.do(ctx.step("pay", unstorable, effect="once"), undo=lambda paid: ctx.tool("refund", paid))

    project.objects.append(flow)
    run = await project.run("flow")
    assert (run["status"], run["waits"][0]["kind"], shop.ledger) == ("blocked", "undo_failed", [])
    assert "pay took effect" in run["waits"][0]["message"]
    assert (await project.resolve(run, "done"))["status"] == "failed"


async def test_a_saga_is_undone_when_a_sibling_fails_and_the_run_goes_on(project, shop):
    @hames.workflow
    async def flow(ctx):
        async def fail():
            await ctx.wait("fail")
            raise hames.StepError("no")

        with pytest.raises(hames.StepError):
            await ctx.gather(order(ctx), fail())
        await ctx.wait("end")
        return await ctx.tool("ship")

    project.objects.append(flow)
    run = await project.signal(await project.run("flow"), "fail")
    assert (run["status"], shop.ledger) == ("waiting", UNDONE)
    assert ((await project.signal(run, "end"))["status"], shop.ledger) == ("succeeded", [*UNDONE, "ship"])


async def test_a_timeout_undoes_each_item_and_then_runs_the_failure_handler(project, shop):
    @hames.tool(effect="read")
    async def hang() -> None:
        await asyncio.Event().wait()

    project.objects.append(hang)
    tasks = """
        [dag]
        name = "flow"
        timeout = 1.5
        on_failure = "tell"
        [[tasks]]
        name = "charge"
        type = "tool"
        tool = "charge"
        for_each = ["a", "b"]
        concurrency = 1
        undo = { tool = "refund", args = { id = "{{ item }}" } }
        [[tasks]]
        name = "hang"
        type = "tool"
        tool = "hang"
        depends_on = "charge"
        [[tasks]]
        name = "tell"
        type = "tool"
        tool = "ship"
    """
    project.write({"workflows/flow.toml": tasks})
    run = await project.run("flow")
    assert (run["error"]["code"], shop.ledger) == ("timeout", ["charge", "charge", "refund b", "refund a", "ship"])


async def test_a_deploy_that_breaks_the_code_blocks_the_run_and_undoes_nothing(project, shop):
    @hames.workflow(name="order")
    async def broken(ctx):
        async with ctx.saga() as saga:
            held = await saga.do(ctx.tool("reserve"), undo=lambda held: ctx.tool("release", held))
            return held["missing"]

    project.objects.append(order)
    run = await project.run("order")
    await project.restart()
    project.objects[-1] = broken
    run = await project.signal(run, "go")
    assert (run["waits"][0]["kind"], shop.ledger) == ("diverged", ["reserve", "charge"])


async def test_an_undo_names_a_tool_that_exists(project, shop):
    project.write({"workflows/order.toml": ORDER.replace('"refund"', '"refnd"')})
    with pytest.raises(hames.UsageError, match=r"undo\.tool: unknown tool 'refnd'"):
        await project.start("order")


async def _charge_and_ship(ctx, ship="ship"):
    async with ctx.saga() as saga:
        paid = await saga.do(ctx.tool("charge"), undo=lambda paid: ctx.tool("refund", paid))
        await ctx.tool(ship, paid)


@pytest.mark.parametrize("shape", ["nested", "one after the other"])
async def test_a_retry_does_again_what_several_sagas_undid(project, shop, shape):
    @hames.workflow
    async def flow(ctx):
        if shape == "nested":
            async with ctx.saga() as saga:
                await saga.do(ctx.tool("charge"), undo=lambda paid: ctx.tool("refund", paid))
                return await _charge_and_ship(ctx)
        try:
            return await _charge_and_ship(ctx)
        except hames.ToolError:
            return await _charge_and_ship(ctx)

    project.objects.append(flow)
    shop.refuse("ship", times=1 if shape == "nested" else 2)
    assert (await project.retry(await project.run("flow")))["status"] == "succeeded"
    last = max(number for number, entry in enumerate(shop.ledger, 1) if entry == "charge")
    assert (shop.ledger[-1], f"refund charge{last}" in shop.ledger) == (f"ship charge{last}", False)


@pytest.mark.parametrize(("awaits", "status", "ledger"), [("returns", "failed", 2), ("forgets", "blocked", 1)])
async def test_an_undo_that_forgets_its_await_does_not_count(project, shop, awaits, status, ledger):
    @hames.workflow
    async def flow(ctx):
        async def undo(paid):
            call = ctx.tool("refund", paid)
            return call if awaits == "returns" else call.close()

        async with ctx.saga() as saga:
            await saga.do(ctx.tool("charge"), undo=undo)
            raise ValueError

    project.objects.append(flow)
    assert ((await project.run("flow"))["status"], len(shop.ledger)) == (status, ledger)


async def test_an_inner_await_blocks_the_run_until_the_code_is_mended(project, shop):
    @hames.workflow(name="order")
    async def mistaken(ctx):
        async with ctx.saga() as saga:
            await saga.do(await ctx.tool("reserve"), undo=lambda held: ctx.tool("release", held))

    project.objects.append(mistaken)
    run = await project.run("order")
    assert "no inner await" in run["waits"][0]["message"]
    await project.restart()
    project.objects[-1] = order
    assert ((await project.cancel(await project.retry(run)))["status"], shop.ledger) == ("cancelled", UNDONE)


async def test_an_undo_that_a_deploy_removed_blocks_a_cancel(project, shop):
    @hames.workflow(name="order")
    async def without(ctx):
        async with ctx.saga() as saga:
            await saga.do(ctx.tool("reserve"), undo=lambda held: ctx.tool("release", held))
            await ctx.tool("charge")
            await ctx.wait("go")

    project.objects.append(order)
    run = await project.run("order")
    await project.restart()
    project.objects[-1] = without
    run = await project.cancel(run)
    assert (run["status"], run["waits"][0]["path"]) == ("blocked", "undo charge")
    await project.restart()
    project.objects[-1] = order
    assert ((await project.retry(run))["status"], sorted(shop.ledger)) == ("cancelled", sorted(UNDONE))


async def test_a_fork_keeps_the_output_that_it_is_given_after_an_undo(ordering, shop):
    shop.refuse("ship")
    source = await ordering.signal(await ordering.run("order"), "go")
    fork = await ordering.settle((await (await ordering.runs()).fork(source["id"], {"at": "ship", "output": 7})).id)
    assert (fork["status"], shop.ledger[4:]) == ("succeeded", ["reserve", "charge"])


async def test_a_retry_runs_a_race_that_was_lost_to_time_again(project, shop):
    @hames.workflow
    async def flow(ctx):
        async with ctx.saga() as saga:
            await saga.do(ctx.tool("charge"), undo=lambda paid: ctx.tool("refund", paid))
            if (await ctx.race(go=ctx.wait("go"), late=ctx.sleep("1h")))[0] == "late":
                raise hames.StepError("too late")

    project.objects.append(flow)
    run = await project.run("flow")
    project.clock.advance("2h")
    assert (await project.retry(await project.settle(run)))["status"] == "waiting"
    assert ((await project.signal(run, "go"))["status"], len(shop.ledger)) == ("succeeded", 3)
