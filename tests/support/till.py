"""A project whose every effect is counted by an outside ledger, and people who use its console."""

import asyncio
import contextlib
import re
import shutil
import time

import pytest
from playwright.async_api import expect

from support import desk
from support.ledger import Ledger
from support.project import TestProject
from support.server import Served

SCREENS = {
    "desktop": {"viewport": {"width": 1280, "height": 800}},
    "phone": {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True},
}

CODE = """
    import asyncio, datetime, decimal, enum, http.client, json, time
    from typing import Annotated, Literal

    import pydantic

    import hames
    from hames.testing import ScriptedModel

    def count(effect, order):
        ledger = http.client.HTTPConnection("LEDGER")
        ledger.request("POST", f"/{effect}", json.dumps({"order": order}))
        ledger.getresponse().read()
        ledger.close()
        return f"{effect} {order}"

    @hames.tool(effect="once")
    def pay(order: str) -> str:
        return count("pay", order)

    @hames.tool(effect="once", approval="{{ args.amount > 10 }}", key="{{ args.order }}")
    def repay(order: str, amount: int = 20) -> str:
        return count("pay", order)

    @hames.tool(effect="once")
    def lose(order: str) -> str:
        count("send", order)
        raise ConnectionResetError("the reply was lost")

    @hames.tool(effect="read", retries=0)
    def decline(order: str) -> str:
        raise hames.ToolError(f"{count('try', order)} was declined")

    def pay_what_was_said(request):
        last = request.messages[-1]
        if last.get("name") in ("pay", "repay"):
            return f"Done: {last['content']}"
        if last["content"].startswith("ask"):
            return ScriptedModel.call("ask_user", question="Which order?")
        if last["content"].startswith("refund "):
            return ScriptedModel.call("repay", order=last["content"].split()[1], amount=20)
        return ScriptedModel.call("pay", order=last["content"])

    clerk = hames.Agent("clerk", model=ScriptedModel(pay_what_was_said), tools=[pay, repay], builtins=["ask_user"])

    @hames.workflow
    async def drift(ctx: hames.Context, order: str) -> None:
        # The ledger counts each time that a worker runs this code, and the step's argument never comes twice.
        await asyncio.to_thread(count, "run", order)
        await ctx.step("stamp", str, time.time_ns(), effect="read")
        await ctx.wait("go")

    class Speed(enum.Enum):
        SLOW = "slow"
        FAST = "fast"

    class Address(pydantic.BaseModel):
        zip: Annotated[str, pydantic.Field(pattern=r"^\\d{5}$")]
        forward_to: "Address | None" = None

    class Card(pydantic.BaseModel):
        kind: Literal["card"]
        last_digits: str

    class Cash(pydantic.BaseModel):
        kind: Literal["cash"]

    class Line(pydantic.BaseModel):
        count: int
        sent: datetime.datetime | None = None

    @hames.workflow
    async def ship(
        ctx: hames.Context,
        day: datetime.date,
        speed: Speed,
        price: decimal.Decimal,
        reference: str | None,
        payment: Annotated[Card | Cash, pydantic.Field(discriminator="kind")],
        lines: list[Line],
        version: str | None = None,
        address: Address | None = None,
        due: datetime.datetime = datetime.datetime(2030, 1, 1),
    ) -> None:
        return None
"""

ORDER = "params: {type: object, required: [order], properties: {order: {type: string}}}"
PAY = '{name: pay, type: tool, tool: pay, args: {order: "{{ params.order }}"}'
WORKFLOWS = {
    "buy": f"{PAY}}}",
    "refunds": '{name: pay, type: tool, tool: repay, args: {order: "{{ params.order }}", amount: 20}}',
    "doubt": '{name: send, type: tool, tool: lose, args: {order: "{{ params.order }}"}}, '
    f"{PAY}, depends_on: [send]}}",
    "flaky": '{name: check, type: tool, tool: decline, args: {order: "{{ params.order }}"}}',
    "declined": '{name: check, type: tool, tool: decline, args: {order: "{{ params.order }}"}, approval: true}',
    "hold": '{name: book, type: value, value: 1, undo: {tool: pay, args: {order: "{{ params.order }}"}}}, '
    "{name: confirmed, type: wait, depends_on: [book]}",
    "botched": '{name: book, type: value, value: 1, undo: {tool: decline, args: {order: "{{ params.order }}"}}}, '
    '{name: confirm, type: value, value: "{{ book.gone }}"}',
    "draft": '{name: text, type: value, value: "{{ params.order }}"}, '
    '{name: again, type: tool, tool: decline, args: {order: "{{ text }}"}}',
    "parcel": "{name: back, type: wait, for_each: [red, green, blue], schema: {type: string}}",
}


class Till:
    def __init__(self, server, ledger, browser):
        self.server, self.effects, self.browser = server, ledger.effects, browser
        self.faults = []

    async def restart(self):
        """Stop the server in the middle of whatever it does, and start another at the same address."""
        project, port = self.server.project, int(self.server.url.rpartition(":")[2])
        await self.server.__aexit__()
        await project.restart()
        self.server = await Served(project, port).__aenter__()

    async def page(self, client, screen="desktop", **options):
        """A page in a browser profile of its own, signed in with this client's key."""
        context = await self.browser.new_context(base_url=self.server.url, **SCREENS[screen], **options)
        page = await context.new_page()
        page.on("pageerror", lambda error: self.faults.append(error.stack))
        await page.goto(f"/#key={client.key}")
        await expect(page.get_by_role("heading", name="Runs")).to_be_visible()
        return page


@contextlib.asynccontextmanager
async def opened(folder, furnish=lambda project: None):
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    project = TestProject(folder)
    async with Ledger() as ledger, desk.chromium() as browser:
        address = re.search(r"http://([\d.:]+)", ledger.files["tools/look.yaml"])[1]
        project.write({"agents/till.py": CODE.replace("LEDGER", address)})
        for name, tasks in WORKFLOWS.items():
            project.write({f"workflows/{name}.yaml": f"{{dag: {{name: {name}, {ORDER}}}, tasks: [{tasks}]}}"})
        furnish(project)
        till = Till(await Served(project).__aenter__(), ledger, browser)
        try:
            yield till
        finally:
            await till.server.__aexit__()
            await project.restart()


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


async def visit(page, address):
    """Go to an address of the console, and wait until its page has replaced the one before."""
    await page.evaluate(
        """async (address) => {
            const changed = new Promise((resolve) => addEventListener("hashchange", resolve, { once: true }));
            if (location.hash === address) dispatchEvent(new Event("hashchange"));
            else location.hash = address;
            await changed;
        }""",
        f"#/{address}",
    )
    await expect(page.get_by_role("main")).to_have_attribute("aria-busy", "false")


class Finger:
    """Presses a place on the screen. Its presses bear times 200 ms apart, however slow this machine is."""

    def __init__(self, page, point):
        self._page, self._point, self._at = page, point, time.time()

    @classmethod
    async def over(cls, target):
        await expect(target).to_be_enabled()
        await target.evaluate("(element) => element.scrollIntoView({ block: 'center' })")
        box = await target.bounding_box()
        return cls(target.page, {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2})

    async def press(self):
        session = await self._page.context.new_cdp_session(self._page)
        if self._page.viewport_size == SCREENS["phone"]["viewport"]:
            method = "Input.dispatchTouchEvent"
            events = [{"type": "touchStart", "touchPoints": [self._point]}, {"type": "touchEnd", "touchPoints": []}]
        else:
            method, click = "Input.dispatchMouseEvent", {**self._point, "button": "left", "clickCount": 1}
            events = [{"type": "mousePressed", **click}, {"type": "mouseReleased", **click}]
        for event in events:
            await session.send(method, event | {"timestamp": self._at})
        self._at += 0.2
        await session.detach()


@contextlib.asynccontextmanager
async def routed(pages, handle):
    for page in pages:
        await page.route("**/v1/**", handle)
    try:
        yield
    finally:
        await asyncio.gather(*(page.unroute_all(behavior="ignoreErrors") for page in pages))
