import asyncio

import pytest

import hames
from hames.testing import ScriptedModel
from support.server import Served

ROLES = """
[roles.member]
permissions = ["run:*", "orders:read"]
[roles.reader]
permissions = ["run:*", "runs:read"]
"""


def assistant(user, **options):
    """Its tool, model and instructions all say whose it is."""

    @hames.tool(effect="read", **options)
    def token() -> str:
        return f"token of {user}"

    def reply(request):
        if request.messages[-1]["role"] != "tool":
            return ScriptedModel.call("token")
        return f"model of {user}, {request.messages[0]['content']}, {request.messages[-1]['content']}"

    return hames.Agent("assistant", instructions=f"for {user}", model=ScriptedModel(reply), tools=[token])


def all_of(user):
    return f"model of {user}, for {user}, token of {user}"


def asking(agent):
    @hames.workflow
    async def flow(ctx):
        return await ctx.agent(agent, "Hi")

    return flow


@pytest.mark.parametrize("parks", [False, True])
@pytest.mark.parametrize("door", ["agent", "workflow"])
async def test_each_run_uses_the_object_that_it_was_started_with(runtime, parks, door):
    def start(user):
        agent = assistant(user, approval=parks)
        return runtime.start(agent, message="Hi") if door == "agent" else runtime.start(asking(agent))

    users = ["ana", "bo", "cy"]
    handles = await asyncio.gather(*map(start, users))
    for handle in handles if parks else ():
        await handle.settled()
        await handle.approve()
    assert [await handle.result() for handle in handles] == list(map(all_of, users))


async def test_agents_in_one_run_or_one_project_keep_their_own_tools(open_runtime):
    def boss_reply(request):
        results = [message["content"] for message in request.messages if message["role"] == "tool"]
        return results or [ScriptedModel.call("token"), ScriptedModel.call("assistant", message="Hi")]

    helper = assistant("ana")
    boss = hames.Agent("boss", model=ScriptedModel(boss_reply), tools=[*assistant("bo").tools, helper])
    async with open_runtime(include=[boss, *assistant("cy").tools]) as runtime:
        assert await runtime.run("boss", message="Go") == f'["token of bo","{all_of("ana")}"]'
        assert await runtime.run("assistant", message="Hi") == all_of("ana")


async def test_after_a_restart_a_run_never_takes_another_runs_object(open_runtime):
    async with open_runtime() as runtime:
        for user in ("ana", "bo", "cy"):
            await (await runtime.start(assistant(user, approval=True), message="Hi", id=user)).settled()
    async with open_runtime(worker=True) as runtime:
        bo = await runtime.start(assistant("bo", approval=True), message="Hi", id="bo")
        ana = await runtime.find("ana")
        await asyncio.gather(ana.approve(), bo.approve())
        assert await bo.result() == all_of("bo")
        run = await ana.settled()
        assert run["status"] == "queued" and "no worker has the code of assistant" in run["waits"][-1]["message"]
        await ana.cancel()
        run = await ana.settled()
        assert (run["status"], run["stop_reason"]) == ("cancelled", "user")
    async with open_runtime(include=[assistant("anyone", approval=True)]) as runtime:
        cy = await runtime.find("cy")
        await cy.approve()
        assert (await cy.settled())["waits"][0]["kind"] == "diverged"  # It has other instructions.


async def test_another_worker_leaves_a_run_to_the_live_process_that_has_its_object(open_runtime):
    def flow_of(user):
        @hames.workflow
        async def flow(ctx):
            await ctx.wait("go")
            return user

        return flow

    async with open_runtime(include=[flow_of("the project")], worker=True) as other:
        async with open_runtime() as runtime:
            for id in "abcdef":
                await (await runtime.start(flow_of("ana"), id=id)).settled()
            for id in "abcde":
                handle = await other.find(id)
                await handle.signal("go")
                assert await handle.result() == "ana"
        handle = await other.find("f")
        await handle.signal("go")
        assert await handle.result() == "the project"


async def test_no_roles_are_no_permissions_and_leaving_them_out_is_trusted_code(runtime):
    agent = assistant("bo", permission="vault:open")
    with pytest.raises(hames.UsageError, match="bo lacks the permission run:assistant"):
        await runtime.run(agent, message="Hi", user="bo", roles=[])
    assert await runtime.run(agent, message="Hi", user="bo") == all_of("bo")


@pytest.mark.parametrize(("role", "code"), [("member", "not_found"), ("reader", "forbidden")])
async def test_a_user_cannot_take_a_turn_in_anothers_thread(project, open_runtime, role, code):
    project.write({"hames.toml": ROLES})
    agent = hames.Agent("echo", model=ScriptedModel(lambda request: str(len(request.messages))))
    async with open_runtime() as runtime:
        await runtime.run(agent, message="My secret", thread="t", user="alice", roles=["member"])
        with pytest.raises(hames.UsageError) as raised:
            await runtime.run(agent, message="What did she say?", thread="t", user="bob", roles=[role])
    assert raised.value.code == code


async def test_a_revoked_key_takes_its_role_from_a_run_on_any_worker(project):
    @hames.tool(effect="read", permission="orders:read")
    def orders() -> str:
        return "all the orders"

    @hames.workflow
    async def flow(ctx):
        await ctx.wait("go")
        return await ctx.tool("orders")

    project.write({"hames.toml": ROLES})
    project.objects = [orders, flow]
    async with Served(project) as server:
        run = await (await server.client("ana", "member")).start("flow")
        [key] = await server.engine.store.keys.all()
        await server.engine.store.keys.revoke(key.id)
    await project.restart()
    async with hames.Runtime(project.folder, include=project.objects, worker=True) as runtime:
        handle = await runtime.find(run["id"])
        await handle.signal("go")
        assert (await handle.settled())["error"]["code"] == "forbidden"


@pytest.mark.parametrize("kind", ["header", "tool call", "closure"])
async def test_a_cached_reply_is_only_for_the_same_request(project, site, kind):
    policy, state = {"effect": "read", "retries": 0, "fallback": {"cache": "1h"}}, {"is_up": True}
    site.routes["/"] = lambda request: f"mail of {request.headers['X-User']}" if state["is_up"] else 503
    headers = "headers: {X-User: '{{ run.user }}'}, retries: 0, fallback: {cache: 1h}"
    project.write({"tools/remote.yaml": f"{{name: remote, endpoint: '{site.url}/', method: GET, {headers}}}"})

    def read(user):
        if not state["is_up"]:
            raise hames.ToolError("down")
        return f"mail of {user}"

    @hames.tool(**policy)
    def shared(call: hames.ToolCall) -> str:
        return read(call.user)

    def flow_of(user):
        own = hames.tool(lambda: read(user), name="own", **policy)

        @hames.workflow
        async def flow(ctx):
            return await ctx.tool({"header": "remote", "tool call": shared, "closure": own}[kind])

        return flow

    flows = {user: flow_of(user) for user in ("alice", "bob")}
    async with hames.Runtime(project.folder) as runtime:
        assert await runtime.run(flows["alice"], user="alice") == "mail of alice"
        state["is_up"] = False
        assert await runtime.run(flows["alice"], user="alice") == "mail of alice"
        with pytest.raises(hames.RunError):
            await runtime.run(flows["bob"], user="bob")


async def test_a_cached_reply_is_not_shared_by_tools_that_differ_only_in_a_default(runtime):
    @hames.workflow
    async def balance(ctx, user: str):
        @hames.tool(effect="read", retries=0, fallback={"cache": "1h"})
        def look(who: str = user) -> str:
            if who == "bob":
                raise hames.ToolError("the bank is down")
            return f"{who} has 5"

        return await ctx.tool(look)

    assert await runtime.run(balance, {"user": "alice"}) == "alice has 5"
    await runtime._engine.tool_hub.background.finish()
    with pytest.raises(hames.RunError, match="the bank is down"):
        await runtime.run(balance, {"user": "bob"})


async def test_a_double_click_leaves_a_run_under_way_with_its_first_object(runtime):
    has_begun, may_park = asyncio.Event(), asyncio.Event()

    def flow_of(request):
        async def begin():
            has_begun.set()
            await may_park.wait()

        @hames.workflow
        async def checkout(ctx):
            await ctx.step("begin", begin, effect="read")
            await ctx.wait("go")
            return request

        return checkout

    first = await runtime.start(flow_of("first"), id="order")
    await has_begun.wait()
    await runtime.start(flow_of("second"), id="order")
    may_park.set()
    await first.settled()
    await first.signal("go")
    assert await first.result() == "first"
