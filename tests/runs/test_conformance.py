"""What every implementation of `Runs` must do. Each test runs against the local service and over HTTP."""

import asyncio
import contextlib

import pytest

import hames
from hames.errors import Conflict, Forbidden, NotFound, UsageError
from hames.runs import remote
from hames.runs.caller import key_holder
from hames.runs.service import RunService
from hames.testing import ScriptedModel
from support.server import Served

FILES = {
    "hames.toml": """
        [roles.member]
        permissions = ["run:*", "orders:*"]
        [roles.greeter]
        permissions = ["run:greet", "tools:call"]
        [roles.reader]
        permissions = ["runs:read", "run:*"]
        [roles.manager]
        permissions = ["runs:manage", "run:*"]
        [roles.finance]
        permissions = ["runs:read", "refunds:approve"]
        [roles.app]
        permissions = ["users:act", "runs:manage", "run:*"]
    """,
    "tools/shop.py": """
        import hames

        @hames.tool(effect="once", permission="orders:refund", approval={"permission": "refunds:approve"})
        def refund(order: str) -> str:
            return f"refunded {order}"

        @hames.tool(effect="once")
        def charge() -> int:
            raise OSError("the line went dead")

        @hames.tool(effect="read", permission="orders:read")
        def find_order(order: str) -> str:
            return f"{order} has shipped"
    """,
    "workflows/greet.yaml": """
        dag: {name: greet, params: {type: object, required: [who]}, output: "{{ text }}"}
        tasks: [{name: text, type: value, value: "{{ params.who }}"}]
    """,
    "workflows/returns.yaml": """
        dag: {name: returns, output: "{{ pay }}"}
        tasks:
          - {name: parcel, type: wait, schema: {type: string}}
          - {name: pay, type: tool, tool: refund, args: {order: "{{ parcel }}"}}
    """,
    "workflows/order.yaml": """
        dag: {name: order, output: "{{ pay }}"}
        tasks: [{name: pay, type: tool, tool: charge}]
    """,
    "workflows/nap.yaml": """
        dag: {name: nap}
        tasks: [{name: rest, type: sleep, duration: 1h}]
    """,
    "agents/helper.yaml": "agent: {name: helper, instructions: Help., tools: [refund]}",
}


def reply(request):
    return ScriptedModel.call("refund", order="A") if request.prompt == "refund" else "Hello"


@pytest.fixture(params=["local", "http"])
async def runs_of(request, project, store_url):
    """Gives the `Runs` of a user with these roles. With `acting_for`, the user is an application."""
    project.write(FILES | {"hames.toml": f'        store = "{store_url}"' + FILES["hames.toml"]})
    project.models["default"] = ScriptedModel(reply)
    async with Served(project) as server, contextlib.AsyncExitStack() as opened:
        keys, settings = server.engine.store.keys, server.engine.settings

        async def runs_of(user, *roles, tenant="default", acting_for=None):
            key = await keys.create(tenant, user, roles)
            if request.param == "http":
                return await opened.enter_async_context(remote.connect(server.url, key, acting_for))
            caller = key_holder(settings, await keys.find(key), None)
            return RunService(server.engine, caller.acting_for(settings, acting_for, None) if acting_for else caller)

        yield runs_of


@pytest.fixture
async def ana(runs_of):
    return await runs_of("ana", "member")


@pytest.fixture
async def admin(runs_of):
    return await runs_of("root", "admin")


async def rested(runs, id):
    return await runs.follow(id, lambda _: None)


async def run(runs, *args, **options):
    return await rested(runs, (await runs.start(*args, **options)).id)


async def waiting_for_approval(runs):
    id = (await run(runs, "returns"))["id"]
    await runs.signal(id, "parcel", "A17")
    return await rested(runs, id)


async def test_following_gives_every_event_once_and_then_the_run(ana):
    started, heard = await ana.start("greet", {"who": "世界"}), []
    ended = await ana.follow(started.id, heard.append)
    assert (started.name, ended["status"], ended["output"], ended["user"]) == ("greet", "succeeded", "世界", "ana")
    assert (heard[0]["kind"], heard[-1]["kind"]) == ("run.started", "run.ended")
    assert heard == await ana.events(started.id)
    assert ended == await ana.show(started.id)


async def test_an_id_gives_one_run_and_only_for_the_same_request(ana):
    twice = await asyncio.gather(*(ana.start("greet", {"who": "a"}, id="a/1") for _ in range(2)))
    assert [each.id for each in twice] == ["a/1", "a/1"]
    with pytest.raises(Conflict):
        await ana.start("greet", {"who": "b"}, id="a/1")
    assert len(await ana.newest(10)) == 1


async def test_a_bad_start_stores_nothing(ana):
    assert (await ana.params_schema("greet"))["required"] == ["who"]
    with pytest.raises(NotFound, match="greet"):
        await ana.start("gret")
    with pytest.raises(UsageError, match="who"):
        await ana.start("greet")
    with pytest.raises(UsageError, match="scheduled"):
        await ana.start("greet", {"who": "a"}, id="schedule:greet:1")
    assert await ana.newest(10) == []


async def test_lists_are_newest_first_and_filtered(ana):
    ids = [(await run(ana, name, {"who": "a"}))["id"] for name in ("greet", "returns", "greet")]
    assert [each["id"] for each in await ana.newest(2)] == ids[:0:-1]
    assert [each["id"] for each in await ana.newest(9, statuses=["waiting"])] == [ids[1]]
    assert [each["id"] for each in await ana.newest(9, name="greet")] == ids[::-2]


async def test_a_signal_must_fit_and_an_approval_is_used_once(ana, admin):
    id = (await run(ana, "returns"))["id"]
    with pytest.raises(UsageError, match="schema"):
        await ana.signal(id, "parcel", 5)
    await ana.signal(id, "parcel", "A17")
    [wait] = (await rested(ana, id))["waits"]
    await admin.approve(id, wait["path"], True)
    with pytest.raises(Conflict):
        await admin.approve(id, wait["id"], False)
    assert (await rested(ana, id))["output"] == "refunded A17"


async def test_a_cancelled_run_goes_on_when_it_is_retried(ana):
    id = (await run(ana, "returns"))["id"]
    await ana.cancel(id)
    assert (await rested(ana, id))["status"] == "cancelled"
    with pytest.raises(Conflict):
        await ana.cancel(id)
    await ana.retry(id)
    assert (await rested(ana, id))["waits"][0]["signal"] == "parcel"


async def test_a_doubt_is_resolved_with_a_fitting_output_by_whoever_may(ana, admin):
    blocked = await run(ana, "order")
    assert (blocked["status"], blocked["waits"][0]["kind"]) == ("blocked", "in_doubt")
    with pytest.raises(Forbidden, match="runs:resolve"):
        await ana.resolve(blocked["id"], None, "done", 7)
    with pytest.raises(UsageError, match="schema"):
        await admin.resolve(blocked["id"], None, "done", "seven")
    assert await admin.resolve(blocked["id"], None, "done", 7) == []
    assert (await rested(ana, blocked["id"]))["output"] == 7


async def test_a_follower_sits_through_a_timer(ana, project):
    heard = asyncio.Queue()
    following = asyncio.create_task(ana.follow((await ana.start("nap")).id, heard.put_nowait))
    while (await heard.get())["kind"] != "run.parked":
        pass
    project.clock.advance(3600)
    assert (await following)["status"] == "succeeded"


async def test_a_turn_behind_one_that_needs_someone_is_at_rest(ana, admin):
    first = await run(ana, "helper", message="refund", thread="t")
    second = await run(ana, "helper", message="Well?", thread="t")
    assert (first["status"], second["status"]) == ("waiting", "queued")
    await admin.approve(first["id"], None, True)
    assert (await rested(ana, second["id"]))["output"] == "Hello"


async def test_starting_and_calling_need_their_permissions(runs_of, ana, admin):
    greeter = await runs_of("gil", "greeter")
    for refused, permission in (
        (greeter.start("returns"), "run:returns"),
        (greeter.params_schema("returns"), "run:returns"),
        (greeter.call_tool("find_order", {"order": "A"}), "orders:read"),
        (ana.call_tool("find_order", {"order": "A"}), "tools:call"),
        (ana.tool_schema("find_order"), "tools:call"),
    ):
        with pytest.raises(Forbidden, match=permission):
            await refused
    assert await admin.newest(9) == []
    assert "find_order" in [tool["name"] for tool in await admin.tools()]
    assert (await rested(admin, (await admin.call_tool("find_order", {"order": "A"})).id))["output"] == "A has shipped"


def steering(runs, id):
    return runs.signal(id, "parcel", "A"), runs.cancel(id), runs.retry(id), runs.fork(id, {"at": "parcel"})


@pytest.mark.parametrize("who", ["another user", "another tenant", "an application's other user"])
async def test_what_is_someone_elses_does_not_exist(runs_of, ana, who):
    other = await {
        "another user": lambda: runs_of("bo", "member", "greeter"),
        "another tenant": lambda: runs_of("ana", "admin", tenant="other"),
        "an application's other user": lambda: runs_of("shop", "app", acting_for="bo"),
    }[who]()
    hers = await waiting_for_approval(ana)
    id = hers["id"]
    looking = other.show(id), other.events(id), rested(other, id)
    for refused in (*looking, *steering(other, id), other.approve(id, None, True), other.resolve(id, None, "fail")):
        with pytest.raises(NotFound):
            await refused
    assert await other.newest(9) == await other.newest(9, user="ana") == []
    assert await ana.show(id) == hers


async def test_reading_steering_and_approving_are_separate_rights(runs_of, ana):
    reader, manager, finance = [await runs_of(role, role) for role in ("reader", "manager", "finance")]
    id = (await waiting_for_approval(ana))["id"]
    assert [each["id"] for each in await reader.newest(9)] == [id]
    for refused in steering(reader, id):
        with pytest.raises(Forbidden, match="runs:manage"):
            await refused
    for runs in (ana, reader, manager):
        with pytest.raises(Forbidden, match="runs:approve or refunds:approve"):
            await runs.approve(id, None, True)
    await manager.cancel(id)
    await rested(ana, id)
    await manager.retry(id)
    await rested(ana, id)
    await finance.approve(id, None, True)
    assert (await rested(ana, id))["error"]["code"] == "forbidden"  # The manager may not refund.


async def test_a_thread_is_its_first_users(runs_of, ana):
    await run(ana, "helper", message="Hi", thread="t")
    with pytest.raises(NotFound):
        await (await runs_of("bo", "member")).start("helper", message="Hi", thread="t")
    with pytest.raises(Forbidden, match="runs:manage"):
        await (await runs_of("rey", "reader")).start("helper", message="Hi", thread="t")
    assert (await run(await runs_of("max", "manager"), "helper", message="Hi", thread="t"))["output"] == "Hello"


async def test_a_file_can_be_read_and_handed_on_only_by_who_sees_it(runs_of, ana):
    file = (await run(ana, "greet", {"who": hames.File(b"private", "a.txt")}))["output"]
    assert await ana.download(file) == b"private"
    assert (await run(ana, "greet", {"who": file}))["output"] == file
    bo = await runs_of("bo", "member")
    his = (await run(bo, "returns"))["id"]
    for refused in (bo.download(file), bo.start("greet", {"who": file}), bo.signal(his, "other", [file])):
        with pytest.raises(NotFound, match="no file"):
            await refused


async def test_a_fork_with_another_outcome_needs_the_right_to_resolve(ana, admin):
    id = (await run(ana, "greet", {"who": "a"}))["id"]
    assert (await rested(ana, (await ana.fork(id, {"at": "text"})).id))["output"] == "a"
    with pytest.raises(Forbidden, match="runs:resolve"):
        await ana.fork(id, {"at": "text", "output": "b"})
    forked = await rested(ana, (await admin.fork(id, {"at": "text", "output": "b"})).id)
    assert (forked["output"], forked["user"]) == ("b", "ana")


async def test_an_application_is_recorded_beside_its_user(runs_of, ana):
    id = (await run(await runs_of("shop", "app", acting_for="ana"), "greet", {"who": "a"}))["id"]
    started = (await ana.events(id))[0]["data"]
    assert (started["by"], started["via"]) == ("ana", "shop")
