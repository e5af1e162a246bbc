import re

import pytest
from playwright.async_api import expect

from support import desk

pytestmark = pytest.mark.heavy


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def test_the_list_is_live_and_its_filters_are_in_its_address(page, server, admin):
    rows = page.locator("tbody tr")
    await (await server.client("alice", "member")).start("returns", id="hers")
    await admin.start("billing")
    await expect(rows).to_have_count(2)
    await page.get_by_label("Status").select_option("blocked")
    await expect(rows).to_have_text([re.compile("billing")])
    await page.get_by_label("Status").select_option("")
    await page.get_by_label("User").fill("alice")
    await page.reload()
    await expect(rows).to_have_text([re.compile("returns")])
    await page.get_by_label("Time").select_option("custom")
    await page.get_by_label("To", exact=True).fill("2020-01-01T00:00")
    await expect(page.get_by_text("No runs here")).to_be_visible()
    await page.goto("/#/runs?name=returns")
    await expect(rows).to_have_count(1)
    await page.keyboard.press("j")
    await page.keyboard.press("Enter")
    await expect(page).to_have_url(re.compile("#/runs/hers$"))


async def test_a_signal_is_sent_from_its_form_and_the_call_after_it_is_approved(page, admin):
    run = await admin.start("returns")
    await page.keyboard.type("gi")
    await page.get_by_label("order").fill("B7")
    await page.get_by_label("amount").fill("12.5")
    await button(page, "Send signal").click()
    await expect(page.get_by_role("alert")).to_contain_text("must match the pattern ^A")
    await page.get_by_label("order").fill("A7")
    await button(page, "Send signal").click()
    await expect(page.get_by_role("article").last).to_contain_text(re.compile("Approve refund.*A7.*12.5"))
    await page.get_by_label("Comment").fill("好的")
    await button(page, "Approve").click()
    await expect(page.get_by_text("Approved by admin: 好的")).to_be_visible()
    assert (await admin.settle(run))["output"] == "refunded A7"
    assert "好的" in (await admin.get(f"/v1/runs/{run['id']}/journal")).text


async def test_a_workflow_is_started_from_its_form_and_shows_in_the_charts_and_tools(page, admin):
    await page.goto("/#/start")
    await page.get_by_role("link", name="triage").click()
    await page.get_by_label("complaint").fill("It is cracked")
    await page.get_by_label("urgent").select_option("false")
    await button(page, "Start").click()
    await expect(page.locator(".run-head .status")).to_have_text("Succeeded")
    [run] = (await admin.ok("GET", "/v1/runs"))["items"]
    [started] = (await admin.ok("GET", f"/v1/runs/{run['id']}/journal", limit=1))["items"]
    assert started["data"]["request"]["params"] == {"complaint": "It is cracked", "order": "A-1042", "urgent": False}
    await page.get_by_role("link", name="Charts").click()
    await expect(page.get_by_role("region", name="Success rate").locator("header")).to_contain_text("100%")
    await page.get_by_role("link", name="Tools").click()
    await expect(page.get_by_role("row", name="find_order")).to_contain_text(re.compile("Healthy.*100%"))

    await page.goto("/#/start/mirror")
    await page.locator("[type=file]").set_input_files({"name": "单.txt", "mimeType": "text/plain", "buffer": b"hi"})
    await expect(page.get_by_label("value")).to_have_value(re.compile("单.txt"))
    await button(page, "Start").click()
    await expect(page.get_by_role("region", name="Output").get_by_role("figure")).to_contain_text("单.txt")


async def test_a_chat_remembers_takes_an_approval_and_outlives_a_reload(page, model):
    await page.goto("/#/chat/support")
    await page.get_by_label("Message").fill("Where is my order?")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("log")).to_contain_text("Your grinder was delivered.")
    await page.get_by_label("Message").fill("Please refund it")
    await button(page, "Send").click()
    await button(page, "Approve").click()
    await expect(page.get_by_text("Approved by admin")).to_be_visible()
    await page.reload()
    said = ["Where is my order?", "Your grinder was delivered.", "Please refund it", "Refunded."]
    await expect(page.locator(".bubble")).to_have_text(said)
    assert "Where is my order?" in str(model.requests[-1])


async def test_an_eval_compares_its_variants_and_a_rollout_its_versions(page, server):
    await desk.compare_models(server.engine)
    await desk.start_canary(server.engine)
    await page.get_by_role("link", name="Rollouts").click()
    await expect(page.get_by_role("main")).to_contain_text(re.compile("greet.*25%.*1 stable.*2 canary"))
    await page.get_by_role("link", name="Evals").click()
    await page.get_by_role("link", name="triage").click()
    await expect(page.locator(".figure")).to_have_text(["50%", "100%"])
    await page.get_by_label("Cases").select_option("differing")
    await expect(page.locator("tbody tr")).to_have_text([re.compile("vague.*Failed.*Passed")])
    await page.get_by_role("link", name="Failed").click()
    await expect(page.get_by_role("region", name="Prompt")).to_contain_text("somehow wrong")
