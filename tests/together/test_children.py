import pytest

import hames
from hames.errors import Conflict, NotFound
from hames.runs.recordings import recording_of, replay_today
from hames.store.maintenance.erasure import erase_run, prune
from hames.testing import ScriptedModel


@hames.workflow
async def deliver(ctx, id: str = "", waits: bool = False):
    note = await ctx.wait("go") if waits else None
    return [(await ctx.tool("ship", {"id": id}))["id"], note]


@hames.workflow
async def parent(ctx, waits: bool = False, detach: bool = False, id: str | None = None):
    child = await ctx.start("deliver", {"id": "A17", "waits": waits}, detach=detach, id=id, tags={"order": "A17"})
    return child.id if detach else await child.result()


@pytest.fixture(autouse=True)
def workflows(project, shop):
    project.objects += [deliver, parent]


async def outcome(project, run):
    return await (await project.runs()).settled(run if isinstance(run, str) else run["id"])


async def start(project, name, **params):
    return await outcome(project, await project.start(name, params))


async def test_a_parent_gets_its_childs_output_and_both_show_the_tree(project, shop):
    run = await start(project, "parent")
    [child] = run["children"]
    shown = await outcome(project, child)
    assert (run["output"], child["name"], child["status"]) == (["ship1", None], "deliver", "succeeded")
    assert (shown["parent"], shown["tags"], run["parent"]) == (run["id"], {"order": "A17"}, None)
    engine = await project.engine()
    assert (await replay_today(engine, await recording_of(engine, await project.record(run)))).difference is None
    assert shop.ledger == ["ship A17"]


async def test_a_parent_parks_names_what_needs_someone_and_starts_no_second_child(project, shop):
    run = await start(project, "parent", waits=True)
    [wait], [child] = run["waits"], run["children"]
    assert (run["status"], wait["kind"], wait["blocked_by"]) == ("waiting", "child", child["id"])
    await project.restart()
    await (await project.runs()).signal(child["id"], "go", "now")
    run = await outcome(project, run)
    assert (run["output"], len(run["children"]), shop.ledger) == (["ship1", "now"], 1, ["ship A17"])


@pytest.mark.parametrize(("detach", "status"), [(False, "cancelled"), (True, "waiting")])
async def test_the_end_of_a_parent_cancels_its_children_unless_they_are_detached(project, detach, status):
    run = await start(project, "parent", waits=True, detach=detach)
    if not detach:
        await (await project.runs()).cancel(run["id"])
    [child] = (await outcome(project, run))["children"]
    assert (await outcome(project, child))["status"] == status


async def test_a_childs_failure_is_the_parents_and_a_retry_reaches_the_child(project, shop):
    shop.refuse("ship")
    run = await start(project, "parent")
    assert (run["error"]["code"], run["error"]["path"]) == ("tool_failed", "result of deliver")
    assert "ship refused" in run["error"]["message"]
    await (await project.runs()).retry(run["id"])
    run = await outcome(project, run)
    assert (run["status"], len(run["children"]), shop.ledger) == ("succeeded", 1, ["ship A17"])


async def test_a_retried_saga_starts_a_new_child_for_its_new_receipt(project, shop):
    @hames.workflow
    async def checkout(ctx):
        async with ctx.saga() as saga:
            paid = await saga.do(ctx.tool("charge"), undo=lambda paid: ctx.tool("refund", paid))
            child = await ctx.start("deliver", paid)
            return await ctx.race(done=child.result(), stop=ctx.wait("stop"))

    project.objects.append(checkout)
    shop.refuse("ship")
    runs = await project.runs()
    with pytest.raises(hames.RunError):
        await runs.output(run := await runs.start("checkout"))
    await runs.retry(run.id)
    assert await runs.output(await runs.find(run.id)) == ["done", ["ship4", None]]
    assert shop.ledger == ["charge", "refund charge1", "charge", "ship charge3"]


async def test_a_parent_signals_and_cancels_its_children_and_gets_typed_results(project):
    @hames.workflow
    async def private(ctx) -> tuple[int, str]:
        return 1, await ctx.wait("go")

    @hames.workflow
    async def flow(ctx):
        first, second = await ctx.start(private.with_args()), await ctx.start(deliver, {"waits": True})
        await first.signal("go", "now")
        await second.cancel()
        assert await first.result() == (1, "now")
        with pytest.raises(hames.StepError) as raised:
            await second.result()
        return raised.value.code

    project.objects.append(flow)
    runs = await project.runs()
    assert await runs.output(await runs.start("flow")) == "cancelled"


async def test_an_id_that_exists_gives_that_run_or_a_conflict(project, shop):
    first, second = [await start(project, "parent", id="only") for _ in range(2)]
    assert (first["output"], second["children"], shop.ledger) == (second["output"], [], ["ship A17"])
    assert (await start(project, "parent", id="only", waits=True))["error"]["code"] == "conflict"


async def test_a_child_has_no_more_permissions_than_its_parent(project):
    @hames.tool(effect="read", permission="vault:open")
    async def vault() -> str:
        return "open"

    @hames.workflow
    async def flow(ctx):
        return await (await ctx.start(vault.with_args())).result()

    project.objects += [vault, flow]
    id = await project.start("flow", caller=await project.caller("ana", ["clerk"]))
    run = await outcome(project, id)
    assert (run["error"]["code"], (await outcome(project, run["children"][0]))["user"]) == ("forbidden", "ana")


async def test_depth_has_a_limit(project):
    @hames.workflow
    async def deep(ctx, depth: int = 0):
        try:
            child = await ctx.start("deep", {"depth": depth + 1})
        except hames.StepError as error:
            return [depth, error.code]
        return await child.result()

    project.objects.append(deep)
    assert (await start(project, "deep"))["output"] == [16, "too_deep"]


FAN_OUT = """
    [dag]
    name = "fan"
    budget = { tokens = 1500 }
    [[tasks]]
    name = "ask"
    type = "workflow"
    workflow = "asker"
    child = true
    for_each = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12]
    on_error = "continue"
    [[tasks]]
    name = "later"
    type = "workflow"
    workflow = "deliver"
    detach = true
"""


async def test_children_in_a_file_share_their_parents_budget(project):
    @hames.workflow
    async def asker(ctx):
        return await ctx.llm("word " * 150, max_tokens=50)

    project.objects.append(asker)
    project.models["default"] = ScriptedModel(lambda request: "fine")
    project.write({"workflows/fan.toml": FAN_OUT})
    run = await start(project, "fan")
    children = [await outcome(project, child) for child in run["children"] if child["name"] == "asker"]
    spent = sum(child["usage"]["input_tokens"] + child["usage"]["output_tokens"] for child in children)
    assert {(child["error"] or {}).get("code") for child in children} == {None, "budget_exceeded"}
    assert 1000 < spent <= 1500
    assert (await outcome(project, run["output"]["later"]))["status"] == "succeeded"


async def test_files_and_secrets_pass_both_ways_and_no_secret_is_stored(project):
    @hames.workflow
    async def echo(ctx, text: str, file: hames.File):
        return text, hames.File(file.data * 2)

    @hames.workflow
    async def flow(ctx):
        text, file = await (await ctx.start("echo", {"text": "is hunter22", "file": hames.File(b"ab")})).result()
        return text == "is hunter22", file

    project.objects += [echo, flow]
    settings = (project.folder / "hames.toml").read_text()
    project.write({".env": "WORD=hunter22", "hames.toml": settings + '[smtp]\nusername = "shop"\npassword = "${WORD}"'})
    run = await start(project, "flow")
    is_same, file = run["output"]
    assert (is_same, await (await project.runs()).download(file)) == (True, b"abab")
    assert "hunter22" not in repr([await project.events(each) for each in (run, *run["children"])])


async def test_a_fork_reuses_the_child_of_its_source(project, shop):
    source = await start(project, "parent")
    for at in ("start deliver", "result of deliver"):
        fork = await outcome(project, (await (await project.runs()).fork(source["id"], {"at": at})).id)
        assert (fork["output"], shop.ledger) == (source["output"], ["ship A17"])


async def test_erasing_a_parent_erases_its_children_and_a_needed_child_is_kept(project):
    @hames.workflow
    async def flow(ctx):
        child = await ctx.start("deliver")
        await ctx.wait("go")
        return await child.result()

    project.objects.append(flow)
    run, store = await start(project, "flow"), (await project.engine()).store
    child = await project.record(await outcome(project, run["children"][0]))
    assert await prune(store, project.clock.now() + 1) == 0
    with pytest.raises(Conflict, match="may need its result"):
        await erase_run(store, child)
    await erase_run(store, await project.record(await project.signal(run, "go")))
    with pytest.raises(NotFound):
        await project.record(child.id)


async def test_a_blocked_child_ends_the_wait_for_its_parents_output_and_holds_the_parent(project, shop):
    shop.faults["ship"] = [ConnectionResetError()]
    runs = await project.runs()
    with pytest.raises(hames.RunError, match=r"child at result of deliver: run \w+ is blocked") as raised:
        await runs.output(run := await runs.start("parent"))
    [child] = raised.value.run["children"]
    await project.cancel(child)
    assert "in doubt" in (await outcome(project, run.id))["waits"][0]["message"]
    await project.resolve(child, "done", {"id": "found"})
    assert (await outcome(project, run.id))["error"]["code"] == "cancelled"


@pytest.mark.parametrize("id", [None, "parcel"])
async def test_a_retry_starts_a_new_child_for_a_result_that_was_undone(project, shop, id):
    @hames.workflow
    async def flow(ctx):
        child = await ctx.start("deliver", id=id)
        async with ctx.saga() as saga:
            await saga.do(child.result(), undo=lambda shipped: ctx.tool("release", {"id": shipped[0]}))
            await ctx.tool("charge")
        return child.id

    project.objects.append(flow)
    shop.refuse("charge")
    run = await start(project, "flow")
    await (await project.runs()).retry(run["id"])
    run = await outcome(project, run)
    assert (shop.ledger, len(run["children"])) == (["ship", "release ship1", "ship", "charge"], 2)
    assert id is None or run["output"] == "parcel~2"


async def test_a_saga_undoes_nothing_while_its_childs_effect_is_in_doubt(project, shop):
    @hames.workflow
    async def flow(ctx):
        async with ctx.saga() as saga:
            await saga.do(ctx.tool("charge"), undo=lambda paid: ctx.tool("refund"))
            await (await ctx.start("deliver")).result()

    project.objects.append(flow)
    shop.faults["ship"] = [ConnectionResetError()]
    run = await start(project, "flow")
    await (await project.runs()).cancel(run["id"])
    await project.settle(run)
    await project.settle(child := run["children"][0])
    assert ("in doubt" in (await outcome(project, run))["waits"][0]["message"], shop.ledger) == (
        True,
        ["charge", "ship"],
    )
    await project.resolve(child, "fail")
    assert ((await outcome(project, run))["status"], shop.ledger[2:]) == ("cancelled", ["refund"])


async def test_a_child_that_succeeds_just_as_its_parent_is_cancelled_is_undone(project, shop):
    @hames.workflow
    async def flow(ctx):
        async with ctx.saga() as saga:
            child = await ctx.start("deliver", {"waits": True})
            await saga.do(child.result(), undo=lambda shipped: ctx.tool("release"))

    project.objects.append(flow)
    run = await start(project, "flow")
    await project.restart()
    await project.signal(run["children"][0], "go")
    assert ((await project.cancel(run))["status"], shop.ledger) == ("cancelled", ["ship", "release"])
