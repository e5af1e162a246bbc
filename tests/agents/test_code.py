import json

import pytest

import hames
from hames.testing import ScriptedModel

call = ScriptedModel.call


@pytest.fixture
def script(shop):
    async def script(code, keys="", **options):
        shop.define(
            call("run_code", code=code), "Done.", keys=f'builtins = ["code", "files", "ask_user"]\n{keys}', **options
        )
        return await shop.say()

    return script


def report(shop):
    return json.loads(shop.results()[-1])


async def test_one_script_calls_many_tools_as_ordinary_steps(shop, script):
    code = """
orders = await asyncio.gather(*[find_order(order_id=f"A{n}") for n in range(50)])
print("read", len(orders))
pay = refund
{"total": sum(order["total"] for order in orders), "paid": await pay(amount=1)}
"""
    run = await script(code)
    assert report(shop) == {"value": {"total": 2000, "paid": {"refunded": 1}}, "printed": "read 50\n"}
    assert [event.path for event in await shop.project.events(run, "step.intent")] == ["turn#1/tool#1/tool#51"]
    assert len(shop.calls) == 51 and await shop.replays(run)


async def test_it_parks_half_way_and_goes_on_in_another_process_repeating_nothing(shop, script):
    code = """
import random, time
mark = f"{random.random()} {time.time()} {list({'x', 'yy', 'zzz', 'w'})} {hash('a')}"
await refund(amount=1)
await find_order(order_id=mark)
print(await refund(amount=500), await ask_user(question=mark))
"""
    run = await script(code)
    assert run["waits"][0]["path"] == "turn#1/tool#1/tool#3"
    await shop.project.restart()
    shop.project.clock.advance("1d")
    runs = await shop.project.runs()
    await runs.approve(run["id"], None, True, "Only 50.", {"amount": 50})
    [question] = (await shop.project.settle(run))["waits"]
    await runs.answer(run["id"], None, "Yes")
    run = await shop.project.settle(run)
    assert shop.calls == [("refund", 1), ("find_order", question["message"]), ("refund", 50)]
    assert report(shop)["printed"] == "{'refunded': 50} Yes\n" and "Only 50." in report(shop)["approvals"][0]
    assert await shop.replays(run)


async def test_the_script_cannot_catch_a_doubt(shop, script):
    @hames.tool(effect="once")
    def charge() -> str:
        raise OSError("the line went dead")

    shop.project.objects.append(charge)
    code = """
try:
    result = await charge()
except BaseException:
    result = await refund(amount=1)
finally:
    await refund(amount=2)
result
"""
    run = await script(code, tools=["charge", "refund"])
    assert (run["status"], shop.calls) == ("blocked", [])
    await shop.project.resolve(run, "done", "charged")
    assert report(shop)["value"] == "charged" and shop.calls == [("refund", 2)]


async def test_it_catches_a_refusal_and_reaches_only_the_agents_tools(shop, script):
    code = """
misuses = [lambda: find_order(order_id=1), lambda: find_order("A")]
for attempt in [*misuses, lambda: refund(amount=1), lambda: run_code(code="1")]:
    try:
        await attempt()
    except Exception as error:
        print(type(error).__name__, str(error)[:40])
"""
    await script(code, tools=["find_order"])
    kinds = [line.split()[0] for line in report(shop)["printed"].splitlines()]
    assert kinds == ["RuntimeError", "TypeError", "NameError", "NameError"] and shop.calls == []


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("print('before')\n1 / 0", "line 2"),
        ("def (", "SyntaxError"),
        ("while True:\n    try:\n        pass\n    except BaseException:\n        pass", "time limit of 0.2 s"),
        ("x = []\nwhile True:\n    x.append('a' * 10**6 + str(len(x)))", "memory limit of 20 MB"),
        (
            "while True:\n    try:\n        await find_order(order_id='A')\n    except BaseException:\n        pass",
            "3 tool calls",
        ),
        ("open('/etc/hostname').read()", "PermissionError"),
        ("import socket", "ModuleNotFoundError"),
        ("import os\nos.environ['PATH']", "Error"),
        ("def f():\n    return f()\nf()", "RecursionError"),
    ],
)
async def test_errors_and_limits_go_back_to_the_model(shop, script, code, message):
    run = await script(code, keys="code = { timeout = 0.2, memory_mb = 20, max_calls = 3 }")
    assert run["output"] == "Done." and message in report(shop)["error"]["message"] and len(shop.calls) <= 3
    assert await shop.replays(run)


@pytest.mark.parametrize(
    ("code", "value"),
    [
        ("float('nan')", "nan"),
        ("{(1, 2): 3}", "{(1, 2): 3}"),
        ("(1, {2})", [1, [2]]),
        ("x = 1", None),
        ("'订单'", "订单"),
    ],
)
async def test_any_value_can_be_shown(shop, script, code, value):
    await script(code)
    assert report(shop)["value"] == value


async def test_a_loop_variable_may_have_a_builtins_name(shop, script):
    await script(
        "[[id, type, len(open)] for id, (type, open) in [(1, (2, 'abc'))]] + [vars for vars in [type(1) == int]]"
    )
    assert report(shop)["value"] == [[1, 2, 3], True]


async def test_a_call_that_is_never_awaited_is_not_made_and_the_model_is_told(shop, script):
    await script("refund(amount=1)")
    assert shop.calls == [] and "did not await" in report(shop)["warning"]


async def test_a_scripts_results_reach_the_goal(shop, script):
    run = await script("await refund(amount=1)", keys='goal = "{{ results.refund is defined }}"')
    assert run["stop_reason"] == "goal"


async def test_it_calls_agents_and_tools_with_awkward_names():
    @hames.tool(effect="read", name="stock-level")
    def level() -> int:
        return 7

    @hames.tool(effect="read")
    def filter(text: str) -> str:
        return text.upper()

    clerk = hames.Agent("clerk", model=ScriptedModel("hello"))
    code = "[await stock_level(), await filter(text=await clerk(message='Hi'))]"
    model = ScriptedModel(call("run_code", code=code), lambda request: request.prompt)
    result = await hames.Agent("a", model=model, tools=[level, filter, clerk], builtins=["code"]).run("Go")
    assert json.loads(result.output)["value"] == [7, "HELLO"]
    assert model.requests[0].tools[0]["description"] == 'Returns: {"type":"integer"}'


async def test_a_fork_inside_a_script_has_its_files_and_repeats_no_effect(shop):
    code = """
await write_file(path="a", content="1")
await refund(amount=1)
await edit_file(path="a", old_text="1", new_text="12")
await refund(amount=2)
"""
    shop.define(call("run_code", code=code), lambda _: "Done.", keys='builtins = ["code", "files"]')
    fork = await shop.fork(await shop.say(), "turn#1/tool#1/tool#3")
    assert await shop.files(fork) == {"a": b"12"} and shop.calls == [("refund", 1), ("refund", 2)]


async def test_a_resumed_script_that_ends_short_of_its_recorded_calls_blocks_its_run(shop):
    def agent(max_calls):
        model = ScriptedModel(call("run_code", code="await refund(amount=1)\nawait refund(amount=500)"), "Done.")
        return hames.Agent("clerk", model=model, tools=["refund"], builtins=["code"], code={"max_calls": max_calls})

    shop.project.objects.append(agent(2))
    run = await shop.project.run("clerk", message="Go")
    await shop.project.restart()
    shop.project.objects[-1] = agent(1)
    [wait] = (await shop.project.approve(run))["waits"]
    assert wait["kind"] == "diverged" and "made more calls before" in wait["message"] and len(shop.calls) == 1


async def test_a_script_that_fails_lists_the_effects_that_it_did(shop, script):
    await script(
        "await asyncio.gather(refund(amount=1), refund(amount='x'), find_order(order_id='A'), refund(amount=3))"
    )
    done = report(shop)["error"]["details"]["effects_done"]
    assert done == [f'refund {{"amount": {n}}} gave {{"refunded": {n}}}' for n in (1, 3)]


async def test_the_turn_after_a_cancelled_script_is_told_of_its_effects(shop):
    shop.define(
        call("run_code", code="await refund(amount=4)\nawait refund(amount=500)"), "Done.", keys='builtins = ["code"]'
    )
    await shop.project.cancel(await shop.say(thread="t"))
    await shop.say(thread="t")
    assert report(shop)["error"]["details"] == {"effects_done": ['refund {"amount": 4}']}
