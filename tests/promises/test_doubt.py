import asyncio
import json
import sys
import threading
from pathlib import Path

import openai
import pydantic
import pytest

import hames
from hames.store.maintenance.erasure import prune
from hames.testing import ScriptedModel
from support.server import Served
from support.stores import eventually

call = ScriptedModel.call


def kinds(run):
    return [wait["kind"] for wait in run["waits"]]


def calling(tool, args=None):
    @hames.workflow
    async def flow(ctx):
        return await ctx.tool(tool, args)

    return flow


async def refused_connection():
    raise ConnectionRefusedError


async def failed_ask():
    await ScriptedModel(hames.ModelError("no", code="bad_key")).ask("Write a receipt.")


async def bad_template():
    await ScriptedModel("unused").ask("{{ missing }}", {})


async def other_tool():
    @hames.tool(effect="once")
    def notify():
        raise hames.ToolError("nothing was sent")

    notify()


@pytest.mark.parametrize("later_line", [refused_connection, failed_ask, bad_template, other_tool])
@pytest.mark.parametrize("door", ["tool", "step"])
async def test_an_error_after_the_charge_leaves_it_in_doubt(runtime, later_line, door):
    charges = []

    async def charge():
        charges.append(1)
        await later_line()

    @hames.workflow
    async def as_step(ctx):
        await ctx.step("charge", charge, effect="once", retries=3)

    handle = await runtime.start(calling(hames.tool(charge, effect="once")) if door == "tool" else as_step)
    [wait] = (await handle.settled())["waits"]
    assert wait["kind"] == "in_doubt" and "in charge" in wait["traceback"]
    await handle.retry()
    assert (kinds(await handle.settled()), charges) == (["in_doubt"], [1])


async def test_an_error_that_is_raised_on_purpose_still_says_that_nothing_happened(runtime):
    @hames.tool(effect="once")
    async def charge():
        try:
            await failed_ask()
        except hames.ModelError as error:
            raise hames.ToolError("not charged") from error

    @hames.tool(effect="once")
    def decline():
        raise hames.ToolError("not charged")

    for tool in (charge, decline):
        run = await (await runtime.start(calling(tool))).settled()
        assert (run["status"], run["error"]["message"], run["waits"]) == ("failed", "not charged", [])


class SlowBank:
    """A charge blocks its thread until `release` is set. `look` tells the truth."""

    def __init__(self, **options):
        self.entered, self.release, self.started, self.charges = threading.Event(), threading.Event(), [], []

        @hames.tool(effect="once", reconcile="look", **options)
        def charge() -> str:
            self.started.append(1)
            self.entered.set()
            self.release.wait(60)
            self.charges.append(1)
            return "receipt"

        @hames.tool(effect="read")
        def look(key: str, args: dict) -> dict:
            return {"happened": bool(self.charges), "output": "found"}

        self.tools = [charge, look]


@pytest.fixture
def bank(project):
    bank = SlowBank(timeout=60)
    project.objects = [*bank.tools, calling("charge")]
    yield bank
    bank.release.set()


async def test_nothing_is_concluded_while_the_sending_thread_lives(project, bank):
    id = await project.start("flow")
    await asyncio.to_thread(bank.entered.wait)
    for _ in range(3):
        project.clock.advance("1h")
        await asyncio.sleep(0.05)
    run = await (await project.runs()).show(id)
    assert (run["status"], bank.started) == ("running", [1])
    assert "its thread is still running" in run["waits"][0]["message"]
    bank.release.set()
    assert ((await project.settle(id))["output"], bank.charges) == ("receipt", [1])


async def test_a_worker_that_loses_the_run_leaves_its_thread_in_doubt(project, bank):
    id = await project.start("flow")
    await asyncio.to_thread(bank.entered.wait)
    engine = await project.engine()
    project.clock.advance("1h")
    await engine.store.runs.take_from(engine.worker.id, project.clock.now())
    run = await project.settle(id)
    assert (kinds(run), bank.started) == (["in_doubt"], [1])
    assert "its thread may still send" in run["waits"][0]["message"]


@hames.tool(effect="read")
def deny(key: str, args: dict) -> dict:
    return {"happened": False}


async def test_a_thread_that_has_failed_is_sent_again_once_its_target_denies_it(project):
    charges = []

    @hames.tool(effect="once", reconcile="deny", timeout=60)
    def charge() -> str:
        charges.append(1)
        if len(charges) == 1:
            raise ConnectionResetError
        return "receipt"

    project.objects = [charge, deny, calling("charge")]
    run = await project.run("flow")
    assert (run["status"], charges) == ("waiting", [1])
    project.clock.advance("1h")
    assert ((await project.settle(run))["output"], charges) == ("receipt", [1, 1])


async def test_a_thread_that_fails_after_its_timeout_gets_a_deadline_from_then_on(project):
    entered, release, charges = threading.Event(), threading.Event(), []

    @hames.tool(effect="once", reconcile="deny", timeout=60)
    def charge() -> str:
        charges.append(1)
        entered.set()
        if len(charges) == 1 and release.wait(60):
            raise ConnectionResetError
        return "receipt"

    project.objects = [charge, deny, calling("charge")]
    id = await project.start("flow")
    await asyncio.to_thread(entered.wait)
    project.clock.advance("1h")
    await eventually(lambda: project.events(id, "wait.opened"))
    release.set()
    assert (kinds(await project.settle(id)), charges) == (["timer"], [1])
    project.clock.advance(61)
    assert ((await project.settle(id))["output"], charges) == ("receipt", [1, 1])


async def test_a_retry_after_a_forced_cancel_does_not_race_the_thread(project, bank):
    id = await project.start("flow")
    await asyncio.to_thread(bank.entered.wait)
    await project.cancel(id, force=True)
    project.clock.advance("1h")
    assert (kinds(await project.retry(id)), bank.started) == (["in_doubt"], [1])


async def test_a_cancel_lets_the_effect_in_flight_end_and_starts_nothing_more(runtime):
    entered, release, done = asyncio.Event(), asyncio.Event(), []

    async def charge():
        entered.set()
        await release.wait()
        done.append("charge")

    async def stopped():
        try:
            await asyncio.Event().wait()
        finally:
            release.set()

    @hames.workflow
    async def flow(ctx):
        try:
            await ctx.gather(ctx.step("charge", charge, effect="once"), ctx.step("think", stopped, effect="read"))
        finally:
            await ctx.step("ship", done.append, "ship", effect="once")

    handle = await runtime.start(flow)
    await entered.wait()
    await handle.cancel()
    run = await handle.settled()
    assert (run["status"], run["waits"], run["tasks"].get("ship"), done) == ("cancelled", [], None, ["charge"])


def test_a_forced_cancel_has_a_flag(project):
    assert "--force" in project.cli("cancel", "--help").stdout


class Desk:
    """An agent that pays, unless its history shows what became of the last payment."""

    def __init__(self):
        self.entered, self.release, self.payments = asyncio.Event(), asyncio.Event(), []

        @hames.tool(effect="once")
        async def pay() -> str:
            self.payments.append(1)
            self.entered.set()
            await self.release.wait()
            return "receipt 1"

        def reply(request):
            results = [message["content"] for message in request.messages if message["role"] == "tool"]
            return results[-1] if results and "interrupted" not in results[-1] else call("pay")

        self.agent = hames.Agent("desk", model=ScriptedModel(reply), tools=[pay])


@pytest.mark.parametrize(("resolution", "told"), [("done", "receipt 7"), ("retry", "not_made"), ("fail", "failed")])
async def test_the_next_turn_waits_for_a_doubt_and_then_hears_its_answer(runtime, resolution, told):
    desk = Desk()
    first = await runtime.start(desk.agent, message="Pay.", thread="t")
    await desk.entered.wait()
    await first.cancel(force=True)
    assert ((await first.settled())["stop_reason"], kinds(await first.show())) == ("user", ["in_doubt"])
    second = await runtime.start(desk.agent, message="Well?", thread="t")
    run = await second.settled()
    assert (run["status"], run["waits"][0]["blocked_by"]) == ("queued", first.id)
    await first.resolve(resolution, "receipt 7")
    assert told in await second.result()
    assert desk.payments == [1]


async def test_the_next_turn_hears_of_a_call_that_ended_during_the_cancel(runtime):
    desk = Desk()
    first = await runtime.start(desk.agent, message="Pay.", thread="t")
    await desk.entered.wait()
    await first.cancel()
    await asyncio.sleep(0.1)
    desk.release.set()
    assert (await runtime.run(desk.agent, message="Well?", thread="t"), desk.payments) == ("receipt 1", [1])


@pytest.mark.parametrize("handler", ["except", "finally"])
async def test_a_handler_is_held_while_a_siblings_effect_is_in_doubt(runtime, handler):
    lost, done = asyncio.Event(), []

    async def charge():
        lost.set()
        raise ConnectionResetError

    async def reserve():
        await lost.wait()
        await asyncio.sleep(0.05)
        raise hames.StepError("sold out")

    @hames.workflow
    async def flow(ctx):
        async def paying():
            try:
                await ctx.step("charge", charge, effect="once")
            finally:
                if handler == "finally":
                    await ctx.step("tell", done.append, "told", effect="once")

        try:
            await ctx.gather(paying(), ctx.step("reserve", reserve, effect="read"))
        except hames.StepError:
            if handler == "except":
                await ctx.step("tell", done.append, "told", effect="once")

    handle = await runtime.start(flow)
    assert (kinds(await handle.settled()), done) == (["in_doubt"], [])
    await handle.signal("anything")
    assert (kinds(await handle.settled()), done) == (["in_doubt"], [])
    await handle.resolve("done")
    await handle.result()
    assert done == ["told"] or handler == "finally"  # The failure may stop that branch first.


class Receipt(pydantic.BaseModel):
    id: str
    cents: int


@pytest.mark.parametrize("declared", ["type", "schema"])
async def test_a_resolution_must_fit_the_tools_schema(runtime, declared):
    async def typed() -> Receipt:
        raise ConnectionResetError

    async def plain():
        raise ConnectionResetError

    schema = {"schema": {"output": Receipt.model_json_schema()}}
    tool = hames.tool(typed, effect="once") if declared == "type" else hames.tool(plain, effect="once", **schema)
    handle = await runtime.start(calling(tool))
    await handle.settled()
    with pytest.raises(hames.UsageError, match="cents"):
        await handle.resolve("done", {"id": "r1", "cents": "many"})
    await handle.resolve("done", {"id": "r1", "cents": 5})
    assert await handle.result() == {"id": "r1", "cents": 5}


LOSSY = """
import hames

@hames.tool(effect="once", key="{{ args.order }}")
def charge(order: str) -> str:
    raise ConnectionResetError
"""


def test_the_command_line_says_where_a_doubt_arose_and_that_a_cancelled_run_sends_nothing(project):
    project.write({"tools/charge.py": LOSSY})
    assert "charge.py:6, in charge" in project.cli("tools", "call", "charge", "-p", "order=1", "--id", "a").stderr
    project.cli("cancel", "a")
    said = project.cli("resolve", "a", "--retry").stderr
    assert "did not happen" in said and "hames retry a" in said
    [withdrawn] = [each for each in project.cli("events", "a", "--json").json if each["kind"] == "step.withdrawn"]
    assert "did not happen" in withdrawn["data"]["reason"]


async def test_a_remote_command_leaves_a_run_that_waits_for_anothers_key(project):
    flow = "{dag: {name: pay}, tasks: [{name: pay, type: tool, tool: charge, args: {order: A}}]}"
    project.write({"tools/charge.py": LOSSY, "workflows/pay.yaml": flow})
    async with Served(project) as server:
        admin = await server.client()
        await admin.start("pay")
        remote = ("run", "pay", "--url", server.url, "--key", admin.key)
        assert (await asyncio.to_thread(project.cli, *remote, timeout=20)).returncode == 3


async def test_a_client_that_retries_by_itself_gets_one_turn(project):
    refunds, retried = [], asyncio.Event()

    @hames.tool(effect="once")
    async def refund() -> str:
        refunds.append(1)
        await retried.wait()
        return "refunded"

    def reply(request):
        return "Done." if request.messages[-1]["role"] == "tool" else call("refund")

    async def note(request):
        if request.headers["x-stainless-retry-count"] == "1":
            retried.set()

    project.objects = [hames.Agent("desk", model=ScriptedModel(reply), tools=[refund])]
    async with Served(project) as server:
        admin = await server.client()
        http = openai.DefaultAsyncHttpxClient(event_hooks={"request": [note]}, trust_env=False)
        options = {"base_url": f"{server.url}/v1", "api_key": admin.key, "timeout": 1, "max_retries": 5}
        async with openai.AsyncOpenAI(**options, http_client=http) as client:
            ask = {"model": "desk", "messages": [{"role": "user", "content": "Refund me."}]}
            first = await client.chat.completions.create(**ask)
            assert (first.choices[0].message.content, refunds) == ("Done.", [1])
            # That reply was delivered, so the same words are a new turn, even from a retry.
            again = await admin.post("/v1/chat/completions", json=ask, headers={"x-stainless-retry-count": "1"})
            assert (again.json()["id"] != first.id, refunds) == (True, [1, 1])


async def test_an_mcp_error_proves_nothing_and_other_arguments_under_its_key_need_approval(project):
    ledger, server = project.folder / "ledger", Path(__file__).parents[1] / "support/mcp_shop.py"
    shop = {"name": "shop", "mcp": [sys.executable, str(server), str(ledger), "current"], "key": "order of the day"}
    agent = "agent: {name: buyer, instructions: Buy., tools: [shop.order]}"
    project.write({"tools/shop.yaml": json.dumps(shop), "agents/buyer.yaml": agent})
    items = ("unicorn", "unicorn", "horse")
    model = project.models["default"] = ScriptedModel(*(call("shop.order", item=item) for item in items), "Bought.")
    run = await project.run("buyer", message="Go.")
    told = [json.loads(request.messages[-1]["content"])["error"] for request in model.requests[1:]]
    assert told[0] == told[1] and told[0]["details"] == {"may_have_taken_effect": True} and "took_effect" not in told[0]
    assert (kinds(run), run["waits"][0]["args"], ledger.exists()) == (["approval"], {"item": "horse"}, False)
    await project.restart()
    assert ((await project.approve(run))["output"], ledger.read_text()) == ("Bought.", "horse\n")


async def test_the_file_of_a_keyed_effect_belongs_to_every_run_that_shares_it(project):
    @hames.tool(effect="once", key="invoice")
    def invoice() -> hames.File:
        return hames.File(b"one invoice", "invoice.txt")

    project.write({"hames.toml": '[roles.member]\npermissions = ["run:*"]'})
    project.objects = [invoice, calling("invoice")]
    async with Served(project) as server:
        for name in ("ana", "bo", "cy"):
            user = await server.client(name, "member")
            file = (await user.start("flow"))["output"]
            assert (await user.get(f"/v1/files/{file['file']}")).content == b"one invoice"
            if name == "bo":
                assert await prune(server.engine.store, project.clock.now() + 1) == 2


async def test_an_agent_with_no_project_names_the_tool_whose_outcome_is_unknown():
    def look_up(order: str) -> str:
        raise ValueError("no such order")

    agent = hames.Agent("desk", model=ScriptedModel(call("look_up", order="A")), tools=[look_up])
    with pytest.raises(hames.HamesError, match=r"look_up.*ValueError: no such order.*effect="):
        await agent.run("Where is A?")


async def test_a_turn_that_was_cancelled_in_the_queue_can_be_retried_once_the_thread_is_free(runtime):
    desk = Desk()
    first = await runtime.start(desk.agent, message="Pay.", thread="t")
    second = await runtime.start(desk.agent, message="Well?", thread="t")
    await second.cancel()
    assert (await second.settled())["status"] == "cancelled"
    desk.release.set()
    await first.result()
    await second.retry()
    assert await asyncio.wait_for(second.result(), 20) == "receipt 1"


async def test_an_async_effect_that_awaits_a_cancelled_task_of_its_own_is_in_doubt(runtime):
    async def charge():
        (helper := asyncio.create_task(asyncio.Event().wait())).cancel()
        await helper

    @hames.workflow
    async def order(ctx):
        await ctx.step("charge", charge, effect="once")

    run = await (await runtime.start(order)).settled()
    assert (run["status"], run["waits"][0]["kind"]) == ("blocked", "in_doubt")
    assert "CancelledError" in run["waits"][0]["traceback"]
