"""Every action with a double click, with a lost reply and racing a second user, on a desktop and on a phone."""

import asyncio
import itertools
import re
from dataclasses import dataclass, field

import pytest
import pytest_asyncio
from playwright.async_api import Locator, expect

from support import till as tills
from support.till import Finger, button, routed, visit

pytestmark = [pytest.mark.heavy, pytest.mark.asyncio(loop_scope="module")]

ORDERS = (f"order-{number:03}" for number in itertools.count())
WAS_LATE = re.compile("Already|Nothing was done|refused")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def till(tmp_path_factory):
    async with tills.opened(tmp_path_factory.mktemp("till")) as opened:
        opened.ana, opened.bo = [await opened.server.client(name, "admin") for name in ("ana", "bo")]
        yield opened
        assert opened.faults == []


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=tills.SCREENS)
async def pages(till, request):
    opened = [await till.page(client, request.param) for client in (till.ana, till.bo)]
    await visit(opened[1], "start/buy")  # Until it is needed, it rests on a page that costs nothing.
    yield opened
    for page in opened:
        await page.context.close()


@dataclass
class Ready:
    """A page on which one press is left to do."""

    press: Locator
    shows: Locator  # It is there once the action has an outcome.
    effects: dict = field(default_factory=dict)  # What the ledger must then hold.


class Action:
    """`prepare` makes the runs, and `open` leads one user to the button."""

    workflow = None
    is_shared = True  # Two users who do it have the same aim, so it must happen only once between them.

    async def prepare(self, client, order):
        if self.workflow:
            await client.start(self.workflow, {"order": order}, id=order)


class Answer(Action):
    """The card below belongs to another run, and nobody means to answer it."""

    label = None

    async def prepare(self, client, order):
        for each in (order, f"{order}-below"):
            await super().prepare(client, each)

    async def open(self, page, order):
        await visit(page, f"inbox?q={order}")
        card = await self.fill(page.get_by_role("article"), order)
        return Ready(button(card, self.label), card.locator(".outcome .notice"), self.effects(order))

    async def fill(self, cards, order):
        return cards.first

    def effects(self, order):
        return {("pay", order): 1}


class Approve(Answer):
    workflow, label = "refunds", "Approve"


class Reject(Answer):
    workflow, label = "refunds", "Reject"

    def effects(self, order):
        return {}


class ApproveWithChanges(Answer):
    workflow, label = "refunds", "Approve with changes"

    async def fill(self, cards, order):
        await cards.first.get_by_text("Change the arguments").click()
        await cards.first.get_by_role("textbox", name="Order").fill(f"{order}-changed")
        return cards.first

    def effects(self, order):
        return {("pay", f"{order}-changed"): 1}


class AnswerAQuestion(Answer):
    label = "Send answer"

    async def prepare(self, client, order):
        await client.start("clerk", message="ask", id=order)

    async def fill(self, cards, order):
        await cards.get_by_label("Answer").fill(order)
        return cards.first


class SignalTheThirdItem(Answer):
    label = "Send signal"

    async def prepare(self, client, order):
        await client.start("parcel", {"order": order}, id=order)

    async def fill(self, cards, order):
        await (card := cards.filter(has_text="For the item blue")).get_by_label("Data").fill(order)
        return card

    def effects(self, order):
        return {}

    async def check(self, client, order):
        waits = (await client.ok("GET", f"/v1/runs/{order}/waits"))["items"]
        assert [wait["answer"] and wait["answer"]["data"] for wait in waits] == [None, None, order]


class SendAgain(Answer):
    """The effect is in doubt again at once, so a second press would find a wait to answer."""

    workflow, label = "doubt", "It did not: send again"

    def effects(self, order):
        return {("send", order): 2, ("send", f"{order}-below"): 1}


class ItHappened(Answer):
    workflow, label = "doubt", "It happened"

    async def fill(self, cards, order):
        await cards.first.get_by_label("What it returned").fill("sent")
        return cards.first

    def effects(self, order):
        return {("send", order): 1, ("pay", order): 1, ("send", f"{order}-below"): 1}


class UndoAgain(Answer):
    """The undo fails again at once, so a second press would find a wait to answer."""

    workflow, label = "botched", "Try again"

    def effects(self, order):
        return {("try", order): 2, ("try", f"{order}-below"): 1}


class UndoneByHand(Answer):
    workflow, label = "botched", "I have undone it"

    def effects(self, order):
        return {("try", order): 1, ("try", f"{order}-below"): 1}

    async def check(self, client, order):
        runs = [await client.ok("GET", f"/v1/runs/{each}") for each in (order, f"{order}-below")]
        assert [run["status"] for run in runs] == ["failed", "blocked"]


class TryADivergedRun(Answer):
    """The code has run twice before the press: at the start, and when the signal woke it."""

    workflow, label = "drift", "Try again"

    async def prepare(self, client, order):
        await super().prepare(client, order)
        for each in (order, f"{order}-below"):
            await client.ok("POST", f"/v1/runs/{each}/signals/go", {}, wait=60)

    def effects(self, order):
        return {("run", order): 3, ("run", f"{order}-below"): 2}


class FailADivergedRun(TryADivergedRun):
    label, check = "Fail the run", UndoneByHand.check

    def effects(self, order):
        return {("run", order): 2, ("run", f"{order}-below"): 2}


class Start(Action):
    is_shared = False

    async def open(self, page, order):
        await visit(page, "start/buy")
        await page.get_by_label("order").fill(order)
        return Ready(button(page, "Start"), page.locator(".run-head"), {("pay", order): 1})


class Chat(Action):
    is_shared = False

    async def open(self, page, order):
        await visit(page, f"chat/clerk?thread={order[:9]}")
        await page.get_by_label("Message").fill(order)
        return Ready(button(page, "Send"), page.get_by_text(f"Done: pay {order}"), {("pay", order): 1})


class Retry(Action):
    """The run fails again at once, so a second press would find a failure to retry."""

    workflow = "flaky"

    async def open(self, page, order):
        await visit(page, f"runs/{order}")
        return Ready(button(page, "Retry"), page.locator(".run-actions .notice"), {("try", order): 2})


class Cancel(Action):
    workflow = "hold"

    async def open(self, page, order):
        await visit(page, f"runs/{order}")
        await button(page, "Cancel").press("Enter")
        return Ready(button(page, "Cancel the run"), page.locator(".run-actions .notice"), {("pay", order): 1})


class Fork(Action):
    workflow, is_shared = "draft", False

    async def open(self, page, order):
        await visit(page, f"runs/{order[:9]}?step=text")
        await button(page, "Fork from here").press("Enter")
        await page.get_by_role("textbox", name="Another output").fill(f"[{order}] 12.50")
        forked = page.locator(".run-head").filter(has_not=page.get_by_text(order[:9], exact=True))
        effects = {("try", order[:9]): 1, ("try", f"[{order}] 12.50"): 1}
        return Ready(button(page, "Fork"), forked.or_(page.get_by_text("Forked from")).first, effects)


class RetryInBulk(Action):
    workflow, label = "flaky", "Retry 1"

    async def prepare(self, client, order):
        for each in (order, f"{order}-below"):
            await super().prepare(client, each)

    async def open(self, page, order):
        await visit(page, f"runs?q={order}")
        await page.get_by_label(f"Pick run {order}", exact=True).check()
        await button(page, self.label).press("Enter")
        return Ready(button(page, f"{self.label} run"), page.locator(".bulk .notice"), self.effects(order))

    def effects(self, order):
        return {("try", order): 2, ("try", f"{order}-below"): 1}


class CancelInBulk(RetryInBulk):
    workflow, label = "hold", "Cancel 1"

    def effects(self, order):
        return {("pay", order): 1}


ACTIONS = [Approve, Reject, ApproveWithChanges, AnswerAQuestion, SignalTheThirdItem, SendAgain, ItHappened]
ACTIONS += [UndoAgain, UndoneByHand, TryADivergedRun, FailADivergedRun]
ACTIONS += [Start, Chat, Retry, Cancel, Fork, RetryInBulk, CancelInBulk]


@pytest_asyncio.fixture(loop_scope="module", params=ACTIONS)
async def action(till, request):
    made = request.param()
    made.order = next(ORDERS)
    await made.prepare(till.ana, made.order)
    return made


async def settle(till):
    runs = (await till.ana.ok("GET", "/v1/runs", limit=4))["items"]
    await asyncio.gather(*map(till.ana.settle, runs))


async def assert_counted_once(till, action, *ready):
    await settle(till)
    counted = {key: number for key, number in till.effects.items() if action.order in key[1]}
    assert counted == {key: number for each in ready for key, number in each.effects.items()}
    if hasattr(action, "check"):
        await action.check(till.ana, action.order)


async def test_a_double_click_acts_once(till, pages, action):
    """The second click comes at the worst moment: just after the page has shown what the first one did."""
    ready, posts = await action.open(page := pages[0], action.order), []

    def note(request):
        posts.append(request.method)

    page.on("request", note)
    finger = await Finger.over(ready.press)
    await finger.press()
    await expect(ready.shows).to_be_visible()
    await settle(till)
    await finger.press()
    await assert_counted_once(till, action, ready)
    page.remove_listener("request", note)
    assert posts.count("POST") == 1


async def test_a_press_after_a_lost_reply_acts_once(till, pages, action):
    ready, posts = await action.open(page := pages[0], action.order), []

    async def lose_all_between_two_presses(route):
        if route.request.method == "POST":
            posts.append(route.request)
        response = await route.fetch()
        await (route.abort() if len(posts) == 1 else route.fulfill(response=response))

    async with routed([page], lose_all_between_two_presses):
        await ready.press.click()
        await expect(page.get_by_role("alert").filter(has_text="may or may not")).to_be_visible()
        await settle(till)
        async with page.expect_response(lambda response: response.request.method == "POST"):
            await ready.press.click()
        await expect(ready.shows).to_be_visible()
    await expect(page.get_by_role("main")).not_to_contain_text(re.compile("not used|Nothing was done|refused|may not"))
    await assert_counted_once(till, action, ready)


async def test_two_users_at_once_act_once(till, pages, action):
    orders = [action.order if action.is_shared else f"{action.order}-{name}" for name in ("ana", "bo")]
    both = [await action.open(page, order) for page, order in zip(pages, orders, strict=True)]
    together = asyncio.Barrier(2)

    async def hold_until_both_have_pressed(route):
        if route.request.method == "POST":
            await together.wait()
        await route.continue_()

    async with routed(pages, hold_until_both_have_pressed):
        await asyncio.gather(*(ready.press.click() for ready in both))
        await asyncio.gather(*(expect(ready.shows).to_be_visible() for ready in both))
    await assert_counted_once(till, action, *both)
    if action.is_shared and not isinstance(action, Cancel | CancelInBulk):  # Two cancels do not contradict.
        said = [await ready.shows.inner_text() for ready in both]
        [late] = [index for index, text in enumerate(said) if WAS_LATE.search(text)]
        assert f"by {('bo', 'ana')[late]}" in said[late]
