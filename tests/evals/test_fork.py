import pytest

import hames
from hames.errors import Conflict, NotFound, UsageError
from hames.testing import ScriptedModel
from support.server import Served

call = ScriptedModel.call
ROLES = """
    [roles.clerk]
    permissions = ["run:*", "orders:*"]
    [roles.manager]
    permissions = ["run:*", "runs:manage"]
"""


async def test_earlier_steps_stand_and_the_same_effect_is_not_done_again(shop, project):
    shop.script("20", "20", "20")
    run = await project.run("triage", {"id": "A17"})
    await shop.edit("workflows/triage.yaml", "fair", "just")
    forked = await shop.fork(run, "amount")
    assert (forked["output"], shop.found, shop.paid) == ("paid 20", ["A17"], ["20"])
    assert "just refund" in project.models["default"].requests[1].prompt
    assert (await shop.replay(forked)).difference is None
    await shop.fork(run, "amount", redo_effects=True)
    assert shop.paid == ["20", "20"]


@pytest.mark.parametrize(("approved", "paid"), [(True, ["20", "30"]), (False, ["20"])])
async def test_another_effect_of_the_same_tool_asks(shop, project, approved, paid):
    shop.script("20")
    forked = await shop.fork(await project.run("triage", {"id": "A17"}), "amount", output="30")
    assert [(wait["kind"], wait["path"]) for wait in forked["waits"]] == [("approval", "pay")]
    assert (await shop.replay(forked)).difference is None
    forked = await project.approve(forked, approved=approved)
    assert shop.paid == paid
    assert (await shop.replay(forked)).difference is None


async def test_a_fork_of_a_fork_knows_what_the_first_run_did(shop, project):
    shop.script("20")
    second = await shop.fork(await project.run("triage", {"id": "A17"}), "pay")
    assert (await shop.fork(second, "pay"))["output"] == "paid 20"
    assert shop.paid == ["20"]


@pytest.fixture
async def redone(shop, project):
    """A run pays twice. A fork is given the first payment, and a fork of that one makes the second again."""

    @hames.workflow
    async def instalments(ctx):
        await ctx.step("first", shop.paid.append, "first", effect="once")
        await ctx.step("second", shop.paid.append, "second", effect="once")

    project.objects.append(instalments)
    guarded = await shop.fork(await project.run("instalments"), "first")
    redone = await shop.fork(guarded, "second", redo_effects=True)
    assert shop.paid == ["first", "second", "second"]
    return redone


@pytest.mark.parametrize("at", ["first", "second"])
async def test_a_fork_of_one_that_redid_effects_neither_asks_nor_repeats(shop, redone, at):
    forked = await shop.fork(redone, at)
    assert (forked["status"], shop.paid) == ("succeeded", ["first", "second", "second"])
    assert (await shop.replay(forked)).difference is None


async def test_an_agent_goes_on_with_new_instructions_on_another_model(shop, project):
    shop.script(call("find_order", id="A17"), "No idea.")
    other = shop.script("It has shipped.", name="other")
    run = await project.run("support", message="Where is A17?", thread="t")
    await shop.edit("agents/support.yaml", "orders.", "parcels.")
    forked = await shop.fork(run, "turn#2", model="other")
    assert (forked["output"], forked["thread"], shop.found) == ("It has shipped.", None, ["A17"])
    assert "parcels" in other.requests[0].messages[0]["content"] and "Kim Park" in other.requests[0].prompt
    assert (await shop.replay(forked)).difference is None
    assert (await shop.fork(run, "turn#2", output="Edited."))["output"] == "Edited."


async def test_an_approval_is_not_inherited_without_its_effect(shop, project):
    shop.script("500")
    run = await project.approve(await project.run("triage", {"id": "A17"}))
    forked = await shop.fork(run, "pay:call", redo_effects=True)
    assert (forked["status"], shop.paid) == ("waiting", ["500"])


async def test_doubt_an_unknown_path_a_bad_output_and_a_taken_id_are_refused(shop, project):
    @hames.workflow
    async def lost(ctx):
        await ctx.step("send", lambda: 1 / 0, effect="once")

    project.objects.append(lost)
    shop.script("20")
    with pytest.raises(Conflict, match="in doubt"):
        await shop.fork(await project.run("lost"), "send")
    run = await project.run("triage", {"id": "A17"})
    with pytest.raises(NotFound, match="amount"):
        await shop.fork(run, "amuont")
    with pytest.raises(UsageError, match="JSON cannot hold"):
        await shop.fork(run, "amount", output=float("nan"))
    assert await shop.fork(run, "pay", id="again") == await shop.fork(run, "pay", id="again")
    for id in ("again", run["id"]):
        with pytest.raises(Conflict):
            await shop.fork(run, "order", id=id)


async def test_over_http_a_fork_may_do_no_more_than_its_caller(shop, project):
    project.write({"hames.toml": ROLES})
    shop.script(hames.ModelError("no"), "20", "20")
    async with Served(project) as server:
        clerk, other, manager = [
            await server.client(*who) for who in (("a", "clerk"), ("b", "clerk"), ("m", "manager"))
        ]
        path = f"/v1/runs/{(await clerk.start('triage', {'id': 'A17'}))['id']}/fork"
        assert (await other.post(path, json={"at": "amount"})).status_code == 404
        for more in ({"output": None}, {"redo_effects": True}):
            assert (await clerk.post(path, json={"at": "amount", **more})).status_code == 403
        narrowed = await manager.ok("POST", path, {"at": "amount"}, wait=60)
        assert (narrowed["user"], narrowed["error"]["code"], shop.paid) == ("a", "forbidden", [])
        assert (await clerk.ok("POST", path, {"at": "amount"}, wait=60))["output"] == "paid 20"
        assert [(await clerk.get(path)).status_code for path in ("/v1/evals", "/v1/rollouts")] == [403, 403]
