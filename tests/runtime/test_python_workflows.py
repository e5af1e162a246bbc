import asyncio
import datetime
import decimal
import threading
from dataclasses import dataclass
from typing import Annotated, Any

import pytest

import hames
from hames.testing import MovableClock, ScriptedModel


@pytest.fixture
def clock():
    return MovableClock()


@pytest.fixture
async def runtime(tmp_path, clock):
    async with hames.Runtime(tmp_path, clock=clock) as opened:
        yield opened


async def test_finished_steps_do_not_run_again_after_a_restart(tmp_path):
    loads = []

    def load(vendor):
        loads.append(vendor)
        return {"id": 7, "since": datetime.date(2020, 1, 2), "limit": decimal.Decimal("1.10")}

    @hames.workflow
    async def onboard(ctx: hames.Context, vendor: str):
        record = await ctx.step("load", load, vendor, effect="read")
        return [record, ctx.now().year > 2000, await ctx.wait("papers", timeout="7d"), ctx.user]

    async with hames.Runtime(tmp_path) as runtime:
        waiting = await (await runtime.start(onboard, {"vendor": "acme"}, id="a", user="ana")).settled()
    assert (waiting["status"], waiting["tasks"]["papers"]) == ("waiting", "waiting")
    async with hames.Runtime(tmp_path, include=[onboard]) as runtime:
        handle = await runtime.find("a")
        await handle.signal("papers", "签好了")
        assert await handle.result() == [{"id": 7, "since": "2020-01-02", "limit": "1.10"}, True, "签好了", "ana"]
    assert loads == ["acme"]


async def test_a_started_run_goes_on_with_nobody_awaiting_it(runtime, clock):
    woke = asyncio.Event()

    async def wake():
        woke.set()

    @hames.workflow
    async def nap(ctx):
        await ctx.sleep("1h")
        await ctx.step("wake", wake, effect="read")

    handle = await runtime.start(nap)
    while (await handle.show())["status"] != "waiting":
        await asyncio.sleep(0)
    clock.advance("1h")
    await woke.wait()


async def test_a_wait_times_out(runtime, clock):
    @hames.workflow
    async def patient(ctx):
        try:
            return await ctx.wait("papers", timeout="7d")
        except hames.WaitTimeout:
            return "too late"

    handle = await runtime.start(patient)
    await handle.settled()
    clock.advance("8d")
    assert await handle.result() == "too late"


@pytest.mark.parametrize("annotation", [int, "int", "decimal.Decimal", dict[str, Any]])
async def test_a_forgotten_ctx_is_named(runtime, annotation):
    @hames.workflow
    async def double(x: annotation):
        return x * 2

    with pytest.raises(hames.UsageError, match=r"double lacks its ctx: put `ctx: hames.Context` first, before `x: "):
        await runtime.start(double, {"x": 1})


@pytest.mark.parametrize("annotation", ["hames.Context", "OnlyForTypeCheckers", Annotated[hames.Context, ""], Any])
async def test_the_context_may_have_any_name_and_spelling(runtime, annotation):
    @hames.workflow
    async def double(context: annotation, x: int):
        return x * 2

    assert await (await runtime.start(double, {"x": 1})).result() == 2


async def test_params_are_checked_and_given_as_their_types(runtime):
    @dataclass
    class Order:
        due: datetime.date

    @hames.workflow
    async def typed(ctx, order: Order, scan: hames.File, copies: int = 2):
        return [order.due.year, scan.data.decode(), copies]

    scan = hames.File(b"hello", "a.txt", "text/plain")
    assert await runtime.run(typed, {"order": Order(datetime.date(2030, 1, 1)), "scan": scan}) == [2030, "hello", 2]
    with pytest.raises(hames.UsageError, match="copies"):
        await runtime.run(typed, {"order": {"due": "2030-01-01"}, "scan": scan, "copies": "many"})


async def test_an_id_names_one_request(runtime):
    calls = []

    @hames.workflow
    async def once(ctx, n):
        return await ctx.step("note", lambda: calls.append(n) or n, effect="once")

    assert await asyncio.gather(*(runtime.run(once, {"n": 1}, id="x") for _ in range(3))) == [1, 1, 1]
    with pytest.raises(hames.UsageError, match="another request"):
        await runtime.run(once, {"n": 2}, id="x")
    assert calls == [1]


async def test_gather_and_map_run_side_by_side_and_keep_positions(runtime):
    barrier = threading.Barrier(3, timeout=30)

    def meet(value):
        barrier.wait()
        return value

    @hames.workflow
    async def fan(ctx):
        async def double(n):
            return 2 * await ctx.step("meet", meet, n, effect="read")

        gathered = await ctx.gather(*(ctx.step("meet", meet, letter, effect="read") for letter in "abc"))
        return [gathered, await ctx.map(double, range(6), concurrency=3)]

    assert await runtime.run(fan) == [["a", "b", "c"], [0, 2, 4, 6, 8, 10]]


async def test_a_bare_asyncio_task_may_take_no_step(runtime):
    @hames.workflow
    async def stray(ctx):
        await asyncio.gather(ctx.step("a", int, effect="read"))

    with pytest.raises(hames.RunError, match=r"ctx\.gather"):
        await runtime.run(stray)


async def test_a_failed_run_is_retried_from_its_failed_step(runtime):
    paid, replies = [], [OSError("disk"), "fine"]

    def flaky():
        if isinstance(reply := replies.pop(0), Exception):
            raise reply
        return reply

    @hames.workflow
    async def job(ctx):
        await ctx.step("pay", paid.append, 5, effect="once")
        return await ctx.step("flaky", flaky, effect="read")

    handle = await runtime.start(job)
    with pytest.raises(hames.RunError, match="OSError: disk") as failure:
        await handle.result()
    assert failure.value.run["error"]["path"] == "flaky"
    await handle.retry()
    assert (await handle.result(), paid) == ("fine", [5])


async def test_a_value_with_no_encoding_is_named_and_its_effect_is_not_repeated(runtime):
    calls = []

    @hames.workflow
    async def leak(ctx):
        await ctx.step("open", lambda: calls.append(1) or {"handle": threading.Lock()}, effect="once", retries=3)

    handle = await runtime.start(leak)
    for _ in range(2):
        with pytest.raises(hames.RunError, match=r"open: output\.handle is a lock"):
            await handle.result()
        await handle.retry()
    assert calls == [1]


def versions(paid):
    @hames.workflow(name="pay")
    async def first(ctx):
        await ctx.step("charge", paid.append, 5, effect="once")
        return await ctx.wait("go")

    @hames.workflow(name="pay")
    async def renamed(ctx):
        await ctx.step("bill", paid.append, 5, effect="once")

    @hames.workflow(name="pay")
    async def other_amount(ctx):
        await ctx.step("charge", paid.append, 6, effect="once")

    @hames.workflow(name="pay")
    async def broken(ctx):
        raise NameError("typo")

    @hames.workflow(name="pay")
    async def patched(ctx):
        if ctx.patched("fee"):
            await ctx.step("fee", paid.append, 1, effect="once")
        return await first(ctx)

    return {each.function.__name__: each for each in (first, renamed, other_amount, broken, patched)}


@pytest.mark.parametrize("change", ["renamed", "other_amount", "broken"])
async def test_changed_code_blocks_the_run_until_it_is_mended(runtime, change):
    paid = []
    code = versions(paid)
    await (await runtime.start(code["first"], id="a")).settled()
    handle = await runtime.start(code[change], id="a")
    await handle.signal("go", "done")
    blocked = await handle.settled()
    assert (blocked["status"], [wait["kind"] for wait in blocked["waits"]]) == ("blocked", ["diverged"])
    await (await runtime.start(code["first"], id="a")).retry()
    assert (await handle.result(), paid) == ("done", [5])


async def test_patched_code_runs_in_new_runs_only(runtime):
    paid = []
    code = versions(paid)
    await (await runtime.start(code["first"], id="old")).settled()
    for id in ("old", "new"):
        handle = await runtime.start(code["patched"], id=id)
        await handle.settled()
        await handle.signal("go")
        await handle.result()
    assert paid == [5, 1, 5]


async def test_tools_models_and_agents_need_no_project(runtime):
    @hames.tool(effect="read")
    def find_order(order_id: str) -> dict:
        """Look up an order."""
        return {"id": order_id, "late": True}

    @dataclass
    class Tone:
        tone: str

    model = ScriptedModel({"tone": "bad"}, ScriptedModel.call("find_order", order_id="A17"), "It is late.")
    agent = hames.Agent("support", model=model, tools=[find_order])

    @hames.workflow
    async def handle(ctx):
        rated = await ctx.llm("Rate: {{ text }}", {"text": "{{ 1 + 1 }}"}, output=Tone, model=model)
        order = await ctx.tool(find_order, {"order_id": "A17"})
        return [rated.tone, order["late"], await ctx.agent(agent, "Where is A17?")]

    assert await runtime.run(handle) == ["bad", True, "It is late."]
    assert model.requests[0].prompt.startswith("Rate: {{ 1 + 1 }}")


async def test_a_model_is_refused_in_the_body_and_allowed_in_a_step(runtime):
    model = ScriptedModel("hello")

    @hames.workflow
    async def escaping(ctx):
        return await model.ask("Hi")

    @hames.workflow
    async def recorded(ctx):
        return await ctx.step("ask", model.ask, "Hi", effect="read")

    with pytest.raises(hames.RunError, match=r"ctx\.llm"):
        await runtime.run(escaping)
    assert await runtime.run(recorded) == "hello"


async def test_a_worker_goes_on_with_runs_that_another_process_left(tmp_path, clock):
    done = asyncio.Event()

    async def finish():
        done.set()

    @hames.workflow
    async def later(ctx):
        await ctx.wait("go")
        await ctx.step("finish", finish, effect="read")

    async with hames.Runtime(tmp_path) as runtime:
        await (await runtime.start(later, id="a")).settled()
    async with hames.Runtime(tmp_path) as runtime:
        handle = await runtime.find("a")
        await handle.signal("go")
        assert (await handle.settled())["status"] == "queued"
    async with hames.Runtime(tmp_path, include=[later], worker=True):
        await done.wait()


async def test_a_retried_run_goes_on_with_nobody_awaiting_it(runtime):
    failures, done = [OSError("disk")], asyncio.Event()

    async def flaky():
        if failures:
            raise failures.pop()
        done.set()

    @hames.workflow
    async def job(ctx):
        await ctx.step("flaky", flaky, effect="read")

    handle = await runtime.start(job)
    assert (await handle.settled())["status"] == "failed"
    await handle.retry()
    await done.wait()


async def test_ctx_llm_takes_the_options_of_model_ask(runtime):
    model = ScriptedModel("short", context_window=2000)

    @hames.workflow
    async def long(ctx):
        values = {"text": "word " * 5000}
        return await ctx.llm("{{ text }}", values=values, model=model, on_overflow="truncate", timeout="1m", retries=0)

    assert await runtime.run(long) == "short"
    assert len(model.requests[0].prompt) < 10_000
