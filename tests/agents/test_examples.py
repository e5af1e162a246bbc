import shutil
from importlib.resources import files

from hames.testing import ScriptedModel

call = ScriptedModel.call


async def set_up(project, example, *replies):
    shutil.copytree(files("hames") / "examples" / example, project.folder, dirs_exist_ok=True)
    model = project.models["default"] = ScriptedModel(*replies)
    assert (await (await project.engine()).catalog()).warnings == []
    return model


async def ask_support(project, user):
    return await project.run("support", message="Refund", caller=await project.caller(user, ["customer"]))


async def test_a_customer_reaches_only_their_own_orders(project):
    forged = call("find_order", order_id="B52", customer="customer-2")
    model = await set_up(project, "refund_support", forged, call("refund", order_id="B52", amount=25), "Sorry")
    assert (await ask_support(project, "customer-1"))["stop_reason"] == "answered"
    assert "you have no order B52" in model.requests[1].prompt and "not_in_stage" in model.requests[2].prompt


async def test_a_large_refund_needs_approval(project):
    replies = call("find_order", order_id="A18"), call("refund", order_id="A18", amount=450), "Refunded"
    await set_up(project, "refund_support", *replies)
    run = await ask_support(project, "customer-1")
    assert run["waits"][0]["permission"] == "refunds:approve"
    assert (await project.approve(run))["stop_reason"] == "goal"


async def test_a_contract_waits_for_papers_with_a_reminder_and_then_for_approval(project):
    check, review, sign = (call(tool, supplier="haulier") for tool in ("check_papers", "review_terms", "sign_contract"))
    await set_up(project, "supplier_contracts", check, "The insurance is missing.", review, sign, "Signed.")
    run = await project.run("contracts", {"supplier": "haulier"})
    project.clock.advance("4d")
    await project.settle(run)
    [letter] = (project.folder / "outbox").iterdir()
    assert letter.read_text() == "To haulier: please send your insurance.\n"
    run = await project.approve(await project.signal(run, "papers", {"insurance": "policy 4471"}))
    assert (run["output"], run["stop_reason"]) == ("Signed.", "goal")


async def test_bad_terms_never_reach_the_stage_that_signs(project):
    calls = (call(tool, supplier="foundry") for tool in ("check_papers", "review_terms", "sign_contract"))
    model = await set_up(project, "supplier_contracts", *calls, "Payment is due too soon.")
    assert (await project.run("contracts", {"supplier": "foundry"}))["stop_reason"] == "answered"
    assert "not_in_stage" in model.requests[-1].prompt
