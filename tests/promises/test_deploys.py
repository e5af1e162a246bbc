import asyncio
import math
import subprocess
import sys
import threading

import pytest

import hames
from hames.testing import ScriptedModel
from support.server import Served

WAITING = """
import hames

@hames.workflow
async def NAME(ctx):
    await ctx.wait("go")
"""


def test_a_run_whose_workflow_was_renamed_says_so_and_can_be_cancelled_and_erased(project):
    project.write({"workflows/flow.py": WAITING.replace("NAME", "old")})
    project.cli("run", "old", "--id", "a")
    project.write({"workflows/flow.py": WAITING.replace("NAME", "new")})
    said = project.cli("signal", "a", "go")
    assert said.returncode == 3 and "no worker has the code of old" in said.stderr and "hames cancel a" in said.stderr
    assert project.cli("cancel", "a", "--json").json["status"] == "cancelled"
    assert project.cli("erase", "a").returncode == 0


@pytest.mark.parametrize("added", ["approval", "hook"])
async def test_a_finished_call_stays_finished_when_its_tool_gets_stricter(open_runtime, added):
    charges = []

    def charge() -> str:
        charges.append(1)
        return "charged"

    @hames.before_tool("charge")
    def refuse(call):
        raise hames.ToolError("not any more")

    @hames.workflow
    async def flow(ctx):
        return [await ctx.tool("charge"), await ctx.wait("go")]

    async with open_runtime(include=[flow, hames.tool(charge, effect="once")]) as runtime:
        await (await runtime.start("flow", id="a")).settled()
    stricter = [hames.tool(charge, effect="once", approval=added == "approval"), *[refuse] * (added == "hook")]
    async with open_runtime(include=[flow, *stricter]) as runtime:
        handle = await runtime.find("a")
        await handle.signal("go", "went")
        assert ((await handle.settled())["output"], charges) == (["charged", "went"], [1])
        assert (await (await runtime.start("flow")).settled())["status"] != "succeeded" and charges == [1]


@pytest.mark.parametrize("is_new", [True, False])
async def test_patched_is_true_in_a_new_run_whose_branches_are_signalled_before_one_wake(open_runtime, is_new):
    def flow_with(patch):
        @hames.workflow
        async def flow(ctx):
            async def branch(name):
                await ctx.wait(name)
                is_patched = patch and ctx.patched("fee")
                await ctx.wait(f"{name} again")
                return is_patched

            return await ctx.gather(branch("a"), branch("b"))

        return flow

    async def send(*names):
        async with open_runtime() as runtime:
            for name in names:
                await (await runtime.find("r")).signal(name)

    async def wake(patch):
        async with open_runtime(include=[flow_with(patch)]) as runtime:
            return await (await runtime.start("flow", id="r")).settled()

    await wake(is_new)
    await send("a", "b")
    await wake(is_new)
    await send("b again", "a again")
    assert (await wake(True))["output"] == [is_new] * 2


async def test_a_runtime_says_at_once_that_its_definitions_are_broken(project):
    project.write({"workflows/a.yaml": "{dag: {name: a}, tasks: [{name: b, type: tool, tool: missing}]}"})
    with pytest.raises(hames.UsageError, match=r"workflows/a\.yaml.*missing"):
        async with hames.Runtime(project.folder):
            pass


def test_an_event_loop_that_is_closed_by_hand_leaves_no_thread():
    model = ScriptedModel(lambda _: "Hi")
    before = set(threading.enumerate())
    for _ in range(5):
        loop = asyncio.new_event_loop()
        assert loop.run_until_complete(model.ask("Hello")) == "Hi"
        loop.close()
    for thread in set(threading.enumerate()) - before:
        thread.join(2)
    assert set(threading.enumerate()) <= before


class Abort(BaseException):
    pass


@pytest.mark.parametrize("error", [StopIteration, asyncio.CancelledError, KeyboardInterrupt, Abort])
async def test_a_sync_step_that_raises_anything_fails(runtime, error):
    def work():
        raise error

    @hames.workflow
    async def flow(ctx):
        await ctx.step("work", work, effect="read")

    run = await asyncio.wait_for((await runtime.start(flow)).settled(), 20)
    assert run["status"] == "failed" and error.__name__ in run["error"]["message"]


def nested(depth):
    value = "bottom"
    for _ in range(depth):
        value = {"a": value}
    return value


async def test_a_number_that_cannot_be_read_back_is_not_stored(project):
    @hames.workflow
    async def flow(ctx, n: int):
        return {"n": math.factorial(n)}

    project.objects = [flow]
    async with Served(project) as server:
        admin = await server.client()
        assert (await admin.start("flow", {"n": 1000}))["output"] == {"n": math.factorial(1000)}
        assert "output.n is an integer of more than" in (await admin.start("flow", {"n": 2000}))["error"]["message"]
        assert len((await admin.ok("GET", "/v1/runs"))["items"]) == 2


async def test_one_bad_run_does_not_break_a_list(project):
    @hames.workflow
    async def flow(ctx):
        return "fine"

    project.objects = [flow]
    async with Served(project) as server:
        admin = await server.client()
        for id, output in {"huge": b"9" * 5000, "damaged": b"{", "good": b'"fine"'}.items():
            await admin.start("flow", id=id)
            change = (
                "UPDATE runs SET summary = $2 WHERE id = $1",
                id,
                (await project.record(id)).summary.replace(b'"fine"', output),
            )
            await server.engine.store.commits.write(lambda transaction, change=change: transaction.execute(*change))
        good, damaged, huge = (await admin.ok("GET", "/v1/runs"))["items"]
    assert (good["output"], damaged["error"]["code"], huge["output"]) == ("fine", "unreadable", "9" * 5000)


@pytest.mark.parametrize("depth", [150, 200, 201, 2000])
async def test_a_deep_result_never_breaks_the_later_turns(runtime, depth):
    @hames.tool(effect="read")
    def dig():
        return nested(depth)

    model = ScriptedModel(ScriptedModel.call("dig"), lambda request: request.prompt[:80])
    agent = hames.Agent("digger", model=model, tools=[dig])
    first, *later = [await runtime.run(agent, message=message, thread="t") for message in ("Dig", "Two", "Three")]
    assert ("bad_value" in first, later) == (depth > 200, ["Two", "Three"])


WITHOUT_POSIX = """
import asyncio, os, sys
for name in ("resource", "fcntl", "pwd", "grp", "termios"):
    sys.modules[name] = None
import hames
from hames.testing import ScriptedModel
model = ScriptedModel(lambda request: request.prompt)
print(asyncio.run(model.ask("{% for n in ns %}{{ n }}{% endfor %}", {"ns": [1, 2]})))
"""


def test_the_core_runs_without_posix_modules():
    done = subprocess.run([sys.executable, "-c", WITHOUT_POSIX], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("12\n", "")


async def test_an_unknown_query_parameter_is_named_and_not_refused(project):
    async with Served(project) as server:
        admin = await server.client()
        page = await admin.ok("GET", "/v1/runs", customer="c1", limit=5)
        assert page["items"] == [] and len(page["warnings"]) == 1 and "'customer'" in page["warnings"][0]
        assert "warnings" not in await admin.ok("GET", "/v1/runs", limit=5)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("query", "complaint"),
    [
        ("connect_timeout=5&keepalives=1&keepalives_idle=30&channel_binding=prefer&application_name=shop", None),
        ("options=-c%20statement_timeout%3D60s&gssencmode=disable&sslmode=prefer&client_encoding=UTF8", None),
        ("channel_binding=require", "channel_binding=require, which Hames does not support"),
        ("connect_timeout=soon", "connect_timeout .* must be a whole number"),
        ("search_path=nowhere", "search_path nowhere"),
        ("options=-c%20search_path%3Dnowhere", "search_path nowhere"),
    ],
)
async def test_libpqs_parameters_work_or_are_named(project, postgres, query, complaint):
    runtime = hames.Runtime(project.folder, store=f"{postgres.new_database()}?{query}")
    if complaint:
        with pytest.raises(hames.UsageError, match=complaint):
            await runtime.__aenter__()
        return
    async with runtime:
        assert await runtime.run(hames.Agent("a", model=ScriptedModel("Hi")), message="Hello") == "Hi"


def paying_over(limit, paid):
    @hames.tool(name="pay", effect="once", **{"approval": f"{{{{ args.amount > {limit} }}}}"} if limit else {})
    def pay(amount: int) -> str:
        paid.append(amount)
        return "paid"

    return pay


@hames.workflow
async def pay_or_not(ctx):
    try:
        result = await ctx.tool("pay", {"amount": 500})
    except hames.ToolError as error:
        result = error.code
    await ctx.wait("go")
    return result


@pytest.mark.parametrize("new_limit", [1000, None])
@pytest.mark.parametrize("rejected", ["before", "after"])
async def test_a_rejection_holds_when_a_deploy_drops_the_approval(open_runtime, new_limit, rejected):
    paid = []
    async with open_runtime(include=[pay_or_not, paying_over(100, paid)]) as runtime:
        run = await runtime.start("pay_or_not", id="r")
        await run.settled()
        if rejected == "before":
            await run.reject()
            await run.settled()
    async with open_runtime(include=[pay_or_not, paying_over(new_limit, paid)]) as runtime:
        run = await runtime.find("r")
        if rejected == "after":
            await run.reject()
        await run.signal("go")
        assert (await run.result(), paid) == ("rejected", [])


async def test_a_call_of_a_missing_tool_is_not_made_once_a_deploy_adds_the_tool(open_runtime):
    paid = []
    async with open_runtime(include=[pay_or_not]) as runtime:
        for id in ("same", "deployed"):
            await (await runtime.start("pay_or_not", id=id)).settled()
        await (run := await runtime.find("same")).signal("go")
        assert await run.result() == "unknown_tool"
    async with open_runtime(include=[pay_or_not, paying_over(None, paid)]) as runtime:
        await (run := await runtime.find("deployed")).signal("go")
        assert (await run.result(), paid) == ("unknown_tool", [])
