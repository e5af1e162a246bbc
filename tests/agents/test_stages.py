import json

import pytest

from hames.errors import DefinitionError
from hames.testing import ScriptedModel

call = ScriptedModel.call
DAY_S = 86400
STAGES = """
    [[stages]]
    name = "identify"
    instructions = "Find the order."
    tools = ["find_order"]
    next = [{ to = "settle", when = "{{ results.find_order.total > 0 }}" }]

    [[stages]]
    name = "settle"
    instructions = "Refund {{ results.find_order.total }}."
    tools = ["refund"]
    next = [{ to = "identify", when = "{{ results.refund is defined }}" }]
"""
WAITING = """
    [[stages]]
    name = "collect"
    next = [{ to = "settle" }]
    [stages.wait]
    signal = "papers"
    timeout = "10d"
    remind = { after = "3d", every = "2d", tool = "find_order", args = { order_id = "{{ run.user }}" } }

    [[stages]]
    name = "settle"
    instructions = "Policy {{ results.papers.policy }}."
    tools = ["refund"]
"""


async def test_each_stage_has_its_own_instructions_and_tools(shop):
    shop.define(call("refund", amount=1), call("find_order", order_id="A"), "Shall I?", keys=STAGES)
    await shop.say()
    assert json.loads(shop.results()[0])["error"]["code"] == "not_in_stage" and shop.calls == [("find_order", "A")]
    assert (shop.offered(0), shop.offered(2)) == (["find_order"], ["refund"])
    assert shop.model.requests[2].messages[0]["content"] == "Help local.\n\nRefund 40."


async def test_entering_a_stage_clears_the_results_of_its_tools(shop):
    shop.define(call("find_order", order_id="A"), call("refund", amount=1), "Anything else?", keys=STAGES)
    run = await shop.say()
    assert (run["output"], shop.offered()) == ("Anything else?", ["find_order"])


async def test_stage_and_results_carry_over_on_a_thread_but_the_goal_does_not(shop):
    keys = 'goal = "{{ results.find_order is defined }}"' + STAGES
    shop.define(call("find_order", order_id="A"), "Found it", "Hello again", keys=keys)
    first, second = await shop.say(thread="t"), await shop.say(thread="t")
    assert (first["stop_reason"], second["stop_reason"], shop.offered()) == ("goal", "answered", ["refund"])
    assert "Refund 40." in shop.text()


async def test_a_stage_waits_days_for_its_signal_and_reminds(shop):
    shop.define("Please send the papers.", "Thank you.", keys=WAITING)
    run = await shop.say()
    assert [(wait["kind"], wait["signal"]) for wait in run["waits"]] == [("signal", "papers")]
    for days in (3, 2):
        await shop.project.restart()
        shop.project.clock.advance(days * DAY_S)
        await shop.project.settle(run)
    run = await shop.project.signal(run, "papers", {"policy": 7})
    assert (run["output"], shop.calls) == ("Thank you.", [("find_order", "local")] * 2)
    assert "Policy 7." in shop.text()


async def test_a_wait_that_nobody_answers_fails_the_run(shop):
    shop.define("Please send the papers.", keys=WAITING)
    run = await shop.say()
    shop.project.clock.advance(11 * DAY_S)
    assert (await shop.project.settle(run))["error"]["code"] == "wait_timeout"


async def test_a_stage_with_no_way_on_waits_once(shop):
    shop.define("Waiting.", "Got it.", keys='[[stages]]\nname = "only"\nwait = "go"\ntools = ["refund"]')
    assert (await shop.project.signal(await shop.say(), "go"))["output"] == "Got it."


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("max_step = 3", "did you mean 'max_steps'"),
        ('goal = "{{ results.refnd is defined }}"', "unknown result 'refnd'; did you mean 'refund'"),
        ('goal = "{{ result.refund is defined }}"', "unknown name 'result'"),
        ('goal = "{{ results.refund is defined }}"\n[[stages]]\nname = "a"', "results.refund can never come"),
        ('model = "big"', "unknown model 'big'"),
        ('[[stages]]\nname = "a"\ntools = ["refnd"]', "unknown tool 'refnd'"),
        ('[[stages]]\nname = "a"\nnext = [{to = "b"}]', "unknown stage 'b'"),
        ('[[stages]]\nname = "a"\n[[stages]]\nname = "a"', "two stages are named 'a'"),
        ('[[stages]]\nname = "a"\nfinal = true\nnext = [{to = "a"}]', "a final stage has no next"),
    ],
)
async def test_mistakes_in_the_file_are_found_before_it_runs(shop, keys, message):
    shop.define(keys=keys)
    with pytest.raises(DefinitionError, match=message):
        await shop.say()


async def test_files_with_a_bom_crlf_and_chinese_work_like_clean_ones(shop):
    shop.define("好的")
    shop.project.write(
        {
            "agents/support.toml": '\ufeff[agent]\r\nname = "support"\r\ninstructions_file = "说明.md"\r\n'.encode(),
            "agents/说明.md": "\ufeff帮助 {{ run.user }}。\r\n".encode(),
        }
    )
    assert (await shop.say("你好"))["output"] == "好的"
    assert shop.text() == "帮助 local。\n你好"
