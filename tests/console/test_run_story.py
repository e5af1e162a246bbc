"""What a run's page shows, and its own buttons. The model's server and the datasets count the effects from outside."""

import asyncio
import itertools
import json
import re
import shutil
from types import SimpleNamespace

import pytest
import pytest_asyncio
from playwright.async_api import expect

from support import adapted, desk, showroom
from support.chat_server import ChatServer
from support.project import TestProject
from support.server import Served
from support.till import SCREENS, Finger, Till, button, routed, visit

pytestmark = [pytest.mark.heavy, pytest.mark.asyncio(loop_scope="module")]

NAMES = (f"name-{number:03}" for number in itertools.count())


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shop(tmp_path_factory):
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    project, brain = TestProject(tmp_path_factory.mktemp("showroom")), showroom.Model()
    project.objects.append(adapted.shop("openai_agents", adapted.World(project.folder)))
    async with ChatServer(brain) as model, desk.chromium() as browser:
        showroom.furnish(project, model.url)
        async with Served(project) as server:
            shop = Till(server, SimpleNamespace(effects=model.requests), browser)
            shop.folder, shop.is_free = project.folder, brain.is_free
            shop.ana, shop.bo = [await server.client(name, "admin") for name in ("ana", "bo")]
            shop.alice = await server.client("alice", "member")
            await showroom.broken_grinder(shop.alice, shop.ana)
            await shop.alice.start("slogan", id="slogan")
            yield shop
        await project.restart()
    assert shop.faults == []


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def screens(shop):
    """Two users' pages for each screen."""
    return {screen: [await shop.page(client, screen) for client in (shop.ana, shop.bo)] for screen in SCREENS}


@pytest.fixture
def page(screens):
    return screens["desktop"][0]


def section(page, name):
    return page.get_by_role("region", name=name, exact=True)


def line(page, name):
    return page.get_by_role("option", name=name, exact=True)


# What it shows


@pytest.mark.parametrize("screen", SCREENS)
async def test_a_turn_shows_its_todos_question_script_sub_agent_file_handoff_and_edited_approval(screens, screen):
    page = screens[screen][0]
    await visit(page, "runs/story")
    await expect(section(page, "Todos")).to_contain_text("Find the orderWrite the reportRefund it in progress")
    told = "Which order is it.*alice answeredA-1042.*Handed over to support.*ana approved refund, with changes"
    await expect(section(page, "What happened")).to_contain_text(
        re.compile(f"{told}.*amount from 249 to 200.*Less the")
    )
    await section(page, "Files").get_by_text("notes/report.md").click()
    await expect(section(page, "Files")).to_contain_text("The grinder arrived cracked.")
    assert await page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]

    await visit(page, "runs/story?step=turn%233/tool%231")
    await expect(section(page, "Script")).to_contain_text("await find_order")
    await expect(section(page, "Printed")).to_contain_text("two orders")
    await button(page, "tool#2 · find_order").click()
    await expect(section(page, "Arguments")).to_contain_text("A-2")
    await page.keyboard.press("j")
    await expect(section(page, "Details")).to_contain_text("AgentexpertMessageCan a cracked burr be mended?")

    await page.get_by_role("link", name="visit").click()
    await page.get_by_label("Search").fill("refunded")
    await expect(page.locator(".message")).to_contain_text(["I have refunded it."])
    await expect(page.locator(".message")).to_have_count(1)
    await page.get_by_role("link", name="Files").click()
    await page.get_by_text("notes/report.md").click()
    await expect(page.get_by_role("main")).to_contain_text("The grinder arrived cracked.")
    await page.get_by_role("link", name="Turns").click()
    await page.get_by_role("link", name="front").click()
    await expect(section(page, "Output")).to_contain_text("I have refunded it.")


async def test_rejected_replies_an_edited_output_and_a_failed_script_are_marked(shop, page):
    await visit(page, "runs/slogan")
    await expect(section(page, "Reply")).to_contain_text("Grind on, take 3")
    await expect(section(page, "Earlier results that the assert rejected")).to_contain_text(
        re.compile("take 1.*take 2")
    )
    await expect(page.get_by_role("option", name=re.compile(":call.*, failed, rejected"))).to_have_count(3)
    await expect(section(page, "Details")).not_to_contain_text("Succeeded")
    await line(page, "advice, succeeded").click()
    await expect(section(page, "Details")).to_contain_text("AgentexpertMessageIs Espresso grinder any good?")

    await shop.ana.ok("POST", "/v1/runs/slogan/fork", {"at": "advice", "output": "typed", "id": "fork"}, wait=60)
    await visit(page, "runs/fork?step=order")
    await expect(section(page, "Notes")).to_contain_text("It is copied from slogan")
    await line(page, "advice, succeeded, edited").click()
    await expect(section(page, "Notes")).to_contain_text("This step was not run")

    await shop.alice.start("triage", {"complaint": "It is somehow wrong"}, id="vague")
    await visit(page, "runs/vague")
    await expect(section(page, "Last reply, which was not usable")).to_contain_text('{"refund": "most of it"}')
    await button(page, "Edit and try again").click()
    await button(page, "Try it").click()
    await expect(section(page, "Trials").locator(".message")).to_contain_text('{"refund": "most of it"}')

    await shop.alice.start("front", message="Run a bad script", id="script")
    await visit(page, "runs/script")
    await line(page, "tool#1, failed").click()
    await expect(section(page, "Script error")).to_contain_text("ZeroDivisionError")


async def test_a_frame_shows_the_run_as_it_was_and_outlives_a_reload(page):
    caption, details = page.locator(".frame-caption"), section(page, "Details")
    await visit(page, "runs/slogan")
    await page.get_by_role("slider").press("Home")
    await expect(caption).to_contain_text("1 of")
    await line(page, "slogan, running").click()
    await expect(details.locator("header")).to_contain_text("sloganworkflowRunning")
    await expect(details).not_to_contain_text("assert")

    await visit(page, "runs/story?step=turn%233")
    await page.keyboard.press("[")
    await expect(details.get_by_role("heading", level=2)).to_have_text("turn#2/tool#1")
    await line(page, "front, running").click()
    await expect(section(page, "Todos")).to_contain_text("Find the order in progress")
    await expect(section(page, "What happened")).not_to_contain_text("Handed over")

    await page.get_by_label("Internal steps").check()
    await page.get_by_role("slider").press("Home")
    await expect(caption).to_contain_text("1 of")
    shown, title = (
        await caption.inner_text(),
        await page.get_by_role("option", selected=True).get_attribute("aria-label"),
    )
    assert title.startswith(":")
    await page.reload()
    await expect(caption).to_have_text(shown)
    await expect(line(page, title)).to_have_attribute("aria-selected", "true")


async def test_children_undos_citations_tokens_and_a_limit_are_shown(shop, page):
    await shop.alice.start("checkout", id="checkout")
    await visit(page, "runs/checkout")
    await expect(line(page, "reserve, succeeded, undone")).to_be_visible()
    await expect(section(page, "What happened")).to_contain_text("Undid reserve")
    await section(page, "Children").get_by_role("link", name="greeting").click()
    await expect(page.locator(".run-head")).to_contain_text("Parentcheckout")

    await shop.alice.start("librarian", message="What if it is damaged?", id="cited")
    await visit(page, "runs/cited")
    await section(page, "Citations").get_by_text("returns.md#1").click()
    await expect(section(page, "Citations")).to_contain_text(re.compile("banking.md#4No search gave.*within 30 days"))
    await page.get_by_role("link", name="What is remembered").click()
    await expect(page.get_by_role("article")).to_contain_text("Alice owns an espresso grinder.")

    await shop.alice.start("expert", message="Think about it", id="thought")
    await visit(page, "runs/thought?step=turn%231")
    for place in (page.locator(".run-head"), section(page, "Details")):
        await expect(place).to_contain_text("Tokens in1,000 (800 cached)Tokens out200 (150 reasoning)")

    await shop.alice.start("hourly")
    await shop.alice.start("hourly", id="limited", wait=0)
    await visit(page, "runs/limited")
    await expect(page.locator(".run-head")).to_contain_text("Queued: its rate limit is reached")


async def test_a_retried_saga_shows_each_effect_and_each_undo_and_a_doubt_its_exception(shop, page):
    await shop.alice.start("booking", id="booking")
    await shop.ana.ok("POST", "/v1/runs/booking/retry", wait=60)
    await visit(page, "runs/booking?step=/")
    await expect(section(page, "What happened")).to_contain_text(
        re.compile("Undid reserve.*ana retried.*Undid reserve")
    )
    reserved, details = line(page, "reserve, succeeded, undone"), section(page, "Details")
    await expect(reserved).to_have_count(2)
    await reserved.last.click()
    await expect(details).to_contain_text("Idempotency key")
    later_key = await details.get_by_role("definition").last.inner_text()
    await reserved.first.click()
    await page.reload()
    await expect(reserved.first).to_have_attribute("aria-selected", "true")
    await expect(details).to_contain_text("Idempotency key")
    await expect(details).not_to_contain_text(later_key)

    [wait] = (await shop.alice.start("billing", id="doubt"))["waits"]
    await shop.bo.ok("POST", f"/v1/runs/doubt/waits/{wait['id']}", {"resolution": "fail"}, wait=60)
    await visit(page, "runs/doubt")
    await expect(section(page, "In doubt")).to_contain_text(
        re.compile("connection dropped.*bo failed the step.*Traceback")
    )
    await line(page, "billing, failed").click()
    await expect(section(page, "What happened")).to_contain_text("unknown whether charge had happened. bo failed the")


async def test_the_same_prompt_is_not_paid_for_again_while_its_trial_runs(shop, page):
    await (action := TryAgain()).prepare(shop, name := next(NAMES))
    press, outcome = await action.open(page, name)
    shop.is_free.clear()
    try:
        await press.press("Enter")
        await expect(outcome).to_be_visible()
        await press.press("Enter")
        await expect(page.get_by_role("dialog")).to_contain_text("still being tried")
    finally:
        shop.is_free.set()
    assert await action.count(shop, name) == 1


async def test_an_adapted_agent_shows_its_handoff_and_its_prompt_can_be_tried_on_another_model(shop, page):
    [wait] = (await shop.alice.start("shop", message="Help", id="adapted"))["waits"]
    await shop.bo.ok("POST", f"/v1/runs/adapted/waits/{wait['id']}", {"approved": False}, wait=60)
    await visit(page, "runs/adapted")
    await expect(section(page, "What happened")).to_contain_text(
        re.compile("Handed over to billing.*bo rejected refund")
    )
    await line(page, "turn#2, succeeded").click()
    await button(page, "Edit and try again").click()
    await page.get_by_label("1. system").fill("You are a pirate.")
    await page.get_by_role("dialog").get_by_role("combobox").select_option("default")
    await button(page, "Try it").click()
    await expect(section(page, "Trials")).to_contain_text("Ahoy.")
    await section(page, "Trials").get_by_role("link").click()
    await page.locator(".run-head").get_by_role("link", name="adapted").click()
    await expect(section(page, "Details").get_by_role("heading", level=2)).to_have_text("turn#2")


async def test_a_call_in_flight_shows_its_prompt_and_its_end_takes_no_focus_scroll_or_text(shop, screens):
    page, other = screens["desktop"]
    long = "Look at this list.\n" + "\n".join(f"item {number}" for number in range(80))
    shop.is_free.clear()
    try:
        for id, message in (("slow", long), ("later", "Hello?")):
            await shop.alice.start("support", message=message, id=id, thread="queue", wait=0)
        await visit(other, "runs/later")
        await expect(other.locator(".run-head")).to_contain_text(
            "an earlier turn of its thread, which is running. See slow"
        )
        await visit(page, "runs/slow")
        await line(page, "turn#1, running").click()
        await expect(section(page, "Prompt")).to_contain_text("item 79")
        tools = section(page, "Prompt").get_by_text("Tools offered")
        await tools.click()
        await button(other, "Cancel").wait_for()
        await other.get_by_role("link", name="queue").focus()
        before = await tools.bounding_box()
    finally:
        shop.is_free.set()
    await expect(page.locator(".run-head .status")).to_have_text("Succeeded")
    await expect(section(page, "Reply")).to_contain_text("find_order")
    await expect(tools).to_be_focused()
    await expect(section(page, "Prompt").get_by_text("Look up an order.")).to_be_attached()
    assert (await tools.bounding_box())["y"] == pytest.approx(before["y"], abs=2)
    await expect(other.locator(".run-head .status")).to_have_text("Succeeded")
    await expect(other.get_by_role("link", name="queue")).to_be_focused()

    await button(page, "Edit and try again").click()
    await page.get_by_label("1. system").fill("Half a thou")
    await button(page, "Close").click()
    await button(page, "Edit and try again").click()
    await page.get_by_label("1. system").focus()
    timeline = (await shop.bo.ok("GET", "/v1/runs/slow/timeline"))["items"]
    seq = next(event["seq"] for event in timeline if event.get("type") == "model")
    await shop.bo.ok("POST", "/v1/runs/slow/trials", {"seq": seq})
    await expect(section(page, "Trials")).to_contain_text("These calls were not made.")
    await expect(page.get_by_label("1. system")).to_be_focused()
    await expect(page.get_by_label("1. system")).to_have_value("Half a thou")


# Its buttons


class TryAgain:
    times_for_two = 2  # Each user pays for a trial of their own.

    async def prepare(self, shop, name):
        await shop.alice.start("expert", message="Hello", id=name)

    async def open(self, page, name):
        await visit(page, f"runs/{name}?step=turn%231")
        await button(page, "Edit and try again").click()
        await page.get_by_label("1. system").fill(f"You are a pirate called {name}.")
        return button(page, "Try it"), page.get_by_text("Sent. The reply is under Trials.")

    async def count(self, shop, name):
        for trial in (await shop.ana.ok("GET", "/v1/runs", tag=f"trial_of:{name}"))["items"]:
            await shop.ana.settle(trial)
        return sum(f"called {name}" in str(request) for request in shop.effects)


class SaveCase:
    times_for_two = 1

    async def prepare(self, shop, name):
        await shop.alice.start("greet", id=name)

    async def open(self, page, name):
        await visit(page, f"runs/{name}")
        await button(page, "Save as an eval case").click()
        await page.get_by_label("Dataset").fill(name)
        await page.get_by_label("Expected output").fill("007")
        await page.get_by_label("It is JSON").uncheck()
        return button(page, "Save"), page.get_by_text(f"evals/{name}.jsonl")

    async def count(self, shop, name):
        cases = [json.loads(each) for each in (shop.folder / f"evals/{name}.jsonl").read_text().splitlines()]
        assert {(case["id"], case["expected"]) for case in cases} == {(name, "007")}
        return len(cases)


class Forget:
    """The facts below the first must stay."""

    times_for_two = 1

    async def prepare(self, shop, name):
        for text in ("She likes tea.", "She likes coffee.", "She likes cocoa."):
            await shop.ana.ok("POST", f"/v1/memory/{name}", {"text": text})

    async def open(self, page, name):
        await visit(page, f"memory/{name}")
        card = page.get_by_role("article").first
        return button(card, "Forget"), card.get_by_text(re.compile("forgotten", re.I))

    async def count(self, shop, name):
        return 3 - len((await shop.ana.ok("GET", f"/v1/memory/{name}"))["items"])


@pytest_asyncio.fixture(loop_scope="module", params=[TryAgain, SaveCase, Forget])
async def action(request, shop):
    made = request.param()
    made.name = next(NAMES)
    await made.prepare(shop, made.name)
    return made


@pytest.fixture(params=SCREENS)
def pages(request, screens):
    return screens[request.param]


async def test_a_double_click_acts_once(shop, pages, action):
    """The second click comes just after the page has shown what the first one did."""
    press, outcome = await action.open(pages[0], action.name)
    finger = await Finger.over(press)
    await finger.press()
    await expect(outcome).to_be_visible()
    await finger.press()
    await visit(pages[0], "memory/nobody")
    assert await action.count(shop, action.name) == 1


async def test_a_press_after_a_lost_reply_acts_once(shop, pages, action):
    page, changes = pages[0], []
    press, outcome = await action.open(page, action.name)

    async def lose_all_between_two_presses(route):
        if route.request.method != "GET":
            changes.append(route.request)
        response = await route.fetch()
        await (route.abort() if len(changes) == 1 else route.fulfill(response=response))

    async with routed([page], lose_all_between_two_presses):
        await press.click()
        await expect(page.get_by_role("alert").filter(has_text="may or may not")).to_be_visible()
        await press.click()
        await expect(outcome).to_be_visible()
    assert (len(changes), await action.count(shop, action.name)) == (2, 1)


async def test_two_users_at_once_do_no_more_than_each_meant(shop, pages, action):
    both, together = [await action.open(page, action.name) for page in pages], asyncio.Barrier(2)

    async def hold_until_both_have_pressed(route):
        if route.request.method != "GET":
            await together.wait()
        await route.continue_()

    async with routed(pages, hold_until_both_have_pressed):
        await asyncio.gather(*(press.click() for press, _ in both))
        await asyncio.gather(*(expect(outcome).to_be_visible() for _, outcome in both))
    assert await action.count(shop, action.name) == action.times_for_two


async def test_a_user_who_may_not_save_downloads_the_case_and_is_offered_no_trial(shop):
    page = await shop.page(shop.alice)
    await visit(page, "runs/story")
    await button(page, "Save as an eval case").click()
    await expect(page.get_by_role("dialog")).to_contain_text("does not hold the workspace's files")
    await page.get_by_label("Case id").fill("kept")
    await page.keyboard.press("Escape")
    await button(page, "Save as an eval case").click()
    await expect(page.get_by_label("Case id")).to_have_value("kept")
    async with page.expect_download() as download:
        await button(page, "Download").click()
    assert json.loads((await (await download.value).path()).read_text())["message"] == "My grinder is broken"
    await expect(button(page, "Save")).to_have_count(0)
    await visit(page, "runs/story?step=turn%231")
    await expect(button(page, "Fork from here")).to_be_visible()
    await expect(button(page, "Edit and try again")).to_have_count(0)
