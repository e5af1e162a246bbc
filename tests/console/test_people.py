import pytest
from playwright.async_api import expect

pytestmark = pytest.mark.heavy

AGENT = """
    import hames
    from hames.testing import ScriptedModel

    @hames.tool(effect="once", approval=True)
    def wire(amount: int) -> int:
        return amount

    def reply(request):
        plan = [ScriptedModel.call("ask_user", question="<b>How much?</b>"), ScriptedModel.call("wire", amount=500)]
        results = [message["content"] for message in request.messages if message["role"] == "tool"]
        return plan[len(results)] if len(results) < len(plan) else " ".join(results)

    teller = hames.Agent("teller", model=ScriptedModel(reply), tools=[wire], builtins=["ask_user"])

    @hames.workflow
    async def branch(ctx: hames.Context) -> str:
        return await (await ctx.start("teller", id="kid")).result()
"""


@pytest.fixture(autouse=True)
def teller(project):
    project.write({"agents/teller.py": AGENT})


async def test_a_childs_question_is_answered_and_its_call_approved_with_other_arguments(page, admin):
    run = await admin.start("branch")
    await page.keyboard.type("gi")
    await expect(page.get_by_role("article")).to_contain_text("<b>How much?</b>")
    await page.get_by_label("Answer").fill("五百")
    await page.get_by_role("button", name="Send answer").click()
    await page.get_by_text("Change the arguments").click()
    for text, problem in (("", "required"), ("x", "whole number"), ("50", None)):
        await page.get_by_label("Amount").fill(text)
        await page.get_by_role("button", name="Approve with changes").click()
        if problem:
            await expect(page.get_by_role("alert")).to_contain_text(problem)
    await expect(page.get_by_text('Approved by admin, with the arguments {"amount":50}')).to_be_visible()
    output = (await admin.settle(run))["output"]
    assert output.startswith("五百") and output.endswith("]\n50")
    await page.goto(f"/#/runs/{run['id']}")
    await page.get_by_role("link", name="teller kid").click()
    await expect(page.get_by_role("link", name=run["id"], exact=True)).to_be_visible()
