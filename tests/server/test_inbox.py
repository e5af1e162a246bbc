"""What the console needs of the API in order to act once, and to show why: on both stores."""

import asyncio

import pytest

from hames.errors import Conflict
from hames.runs.following import settle
from hames.runs.service import RunService
from hames.runtime.engine import Engine
from hames.store.tables.runs import RunFilter

FILES = {
    "tools/till.py": """
        import hames

        @hames.tool(effect="once", key="{{ args.order }}", approval="{{ args.amount > 10 }}")
        def repay(order: str, amount: int) -> str:
            return order

        @hames.tool(effect="once")
        def drop() -> str:
            raise ConnectionResetError

        @hames.workflow
        async def forever(ctx: hames.Context) -> None:
            await ctx.wait("go")
            await ctx.continue_as_new({})
    """,
    "workflows/repay.yaml": """
        dag: {name: Repay_Order}
        tasks: [{name: pay, type: tool, tool: repay, args: {order: "{{ params.order }}", amount: 20}}]
    """,
    "workflows/drop.yaml": "{dag: {name: drop}, tasks: [{name: pay, type: tool, tool: drop}]}",
    "workflows/fail.yaml": "{dag: {name: fail}, tasks: [{name: no_way, type: value, value: 1, assert: '{{ false }}'}]}",
    "workflows/parcels.yaml": """
        dag: {name: parcels, output: "{{ back }}"}
        tasks: [{name: back, type: wait, for_each: [red, green, blue], schema: {type: integer}, timeout: 1h}]
    """,
}


@pytest.fixture(autouse=True)
def files(project):
    project.write(FILES)


@pytest.fixture
async def admin(server):
    return await server.client()


def address(run, wait):
    return f"/v1/runs/{run['id']}/waits/{wait['id']}"


async def test_a_signal_for_one_wait_goes_to_no_other_and_each_wait_says_how_it_ended(server, admin):
    run = await admin.start("parcels")
    red, green, blue = run["waits"]
    assert [wait["item"] for wait in run["waits"]] == ["red", "green", "blue"]
    refusal = (await admin.post(address(run, blue), json={"data": "x"})).json()
    assert refusal["violations"] == [{"field": "", "reason": '"x" is not of type "integer"'}]
    replies = await asyncio.gather(*(admin.post(address(run, blue), json={"data": 3}) for _ in range(3)))
    assert sorted(reply.status_code for reply in replies) == [200, 409, 409]
    assert (await admin.settle(run))["waits"] == [red, green]
    assert "already answered by admin" in (await admin.post(address(run, blue), json={"data": 4})).text

    await admin.ok("POST", f"/v1/runs/{run['id']}/signals/back", 1, wait=60)
    server.project.clock.advance("2h")
    assert (await admin.settle(run))["status"] == "failed"
    ended = (await admin.ok("GET", f"/v1/runs/{run['id']}/waits"))["items"]
    assert [wait["state"] for wait in ended] == ["answered", "expired", "answered"]
    assert [wait["answer"] and wait["answer"]["data"] for wait in ended] == [1, None, 3]


async def test_a_wait_says_how_it_ended_after_its_run_has_gone_on_as_new(admin):
    run = await admin.start("forever")
    assert (await admin.ok("POST", address(run, run["waits"][0]), {"data": None}, wait=60))["generation"] == 2
    assert (await admin.ok("GET", address(run, run["waits"][0])))["answer"]["by"] == "admin"


async def test_the_inbox_puts_first_what_may_be_answered_and_what_blocks_and_it_counts_and_searches(server, admin):
    alice = await server.client("alice", "member")
    await admin.start("Repay_Order", {"order": "Ä1"}, id="first")
    await admin.start("drop", id="doubt")
    await alice.start("Repay_Order", {"order": "B2"}, id="hers")
    await alice.start("parcels", id="boxes")
    page = await admin.ok("GET", "/v1/inbox", limit=2)
    rest = await admin.ok("GET", "/v1/inbox", cursor=page["next"])
    assert [wait["run"] for wait in page["items"] + rest["items"]] == ["doubt", "first", "hers", *["boxes"] * 3]
    assert (page["total"], page["counts"], rest["next"]) == (6, {"in_doubt": 1, "approval": 2, "signal": 3}, None)
    own = await alice.ok("GET", "/v1/inbox")
    assert ([wait["run"] for wait in own["items"]], own["answerable"]) == ([*["boxes"] * 3, "hers"], 3)
    assert [wait["run"] for wait in (await admin.ok("GET", "/v1/inbox", q="REPAY ä1"))["items"]] == ["first"]


async def test_an_approval_says_why_it_is_asked_and_a_late_answer_who_was_first(server, admin):
    run = await admin.start("helper", message="refund it", thread="talk")
    [wait] = run["waits"]
    assert (await admin.ok("GET", address(run, wait)))["conversation"] == [{"role": "user", "content": "refund it"}]
    await (await server.client("bo", "admin")).ok("POST", address(run, wait), {"approved": True}, wait=60)
    late = await admin.post(address(run, wait), json={"approved": False})
    assert late.status_code == 409 and "already approved by bo" in late.text
    assert (await admin.ok("GET", address(run, wait)))["answer"]["by"] == "bo"

    run = await admin.start("Repay_Order", {"order": "A1"})
    await admin.ok("POST", f"/v1/runs/{run['id']}/cancel", wait=60)
    shown = await admin.ok("GET", address(run, run["waits"][0]))
    assert (shown["state"], shown["when"]) == ("withdrawn", "{{ args.amount > 10 }}")
    assert shown["request"] == {"params": {"order": "A1"}}


async def test_a_retry_under_one_key_happens_once_and_says_when_the_files_have_changed(server, admin):
    run, once = await admin.start("fail"), {"headers": {"Idempotency-Key": "k"}, "params": {"wait": 60}}
    path = f"/v1/runs/{run['id']}"
    assert [(await admin.post(f"{path}/retry", **once)).status_code for _ in range(2)] == [200, 200]
    other = await (await server.client("bo", "admin")).post(f"{path}/retry", **once)
    assert other.status_code == 409 and "already retried by admin" in other.text
    assert (await admin.get(f"{path}/journal")).text.count("mail.retry") == 1

    assert not (await admin.ok("GET", f"{path}/changes"))["has_changed"]
    server.project.write({"workflows/fail.yaml": FILES["workflows/fail.yaml"].replace("false", "true")})
    await server.engine.catalogs.reload()
    assert (await admin.ok("GET", f"{path}/changes"))["files"] == ["workflows/fail.yaml"]
    assert "a fork uses today's" in (await admin.ok("POST", f"{path}/retry"))["warnings"][0]


async def test_runs_and_threads_are_searched_and_a_used_key_is_noticed_on_every_store(project, store_url):
    async with Engine(project.folder, store=store_url) as engine:
        runs = RunService(engine)
        for id, thread in (("one", "Talk%1"), ("two", "talk-2")):
            await settle(engine, await runs.start("Repay_Order", {"order": "A1"}, id=id, thread=thread))
        await runs.start("fail", id="three", thread="talk-2")

        async def found(**wanted):
            return [run.id for run in await runs.records(10, RunFilter("default", **wanted))]

        assert await found(text="pay_o") == ["two", "one"]
        assert (await found(text="K%"), await found(text="t_o"), await found(text="THR")) == (["one"], [], ["three"])
        assert await found(is_last_turn=True) == ["three", "one"]
        assert await runs.threads.page(None, "", 10, "K%") == [{"id": "Talk%1", "user": "local"}]

        [wait] = (await runs.show("one"))["waits"]
        assert "key_use" not in wait
        await runs.approve("one", wait["id"], True)
        await runs.settled("one")
        assert (await runs.show("two"))["waits"][0]["key_use"] == {"run": "one", "has_ended": True}
        with pytest.raises(Conflict, match="already approved by local"):
            await runs.approve("one", wait["id"], False)
