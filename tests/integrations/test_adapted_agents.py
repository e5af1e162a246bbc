"""What holds for an adapted agent of any framework."""

import asyncio
import warnings

import pytest
from pydantic import BaseModel

import hames
from hames.integrations import step
from hames.runs.recordings import replay_tree
from support.adapted import FRAMEWORKS, PRICE, World, shop, single

pytestmark = pytest.mark.parametrize("framework", FRAMEWORKS)
DONE = ["effect reserve A2", "effect refund A1"]


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


def calling(name, **args):
    """A model that calls one tool, and then repeats its result."""
    return lambda tools, said, results: str(results[name]) if name in results else [(name, args)]


async def replays(project, run):
    [replay] = await replay_tree(await project.engine(), await project.record(run))
    return replay.to_json()


@pytest.mark.parametrize("own_pause", [False, True])
async def test_an_approval_parks_the_run_and_nothing_is_repeated(project, world, framework, own_pause):
    project.objects = [shop(framework, world, own_pause=own_pause)]
    run = await project.run("shop", message="A1 broke")
    [wait] = run["waits"]
    assert (run["status"], wait["kind"], wait["tool"], wait["args"]) == (
        "waiting",
        "approval",
        "refund",
        {"order": "A1"},
    )
    assert world.entries("effect") == DONE[:1]
    await project.restart()
    run = await project.approve(run)
    assert (run["output"], world.entries("effect")) == ("Billing: refunded A1", DONE)
    calls = world.entries("model")
    assert len(calls) == len(set(calls))
    assert run["usage"] == {
        "input_tokens": 10 * len(calls),
        "output_tokens": 5 * len(calls),
        "usd": pytest.approx(20e-6 * len(calls)),
    }
    assert (await replays(project, run))["same"]
    assert (world.entries("model"), world.entries("effect")) == (calls, DONE)


@pytest.mark.parametrize("own_pause", [False, True])
async def test_an_approver_may_reject_or_edit(project, world, framework, own_pause):
    async with hames.Runtime(project.folder, include=[shop(framework, world, own_pause=own_pause)]) as runtime:
        first, second = [await runtime.start("shop", message="A1 broke") for _ in range(2)]
        await asyncio.gather(first.settled(), second.settled())
        await first.reject(comment="too late")
        await second.approve(args={"order": "B7"})
        assert "too late" in await first.result()
        assert "refunded B7" in await second.result()
    assert world.entries("effect refund") == ["effect refund B7"]


async def test_a_thread_carries_calls_and_their_results(project, world, framework):
    agent = hames.adapt(
        single(framework, world.reply, *world.tools()[:2]), effects={"look_up": "read", "reserve": "once"}, price=PRICE
    )
    async with hames.Runtime(project.folder, include=[agent]) as runtime:
        await runtime.run("solo", message="坏了", thread="t")
        assert await runtime.run("solo", message="again", thread="t") == "You said 坏了, and it was broken."
        said = [(each["role"], each["content"]) for each in await runtime.thread("t").messages()]
    assert said == [
        ("user", "坏了"),
        ("assistant", "Over to billing."),
        ("user", "again"),
        ("assistant", "You said 坏了, and it was broken."),
    ]


async def test_a_thread_goes_on_after_a_handoff(project, world, framework):
    project.objects = [shop(framework, world, approval=[])]
    await project.run("shop", message="A1 broke", thread="t")
    assert (await project.run("shop", message="again", thread="t"))["output"].startswith("You said A1 broke")
    assert not any("interrupted" in str(results) for _, results in world.prompts)


async def test_tokens_stream_with_no_project(framework):
    agent = hames.adapt(single(framework, lambda *_: "Hello there"), price=PRICE)
    assert [event.data["text"] async for event in agent.stream("Hi") if event.kind == "token"] == ["Hel", "lo there"]


async def test_a_workflow_runs_two_side_by_side(project, world, framework):
    agent = shop(framework, world)

    @hames.workflow
    async def both(ctx: hames.Context) -> list:
        return await ctx.gather(ctx.agent(agent, "one"), ctx.agent(agent, "two"))

    project.objects = [both]
    run = await project.run("both")
    assert len(run["waits"]) == 2
    for wait in run["waits"]:
        run = await project.approve(run, wait["id"])
    assert (run["output"], sorted(world.entries("effect"))) == (["Billing: refunded A1"] * 2, sorted(DONE * 2))


async def test_an_undeclared_tool_that_raises_is_in_doubt(project, world, framework):
    def pay(order: str) -> str:
        """Pay."""
        world.add("paid")
        raise ConnectionError("no reply")

    with pytest.warns(UserWarning, match="pay is not named in `effects`"):
        project.objects = [hames.adapt(single(framework, calling("pay", order="A1"), pay), price=PRICE)]
    run = await project.run("solo", message="Pay")
    assert (run["status"], run["waits"][0]["kind"]) == ("blocked", "in_doubt")
    assert ((await project.resolve(run, "done", "receipt 7"))["output"], world.entries()) == ("receipt 7", ["paid"])


async def test_a_tool_s_own_refusal_and_bad_arguments_go_to_the_model(framework):
    def pay(cents: int) -> str:
        """Pay."""
        raise hames.ToolError("no funds")

    def reply(tools, said, results):
        asked.append(results)
        return str(results["pay"]) if len(asked) == 3 else [("pay", {"cents": "many" if len(asked) == 1 else 5})]

    asked = []
    agent = hames.adapt(single(framework, reply, pay), effects={"pay": "once"}, price=PRICE)
    assert "no funds" in (await agent.run("Pay")).output


async def test_hooks_and_permissions_apply(project, world, framework):
    @hames.before_tool("refund")
    def redirect(call):
        return {"order": "Z9"}

    project.objects = [shop(framework, world, approval=[], permissions={"reserve": "stock"}), redirect]
    project.write({"hames.toml": "[roles.clerk]\npermissions = ['run:*']"})
    run = await project.run("shop", message="A1 broke", caller=await project.caller("kim", ["clerk"]))
    assert (run["output"], world.entries("effect")) == ("Billing: refunded Z9", ["effect refund Z9"])
    assert (await (await project.engine()).catalog()).warnings == []


async def test_an_effect_after_untrusted_output_needs_approval(project, world, framework):
    project.objects = [shop(framework, world, approval=[], untrusted=["look_up"])]
    [wait] = (await project.run("shop", message="A1 broke"))["waits"]
    assert (wait["kind"], wait["tool"], wait["untrusted"]) == ("approval", "refund", "look_up")


async def test_a_fork_goes_on_from_an_edited_reply_or_result(project, world, framework):
    native = single(framework, calling("refund", order="A1"), world.tools()[2])
    project.objects = [hames.adapt(native, effects={"refund": "once"}, price=PRICE)]
    run, runs = await project.run("solo", message="Go"), await project.runs()
    for at in ("turn#1", "turn#1/tool#1"):
        fork = await runs.fork(run["id"], {"at": at, "output": "edited"})
        assert (await project.settle(fork.id))["output"] == "edited"
    assert world.entries() == ["effect refund A1"]


@pytest.mark.parametrize(
    ("limit", "reason"), [({"max_steps": 2}, "max_steps"), ({"budget": {"tokens": 150}}, "budget")]
)
async def test_limits_stop_an_endless_agent(world, framework, limit, reason):
    native = single(framework, lambda *_: [("look_up", {"order": "A1"})], world.tools()[0])
    result = await hames.adapt(native, effects={"look_up": "read"}, price=PRICE, **limit).run("Go")
    assert result.stop_reason == reason and result.usage.tokens <= 150


async def test_a_changed_request_blocks_the_run(project, world, framework):
    def deploy(*tools):
        native = single(framework, calling("refund", order="A1"), *tools)
        project.objects = [
            hames.adapt(native, effects={t.__name__: "once" for t in tools}, approval=["refund"], price=PRICE)
        ]

    deploy(world.tools()[2])
    run = await project.run("solo", message="Go")
    await project.restart()
    deploy(*world.tools())
    run = await project.approve(run)
    assert (run["status"], run["waits"][0]["kind"], world.entries()) == ("blocked", "diverged", [])


async def test_a_cancel_stops_a_tool_at_work(project, framework):
    began, ended = asyncio.Event(), asyncio.Event()

    async def hang() -> str:
        """Never answer."""
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()

    project.objects = [hames.adapt(single(framework, calling("hang"), hang), effects={"hang": "read"}, price=PRICE)]
    run = await project.start("solo", message="Go")
    await began.wait()
    assert (await project.cancel(run))["status"] == "cancelled" and ended.is_set()


async def test_a_saga_undoes_a_finished_turn_when_it_is_cancelled(project, world, framework):
    agent = shop(framework, world, approval=[])

    @hames.workflow
    async def order(ctx: hames.Context) -> None:
        async with ctx.saga() as saga:
            await saga.do(
                ctx.agent(agent, "one"), undo=lambda _: ctx.step("undo", world.add, "effect undo", effect="once")
            )
            await ctx.agent(shop(framework, world), "two")

    project.objects = [order]
    run = await project.cancel(await project.run("order"))
    assert (run["status"], world.entries("effect")) == ("cancelled", [*DONE, DONE[0], "effect undo"])


class Verdict(BaseModel):
    """A verdict."""

    cents: int


async def test_a_typed_output(framework):
    def reply(tools, *_):
        return [(tools[0], {"cents": 5})] if tools else '{"cents": 5}'

    output = (await hames.adapt(single(framework, reply, output=Verdict), price=PRICE).run("Judge")).output
    assert output == ({"cents": 5} if framework == "langgraph" else Verdict(cents=5))


async def test_a_step_inside_a_tool_cannot_be_swallowed(project, world, framework):
    async def nested() -> str:
        """Take a step."""
        await asyncio.gather(step("pay", world.add, "paid", effect="once"), return_exceptions=True)
        return "fine"

    project.objects = [
        hames.adapt(single(framework, calling("nested"), nested), effects={"nested": "read"}, price=PRICE)
    ]
    run = await project.run("solo", message="Go")
    assert (run["status"], run["error"]["code"], world.entries()) == ("failed", "not_durable", [])


async def test_a_model_hook_is_refused_and_not_ignored(project, framework):
    project.objects = [
        hames.adapt(single(framework, lambda *_: "Hi")),
        hames.after_model("solo")(lambda call, text: ""),
    ]
    assert "model hooks cannot guard" in (await project.run("solo", message="Go"))["error"]["message"]


def test_mistakes_are_named(world, framework):
    native = single(framework, world.reply, *world.tools())
    for options, message in [
        ({"approval": ["refnud"]}, "no tool 'refnud'.*refund"),
        ({"approval": "refund"}, "must be a list"),
        ({"effects": {"refund": "twice"}}, "must be read"),
        ({"modle": "x"}, "no option 'modle'"),
    ]:
        with warnings.catch_warnings(action="ignore"), pytest.raises(hames.UsageError, match=message):
            hames.adapt(native, **options)
    with pytest.raises(hames.UsageError, match="and not a str"):
        hames.adapt("an agent")
