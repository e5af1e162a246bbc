import pytest

import hames
from hames.evals.datasets import Case, as_case
from hames.runs.recordings import recording_of
from hames.testing import ScriptedModel

call = ScriptedModel.call

BILLING = """
    [agent]
    name = "billing"
    description = "Handles refunds."
    instructions = "You are billing, in {{ params.currency }}."
    tools = ["refund"]
    handoffs = ["support"]
    max_steps = 100
    params = { properties = { currency = { default = "EUR" } } }
"""


@pytest.fixture
def desk(shop):
    def define(*replies, keys=""):
        shop.project.write({"agents/billing.toml": BILLING, "agents/sales.toml": '[agent]\nname = "sales"'})
        shop.define(*replies, tools=["find_order"], keys=f'handoffs = ["billing", "sales"]\n{keys}')
        return shop

    return define


async def test_the_other_agent_takes_over_and_has_the_next_turn_too(desk):
    shop = desk(call("transfer_to_billing"), call("refund", amount=5), "Refunded.", "Anything else?")
    run = await shop.say("Refund A17", thread="t")
    assert run["output"] == "Refunded." and shop.calls == [("refund", 5)]
    assert shop.offered(0) == ["find_order", "transfer_to_billing", "transfer_to_sales"]
    assert shop.offered(1) == ["refund", "transfer_to_support"]
    assert shop.text(1).startswith("You are billing, in EUR.\nRefund A17")
    await shop.project.restart()
    second = await shop.say("Thanks", thread="t")
    assert shop.text().startswith("You are billing") and await shop.replays(run) and await shop.replays(second)


async def test_a_thread_can_be_handed_back_or_started_with_a_third_agent(desk):
    shop = desk(
        call("transfer_to_billing"), "1", call("transfer_to_support"), "2", "3", call("transfer_to_billing"), *"456"
    )
    for _ in range(4):
        await shop.say(thread="t")
    assert shop.text(4).startswith("Help local") and shop.text().startswith("You are billing")
    await shop.project.run("sales", message="Hello", thread="t")
    assert shop.offered() == []
    await shop.say(thread="t")
    assert shop.text().startswith("Help local")


async def test_a_deploy_that_removes_the_handoff_gives_the_thread_back(desk):
    shop = desk(call("transfer_to_billing"), "Billing here.")
    await shop.say(thread="t")
    await shop.project.restart()
    shop.define("Support here.")
    assert (await shop.say(thread="t"))["output"] == "Support here." and shop.text().startswith("Help local")


async def test_a_ping_pong_stops_as_a_loop(desk):
    shop = desk(lambda request: call(request.tools[1]["name"], reason=f"try {len(request.messages)}"))
    run = await shop.say()
    assert (run["status"], run["stop_reason"], len(shop.model.requests)) == ("failed", "loop", 6)


@pytest.mark.parametrize(("limit", "reason"), [("max_steps = 3", "max_steps"), ("budget = { tokens = 900 }", "budget")])
async def test_the_limits_stay_those_of_the_run(desk, limit, reason):
    shop = desk(call("transfer_to_billing"), lambda request: call("refund", amount=len(request.messages)), keys=limit)
    assert (await shop.say())["stop_reason"] == reason and len(shop.model.requests) < 10


async def test_permissions_stay_those_of_the_run(desk):
    shop = desk(call("transfer_to_billing"), call("refund", amount=5), "Sorry.")
    shop.project.write({"hames.toml": '[roles.guest]\npermissions = ["run:support"]'})
    await shop.say(caller=await shop.project.caller("kim", ["guest"]))
    assert "forbidden" in shop.results()[-1] and shop.calls == []


async def test_only_the_first_transfer_of_a_reply_is_made_and_its_other_calls_are(desk):
    shop = desk([call("transfer_to_billing"), call("transfer_to_sales"), call("find_order", order_id="A")], "Hi.")
    await shop.say()
    assert shop.text().startswith("You are billing") and "not_made" in shop.results()[1] and shop.calls


async def test_it_parks_and_goes_on_as_the_other_agent_in_another_process(desk):
    shop = desk(call("transfer_to_billing"), call("refund", amount=500), "Refunded.")
    run = await shop.say(thread="t")
    await shop.project.restart()
    assert (await shop.project.approve(run))["output"] == "Refunded." and shop.text().startswith("You are billing")


async def test_python_agents_hand_off_with_their_own_models_and_keep_the_output_type():
    billing = hames.Agent("billing", model=ScriptedModel(call("transfer_to_triage"), [4]), handoffs=["triage"])
    model = ScriptedModel(lambda _: call("transfer_to_billing"))
    result = await hames.Agent("triage", model=model, handoffs=[billing], output=list[int]).run("Go")
    assert result.output == [4] and len(model.requests) == 2


async def test_a_misspelt_agent_is_reported(shop):
    shop.define(keys='handoffs = ["suport", "support"]')
    with pytest.raises(hames.UsageError, match=r"(?s)unknown agent 'suport'.*cannot hand off to itself"):
        await shop.say()


async def test_an_exported_case_begins_with_the_agent_that_had_the_thread(desk):
    shop = desk(call("transfer_to_billing"), "1", "2")
    await shop.say(thread="t")
    record = await shop.project.record(await shop.say(thread="t"))
    case = Case.model_validate(as_case(await recording_of(await shop.project.engine(), record)))
    assert case.memory()[-1]["handoff"] == {"first": "support", "to": "billing"}
