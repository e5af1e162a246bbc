"""The inbox, forms, lists, chat and signing in, as hurried people use them. Each test has a tenant of its own."""

import asyncio
import itertools
import re

import pytest
import pytest_asyncio
from playwright.async_api import expect

from support import desk
from support import till as tills
from support.chat_server import DONE, ChatServer, delta, events
from support.till import button, routed, visit

pytestmark = [pytest.mark.heavy, pytest.mark.asyncio(loop_scope="module")]

TENANTS = (f"tenant-{number}" for number in itertools.count())


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def till(tmp_path_factory):
    async with ChatServer(desk.reply) as model:
        folder = tmp_path_factory.mktemp("till")
        async with tills.opened(folder, lambda project: desk.furnish(project, model.url)) as opened:
            opened.model = model
            yield opened


@pytest_asyncio.fixture(loop_scope="module")
async def user(till):
    tenant = next(TENANTS)
    yield lambda name, role="admin": till.server.client(name, role, tenant=tenant)
    for context in till.browser.contexts:
        await context.close()
    faults, till.faults[:] = [*till.faults], []
    assert faults == []


@pytest_asyncio.fixture(loop_scope="module")
async def ana(user):
    return await user("ana")


@pytest_asyncio.fixture(loop_scope="module")
async def page(till, ana):
    return await till.page(ana)


async def approve(client, run):
    await client.ok("POST", f"/v1/runs/{run['id']}/waits/{run['waits'][0]['id']}", {"approved": True}, wait=60)


async def request_of(client):
    [run] = (await client.ok("GET", "/v1/runs", limit=1))["items"]
    return (await client.ok("GET", f"/v1/runs/{run['id']}/journal", limit=1))["items"][0]["data"]["request"]


def problem_of(control):
    return control.locator("xpath=ancestor::*[@class='field'][1]").get_by_role("alert")


async def test_a_colleagues_answer_moves_nothing_and_a_late_rejection_says_who_was_first(till, page, ana, user):
    first, _ = [await ana.start("refunds", {"order": "twice"}) for _ in range(2)]
    await visit(page, "inbox")
    above, below = page.get_by_role("article").first, page.get_by_role("article").last
    await expect(below).to_contain_text("Asked because {{ args.amount > 10 }}.")
    await below.get_by_label("Comment").fill("half a thou")
    await button(below, "Approve").hover()
    place = await button(below, "Approve").bounding_box()
    await approve(bo := await user("bo"), first)
    await expect(above).to_contain_text("Already approved by bo")
    await expect(below).to_contain_text(f"Its key repay:twice is already done, by run {first['id']}")
    assert await button(below, "Approve").bounding_box() == pytest.approx(place, abs=1)
    await expect(below.get_by_label("Comment")).to_be_focused()
    await expect(below.get_by_label("Comment")).to_have_value("half a thou")

    async def let_bo_be_first(route):
        if route.request.method == "POST":
            await bo.post(route.request.url, json={"approved": True})
        await route.continue_()

    async with routed([page], let_bo_be_first):
        await button(below, "Reject").click()
        await expect(below).to_contain_text("Already approved by bo. Your answer was not used")
    await expect(page.get_by_text("Nothing waits for you")).to_be_visible()
    await expect(page.get_by_role("article")).to_have_count(2)
    await button(page, "Clear what is answered").click()
    await expect(page.get_by_role("article")).to_have_count(0)


async def test_among_150_approvals_an_older_doubt_is_first_and_the_keyboard_is_enough(till, page, ana):
    doubt = await ana.start("billing")
    await asyncio.gather(*(ana.start("refunds", {"order": f"many-{n:03}"}) for n in range(150)))
    await page.keyboard.type("gi")
    cards = page.get_by_role("article")
    await expect(cards.first).to_contain_text(re.compile("Did charge happen.*9007199254740993"))
    await expect(page.get_by_text("25 of 151")).to_be_visible()
    await expect(page.get_by_role("link", name="Inbox")).to_have_text("Inbox151")
    await expect(page.get_by_role("link", name="Blocked")).to_have_text("Blocked 1")

    async def tab_to(control):
        for _ in range(15):
            await page.keyboard.press("Tab")
            if await control.evaluate("(element) => element === document.activeElement"):
                return
        raise AssertionError(f"Tab does not reach {control}")

    await cards.nth(1).get_by_label("Comment").fill("half a thou")
    await button(page, "Show more").click()
    await expect(page.get_by_text("50 of 151")).to_be_visible()
    await expect(cards.nth(24)).to_be_in_viewport()
    await page.get_by_label("Search").fill("billing")
    await expect(cards).to_have_count(1)
    await page.get_by_label("Search").clear()
    await page.keyboard.press("Escape")
    await expect(cards.nth(1).get_by_label("Comment")).to_have_value("half a thou")

    await page.keyboard.press("j")
    await tab_to(cards.first.get_by_label("What it returned"))
    await page.keyboard.insert_text('{"receipt": 9007199254740995}')
    await tab_to(button(cards.first, "It happened"))
    await page.keyboard.press("Enter")
    await expect(cards.first).to_contain_text("Marked as done by ana")
    assert (await ana.settle(doubt))["output"] == {"receipt": 9007199254740995}

    await page.keyboard.type("/MANY-14")
    await expect(cards).to_have_count(10)
    await page.keyboard.press("Escape")
    for card, label in ((cards.nth(0), "Approve"), (cards.nth(1), "Reject")):
        await page.keyboard.press("j")
        await expect(card).to_be_focused()
        await tab_to(button(card, label))
        await page.keyboard.press("Enter")
        await expect(card.locator(".outcome")).to_be_focused()
        await page.keyboard.press("Enter")
    await expect(page.locator(".outcome .notice")).to_have_text(["Approved by ana", "Rejected by ana"])
    await page.reload()
    await expect(cards).to_have_count(8)
    assert sum(number for (_, order), number in till.effects.items() if order.startswith("many-")) == 1


async def test_a_form_from_pydantic_shows_errors_at_their_fields_and_sends_values_as_typed(page, ana):
    await visit(page, "start/ship")
    field = page.get_by_label
    await field("Day").press_sequentially("0231")
    await field("Give address").check()
    await field("Zip").fill("12")
    await button(page, "Add to lines").click()
    await field("Count").fill("1.5")
    await button(page, "Start").click()
    for label, problem in (("Day", "not a date"), ("speed", "required"), ("Zip", "pattern"), ("Count", "whole")):
        await expect(problem_of(field(label))).to_contain_text(problem)
    await expect(field("Day")).to_be_focused()

    typed = {"Day": "2030-02-28", "Zip": "01067", "Count": "007", "Price": "1.10", "Version": "4711", "Due": "soon"}
    for label, text in typed.items():
        await field(label).fill(text)
    await field("speed").select_option("fast")
    await field("payment, as").select_option("Cash")
    await page.get_by_text("Tags", exact=True).click()
    await field("Tags, to find").fill("客户 = A=1")
    await button(page, "Start").click()
    await expect(page.get_by_role("alert")).to_have_text(re.compile("in this form: 2030"))  # The server found this.
    await expect(field("Due")).to_be_focused()
    await field("Due").fill("2030-03-01T09:00:00Z")
    await button(page, "Start").click()
    await expect(page.locator(".run-head")).to_contain_text("客户: A=1")
    assert (await request_of(ana))["params"] == {
        "day": "2030-02-28",
        "speed": "fast",
        "price": "1.10",
        "reference": None,
        "payment": {"kind": "cash"},
        "lines": [{"count": 7, "sent": None}],
        "version": "4711",
        "address": {"zip": "01067", "forward_to": None},
        "due": "2030-03-01T09:00:00Z",
    }


async def test_a_start_waits_for_its_upload_and_a_changed_form_after_a_lost_reply_starts_nothing(page, ana):
    has_pressed = asyncio.Event()

    async def upload_late_and_lose_the_start(route):
        if "/files" in route.request.url:
            await has_pressed.wait()
        if route.request.method != "POST" or "/files" in route.request.url:
            await route.continue_()
        else:
            await route.fetch()
            await route.abort()

    await visit(page, "start/mirror")
    async with routed([page], upload_late_and_lose_the_start):
        file = {"name": "单.txt", "mimeType": "text/plain", "buffer": b"hi"}
        await page.locator("[type=file]").set_input_files(file)
        await button(page, "Start").click()
        has_pressed.set()
        await expect(page.get_by_role("alert")).to_contain_text("may or may not")
    await visit(page, "runs")
    await page.go_back()
    await expect(page.get_by_role("alert")).to_contain_text("may or may not")
    await page.get_by_label("value").fill("something else")
    await button(page, "Start").click()
    await expect(page.get_by_text("Your earlier press did start")).to_be_visible()
    assert (await request_of(ana))["params"]["value"]["name"] == "单.txt"


async def test_a_retry_after_a_file_was_mended_offers_todays_files(till, page, ana):
    await ana.start("flaky", {"order": "mended"}, id="old")
    await visit(page, "runs/old")
    file = till.server.project.folder / "workflows/flaky.yaml"
    file.write_text(file.read_text().replace("decline", "pay"))
    await till.server.engine.catalogs.reload()
    await button(page, "Retry").click()
    await expect(page.get_by_role("dialog")).to_contain_text("workflows/flaky.yaml")
    await button(page, "Fork with today's files").dblclick()
    await expect(page.locator(".run-head .status")).to_have_text("Succeeded")
    assert (till.effects["try", "mended"], till.effects["pay", "mended"]) == (1, 1)


async def test_the_run_list_finds_holds_still_and_keeps_the_place_and_the_time(till, page, ana):
    await ana.start("clerk", message="early", thread="from-before")
    await ana.start("buy", {"order": "x"}, id="Needle-7", tags={"team": "eu"})
    await asyncio.gather(*(ana.start("greet") for _ in range(200)))
    rows = page.locator("tbody tr")
    for search in ("BU", " needle-7 "):
        await visit(page, "runs")
        await page.get_by_label("Search").fill(search)
        await expect(rows).to_have_text([re.compile("Needle-7")])
    await page.get_by_role("link", name="team: eu").click()
    await expect(page.get_by_label("Tag")).to_have_value("team:eu")
    await expect(rows).to_have_count(1)
    await visit(page, "chat")
    await expect(rows).to_have_text([re.compile("from-before.*Done: pay early")])

    await visit(page, "runs?shown=150")
    await button(page, "Show more").click()
    await (row := rows.nth(180).get_by_role("link")).hover()
    address, place = await row.get_attribute("href"), await row.bounding_box()
    await ana.start("greet")
    await expect(button(page, "Show the latest")).to_be_visible()
    assert (await row.get_attribute("href"), await row.bounding_box()) == (address, place)
    await row.click()
    await expect(page.locator(".run-head")).to_be_visible()
    await page.go_back()
    await expect(back := page.locator(f"[href='{address}']")).to_be_focused()
    assert (await back.bounding_box())["y"] == pytest.approx(place["y"], abs=1)

    tokyo, lima = [await till.page(ana, timezone_id=zone) for zone in ("Asia/Tokyo", "America/Lima")]
    await tokyo.get_by_label("Time").select_option("custom")
    await tokyo.get_by_label("To", exact=True).fill("2020-01-01T09:00")
    await expect(tokyo.get_by_text("No runs here")).to_be_visible()
    await visit(lima, tokyo.url.partition("#/")[2])
    await expect(lima.get_by_label("To", exact=True)).to_have_value("2019-12-31T19:00")


async def test_a_chat_takes_questions_and_approvals_and_shows_them_again_after_a_reload(till, page, user):
    await visit(page, "chat/clerk")
    await page.keyboard.type("ask\n")
    await expect(page.get_by_role("article")).to_contain_text("Which order?")
    await page.keyboard.type("refund asked\n")
    await expect(button(page, "Approve")).to_be_visible()
    await page.keyboard.type("never-mind")
    await button(page, "Send").click()
    await expect(page.get_by_text("reads this only after the turn above").last).to_be_visible()
    await expect(page.get_by_label("Message")).to_be_focused()

    reader = await till.page(await user("rita", "reader"))
    await visit(reader, "inbox")
    await expect(reader.get_by_role("article")).to_contain_text(
        re.compile("Userask.*written since.*never-mind.*Your key may not answer this")
    )
    member = await till.page(await user("ana", "member"))
    await visit(member, page.url.partition("#/")[2])
    await expect(member.get_by_text("Your key may not answer this.")).to_be_visible()

    await button(page, "Approve").click()
    await expect(page.get_by_text("Approved by ana")).to_be_visible()
    await page.reload()
    said = ["ask", "Answered by ana: refund asked", "Approved by ana", "Done: pay asked"]
    said += ["never-mind", "Done: pay never-mind"]
    await expect(page.locator(".bubble, .outcome .notice")).to_have_text(said)


async def test_a_message_answers_only_the_question_that_was_shown_and_a_draft_outlives_a_reload(till, page, ana):
    run = await ana.start("clerk", message="ask", thread="two")
    await visit(page, "chat/clerk?thread=two")
    await page.keyboard.type("yes")

    async def answer_elsewhere_first(route):
        if route.request.method == "POST":
            await ana.post(route.request.url, json={"text": "ask again"}, params={"wait": 60})
        await route.continue_()

    async with routed([page], answer_elsewhere_first):
        await page.keyboard.press("Enter")
        await expect(page.get_by_text("your message was not sent")).to_be_visible()
    await expect(page.get_by_role("article")).to_have_text([re.compile("ask again"), re.compile("Send answer")])
    await page.reload()
    await expect(page.get_by_label("Message")).to_have_value("yes")
    assert ((await ana.settle(run))["status"], till.effects["pay", "yes"]) == ("waiting", 0)


async def test_changed_arguments_stay_in_sight_and_the_card_says_what_became_of_them(page, ana, user):
    first, _ = [await ana.start(name, {"order": name}) for name in ("refunds", "declined")]
    await visit(page, "inbox")
    above, below = page.get_by_role("article").first, page.get_by_role("article").last
    await above.get_by_text("Change the arguments").click()
    await above.get_by_label("amount").fill("999")
    await above.get_by_text("Change the arguments").click()
    await visit(page, "inbox?kind=approval")
    await expect(above.get_by_label("amount")).to_be_visible()
    await approve(await user("bo"), first)
    await expect(above).to_contain_text("Already approved by bo. What you typed was not used")
    await button(below, "Approve").click()
    await below.get_by_role("link", name="The run then failed").click()
    await page.get_by_role("link", name="Edit and start again").click()
    await expect(page.get_by_label("order")).to_have_value("declined")


async def test_a_form_gains_a_param_that_a_deploy_has_added(till, page):
    await visit(page, "start/draft")
    await page.get_by_label("order").fill("kept")
    file = till.server.project.folder / "workflows/draft.yaml"
    file.write_text(file.read_text().replace("required: [order]", "required: [order, currency]"))
    await till.server.engine.catalogs.reload()
    await button(page, "Start").click()
    await expect(page.get_by_label("currency")).to_be_visible()
    await expect(page.get_by_label("order")).to_have_value("kept")


async def test_a_reply_takes_no_text_or_scroll_and_is_whole_after_a_return_or_a_crash(till, page):
    gates = [asyncio.Event() for _ in range(2)]
    start = "The start. " + "A long line.\n" * 60
    till.model.replies[:0] = [
        events(delta(content=start), gates[0], delta(content="The middle."), asyncio.Event()),
        events(delta(content="Another draft."), gates[1], delta("stop", content=" The end."), DONE),
    ]
    has_typed = asyncio.Event()

    async def send_slowly(route):
        if route.request.method == "POST":
            await has_typed.wait()
        await route.continue_()

    await visit(page, "chat/support")
    draft, message = page.locator(".live-output"), page.get_by_label("Message")
    async with routed([page], send_slowly):
        await page.keyboard.type("Hello\nand also")
        has_typed.set()
        await expect(draft).to_contain_text("The start.")
    await expect(message).to_have_value("and also")
    await page.wait_for_function("() => scrollY > 300")
    await page.evaluate("scrollTo(0, 100)")
    gates[0].set()
    await expect(draft).to_contain_text("The middle.")
    assert await page.evaluate("scrollY") == 100
    await expect(message).to_be_focused()

    await page.reload()
    await expect(draft).to_have_text(f"{start}The middle.")
    await till.restart()
    await expect(draft).to_have_text("Another draft.")
    gates[1].set()
    await expect(page.locator(".bubble")).to_have_text(["Hello", "Another draft. The end."])


async def test_each_tab_keeps_its_own_key_and_a_bad_key_replaces_nothing(page, ana, user):
    assert ana.key not in page.url
    other = await page.context.new_page()
    await other.goto(f"/#key={(await user('bo')).key}")
    await expect(other.locator(".who")).to_contain_text("bo")
    await ana.start("refunds", {"order": "tabs"})
    await page.goto("/#key=hames_revoked")
    await expect(page.get_by_role("dialog")).to_contain_text("You are still signed in as ana")
    await page.reload()
    await visit(page, "inbox")
    await button(page, "Approve").click()
    await expect(page.get_by_text("Approved by ana")).to_be_visible()

    await button(page, "Sign out").click()
    await page.get_by_label("API key").fill("错")
    await button(page, "Sign in").click()
    await expect(page.get_by_role("alert")).to_contain_text("unknown")
    await page.get_by_label("API key").fill((await user("rita", "reader")).key)
    await button(page, "Sign in").click()
    await expect(page.locator(".who")).to_contain_text("rita")
    await other.reload()
    await expect(other.locator(".who")).to_contain_text("bo")


async def test_a_server_that_hangs_or_is_away_is_named_and_the_page_recovers(page, ana):
    await page.clock.install()
    await page.reload()
    is_back = asyncio.Event()

    async def hang(route):
        await is_back.wait()
        await route.continue_()

    await expect(page.get_by_text("No runs here")).to_be_visible()
    async with routed([page], hang):
        await page.wait_for_event("request")
        await page.clock.fast_forward(6000)
        await expect(page.get_by_text("Not up to date. The server is slow to answer.")).to_be_visible()
        is_back.set()
        await expect(page.get_by_text("Not up to date")).to_be_hidden()

    await page.context.set_offline(True)
    await page.get_by_role("link", name="Inbox").click()
    await expect(page.get_by_role("main")).to_contain_text("This page appears as soon as the server is back")
    await page.context.set_offline(False)
    await expect(page.get_by_text("Nothing waits for you")).to_be_visible()
