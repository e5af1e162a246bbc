import asyncio
import itertools
import json
from typing import Annotated

import pytest
from pydantic import Field

import hames
from hames.runs.service import RunService
from hames.testing import ScriptedModel

call = ScriptedModel.call


def new_orders():
    numbers = itertools.count()
    return lambda request: call("find_order", order_id=f"A{next(numbers)}")


def codes(results):
    return [json.loads(result)["error"]["code"] for result in results]


async def test_it_calls_a_tool_and_answers(shop):
    shop.define(call("find_order", order_id="A17"), "It cost 40.")
    run = await shop.say("Where is A17?")
    assert (run["status"], run["output"], run["stop_reason"]) == ("succeeded", "It cost 40.", "answered")
    assert [(message["role"], message["content"]) for message in shop.model.requests[-1].messages] == [
        ("system", "Help local."),
        ("user", "Where is A17?"),
        ("assistant", ""),
        ("tool", '{"id": "A17", "total": 40}'),
    ]
    steps = [event.path for event in await shop.project.events(run, "step.done") if ":" not in event.path]
    assert steps == ["turn#1", "turn#1/tool#1", "turn#2"]


async def test_calls_run_together_and_their_results_keep_call_order(shop):
    second_is_done = asyncio.Event()

    @hames.tool(effect="read")
    async def race(place: int) -> int:
        await second_is_done.wait() if place == 1 else second_is_done.set()
        return place

    shop.project.objects.append(race)
    shop.define([call("race", place=1), call("race", place=2)], "Done", tools=["race"])
    await shop.say()
    assert shop.results() == ["1", "2"]


async def test_mistakes_go_back_to_the_model(shop):
    shop.project.write({"hames.toml": '[roles.guest]\npermissions = ["run:support"]'})
    shop.define([call("find_ordr"), call("find_order", order_id=5), call("refund", amount=1)], "Sorry")
    run = await shop.say(caller=await shop.project.caller("guest", ["guest"]))
    assert codes(shop.results()) == ["unknown_tool", "bad_arguments", "forbidden"]
    assert "did you mean 'find_order'" in shop.results()[0]
    assert (run["status"], shop.calls, shop.offered()) == ("succeeded", [], ["find_order"])


async def test_two_approvals_answered_in_reverse_each_reach_their_own_call(shop):
    shop.define([call("refund", amount=200), call("refund", amount=300)], "One of two")
    run = await shop.say()
    waits = {wait["args"]["amount"]: wait["id"] for wait in run["waits"]}
    await shop.project.approve(run, waits[300])
    await shop.project.restart()
    run = await shop.project.approve(run, waits[200], approved=False)
    assert (run["status"], shop.calls) == ("succeeded", [("refund", 300)])
    assert codes(shop.results()[:1]) == ["rejected"] and shop.results()[1] == '{"refunded": 300}'


async def test_a_goal_forces_a_closing_summary_with_no_tools(shop):
    shop.define(call("refund", amount=5), "Refunded 5.", keys='goal = "{{ results.refund is defined }}"\nmax_steps = 1')
    run = await shop.say()
    assert (run["status"], run["stop_reason"], run["output"], shop.offered()) == (
        "succeeded",
        "goal",
        "Refunded 5.",
        [],
    )


async def test_max_steps_fails_with_the_work_so_far(shop):
    shop.define(new_orders(), keys="max_steps = 3")
    run = await shop.say()
    assert (run["status"], run["stop_reason"], len(shop.model.requests)) == ("failed", "max_steps", 3)
    assert run["output"]["results"] == {"find_order": {"id": "A2", "total": 40}}


async def test_the_token_budget_is_never_overspent(shop):
    shop.define(new_orders(), keys="budget = {tokens = 1500}")
    run = await shop.say()
    assert (run["status"], run["stop_reason"]) == ("failed", "budget")
    assert 0 < run["usage"]["input_tokens"] + run["usage"]["output_tokens"] <= 1500


async def test_working_time_is_a_budget(shop):
    @hames.tool(effect="read", timeout="1h")
    async def dawdle() -> None:
        shop.project.clock.advance(40)

    shop.project.objects.append(dawdle)
    shop.define(lambda request: call("dawdle"), tools=["dawdle"], keys='timeout = "1m"')
    run = await shop.say()
    assert (run["stop_reason"], len(shop.model.requests)) == ("budget", 2)


@pytest.mark.parametrize("limit", ["max_steps = 2", "budget = {tokens = 1500}"])
async def test_a_person_lets_it_go_on_and_then_stops_it(shop, limit):
    shop.define(new_orders(), keys=f'on_limit = "ask"\n{limit}')
    run = await shop.say()
    before = len(shop.calls)
    await shop.project.restart()
    run = await shop.project.approve(run)
    assert run["status"] == "waiting" and len(shop.calls) == len(set(shop.calls)) > before
    run = await shop.project.approve(run, approved=False)
    assert (run["status"], run["stop_reason"]) == ("failed", "user")


@pytest.mark.parametrize("orders", ["A", "AB"])
async def test_the_same_calls_with_the_same_results_get_a_warning_and_then_a_stop(shop, orders):
    cycle = itertools.cycle(orders)
    shop.define(lambda request: call("find_order", order_id=next(cycle)))
    run = await shop.say()
    assert (run["status"], run["stop_reason"], len(shop.calls)) == ("failed", "loop", 4 + len(orders))
    assert "repeating" in shop.text() and "repeating" not in shop.text(2)


async def test_declared_polling_is_no_loop(shop):
    shop.project.objects.append(hames.tool(name="status", effect="read", polling=True)(lambda: "pending"))
    shop.define(*[call("status")] * 8, "Still pending", tools=["status"])
    assert (await shop.say())["stop_reason"] == "answered"


async def test_a_new_message_redirects_it_before_its_calls_are_made(shop):
    async def think_while_the_user_types(request):
        engine = await shop.project.engine()
        await RunService(engine).signal("r", "message", "Make it 200")
        return call("refund", amount=5)

    shop.define(think_while_the_user_types, call("refund", amount=200), "Refunded")
    run = await shop.say(id="r")
    assert codes(shop.results()) == ["not_made"] and shop.model.requests[-1].prompt == "Make it 200"
    await shop.project.restart()
    assert ((await shop.project.approve(run))["status"], shop.calls) == ("succeeded", [("refund", 200)])


async def test_its_output_follows_the_schema(shop):
    shop.define("no JSON", {"total": 40}, keys='output_schema = {type = "object", required = ["total"]}')
    assert (await shop.say())["output"] == {"total": 40}


async def test_a_model_with_no_native_tools_works_through_a_schema(shop):
    shop.define({"tool": "find_order", "args": {"order_id": "A1"}}, {"answer": "Found"}, tool_calls="schema")
    assert ((await shop.say())["output"], shop.calls, shop.offered()) == ("Found", [("find_order", "A1")], [])


@pytest.mark.parametrize("closing", [{"answer": "Refunded"}, "Refunded"])
async def test_such_a_model_can_only_answer_once_the_goal_holds(shop, closing):
    goal = 'goal = "{{ results.refund is defined }}"'
    shop.define({"tool": "refund", "args": {"amount": 5}}, closing, keys=goal, tool_calls="schema")
    assert (await shop.say())["output"] == "Refunded"
    assert [choice["required"] for choice in shop.model.requests[-1].output_schema["anyOf"]] == [["answer"]]


async def test_sub_agents_draw_on_their_parents_budget(shop):
    orders = new_orders()

    def reply(request):
        is_parent = request.messages[0]["content"] == "Help local."
        return [call("clerk", message=f"Task {number}") for number in range(3)] if is_parent else orders(request)

    shop.project.write({"agents/clerk.toml": '[agent]\nname = "clerk"\ntools = ["find_order"]'})
    shop.define(reply, tools=["clerk"], keys="budget = {tokens = 3000}")
    run = await shop.say()
    assert run["stop_reason"] == "budget" and shop.calls
    assert run["usage"]["input_tokens"] + run["usage"]["output_tokens"] <= 3000


async def test_an_agent_that_calls_itself_is_stopped_at_a_depth(shop):
    shop.define(
        lambda request: request.prompt if request.messages[-1]["role"] == "tool" else call("support", message="Again"),
        tools=["support"],
    )
    assert codes([(await shop.say())["output"]]) == ["too_deep"]


async def test_it_is_a_task_of_a_workflow(shop):
    task = '[[tasks]]\nname = "ask"\ntype = "agent"\nagent = "support"\nmessage = "Hi"'
    shop.project.write({"workflows/flow.toml": f'[dag]\nname = "flow"\n{task}'})
    shop.define(call("find_order", order_id="A1"), "Found")
    assert (await shop.project.run("flow"))["output"] == {"ask": "Found"}


async def test_a_retry_goes_on_from_a_failed_model_call(shop):
    shop.define(call("refund", amount=5), hames.ModelError("no", code="bad_request"), "Done")
    run = await shop.say()
    assert (run["status"], run["stop_reason"]) == ("failed", None)
    assert ((await shop.project.retry(run))["output"], shop.calls) == ("Done", [("refund", 5)])


async def test_images_in_params_and_results_reach_the_model(shop):
    from PIL import Image

    Image.new("RGB", (8, 8)).save(path := shop.project.folder / "photo.png")
    photo = hames.File(path.read_bytes(), "photo.png", "image/png")
    shop.project.objects.append(hames.tool(name="camera", effect="read")(lambda: photo))
    shop.define(call("camera"), "Two black squares", tools=["camera"], context_window=32000)
    await shop.project.run("support", {"photo": photo}, message="What is this?")
    assert [len(message["files"]) for message in shop.model.requests[-1].messages if "files" in message] == [1, 1]
    assert "20 images" in (await shop.project.run("support", {"photos": [photo] * 20}))["error"]["message"]


@pytest.mark.parametrize(("kind", "status"), [(int, "succeeded"), (float, "blocked")])
async def test_new_descriptions_of_a_tool_block_no_parked_run_and_a_replay_reports_them(shop, kind, status):
    def tool(words, kind):
        def pay(amount: Annotated[kind, Field(description=words)]) -> str:
            return "paid"

        return hames.tool(pay, description=words, effect="once", approval=True)

    shop.project.objects.append(tool("Pay", int))
    shop.define(call("pay", amount=5), "Done.", tools=["pay"])
    run = await shop.say()
    await shop.project.restart()
    shop.project.objects[-1] = tool("Pay an order", kind)
    assert (await shop.project.approve(run))["status"] == status
    with pytest.raises(AssertionError, match=r"tools\[0\]\.description"):
        await shop.replays(run)
