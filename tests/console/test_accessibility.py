"""axe-core on every page and dialog: on a desktop in the light theme, and on a phone in the dark one."""

import sys
from pathlib import Path

import pytest
from playwright.async_api import expect

from support import desk, showroom
from support import till as tills
from support.chat_server import ChatServer
from support.till import button, visit

pytestmark = pytest.mark.heavy

AXE = Path(sys.prefix) / "node/node_modules/axe-core/axe.min.js"
LOOKS = [("light", tills.SCREENS["desktop"]["viewport"]), ("dark", tills.SCREENS["phone"]["viewport"])]
FIND_SERIOUS = """async () => {
    const { violations } = await axe.run({ resultTypes: ["violations"], preload: false });
    const serious = violations.filter(({ impact }) => impact === "serious" || impact === "critical");
    return serious.map(({ id, nodes }) => `${id}: ${nodes[0].html.slice(0, 150)} ${nodes[0].failureSummary}`);
}"""


async def fill_the_shop(till):
    ana, alice = await till.server.client("ana", "admin"), await till.server.client("alice", "member")
    await desk.compare_models(till.server.engine)
    await desk.start_canary(till.server.engine)
    await showroom.broken_grinder(alice, ana)
    await ana.start("triage", {"complaint": "It is somehow wrong"}, id="failed", tags={"order": "A-1042"})
    await ana.start("triage", {"complaint": "somehow " + "x" * 300}, id="y" * 100)
    await ana.ok("POST", "/v1/memory/alice", {"text": "She grinds for espresso."})
    await ana.start("billing")
    await ana.start("returns")
    await alice.start("support", message="Where is my order?", thread="help")
    await alice.start("support", message="Please refund it", thread="help", id="asks")
    return ana


async def tour(page):
    """Yields a name each time that the page shows something else."""
    addresses = ["runs", "runs/failed", f"runs/{'y' * 100}", "runs/story", "start", "start/triage", "chat"]
    addresses += ["chat/support?thread=help", "threads/visit", "threads/visit?view=files", "memory"]
    for address in [*addresses, "memory/alice", "charts", "tools", "rollouts", "evals"]:
        await visit(page, address)
        await expect(page.get_by_role("heading", level=1)).to_be_visible()
        yield address
    await page.get_by_role("link", name="triage").click()
    await expect(page.get_by_role("link", name="Failed").first).to_be_visible()
    yield "an eval"

    await visit(page, "inbox")
    await page.get_by_text("Change the arguments").click()
    yield "inbox"
    await button(page, "Reject").click()
    await button(page, "Send signal").click()
    await expect(page.get_by_text("Rejected by ana")).to_be_visible()
    yield "inbox, answered"
    await visit(page, "start/ship")
    await button(page, "Add to lines").click()
    await button(page, "Start").click()
    yield "a form with errors"
    await visit(page, "runs?period=custom")
    await page.get_by_label("Pick all").check()
    yield "picked runs"

    for address, opener in (
        ("runs/failed", "Fork from here"),
        ("runs/story?step=turn%231", "Edit and try again"),
        ("runs/story", "Save as an eval case"),
    ):
        await visit(page, address)
        await button(page, opener).press("Enter")
        await expect(page.get_by_role("dialog").get_by_role("textbox").first).to_be_visible()
        yield opener
    await visit(page, "runs/gone")
    yield "an error"
    await button(page, "Sign out").click()
    await expect(page.get_by_label("API key")).to_be_visible()
    yield "signing in"


async def examine(page):
    if not await page.evaluate("'axe' in window"):
        await page.evaluate(AXE.read_text("utf-8"))
    found = []
    for theme, size in LOOKS:
        await page.emulate_media(color_scheme=theme)
        await page.set_viewport_size(size)
        found += [f"{theme}: {each}" for each in await page.evaluate(FIND_SERIOUS)]
        if await page.evaluate("document.documentElement.scrollWidth") > size["width"]:
            found.append(f"it is wider than {size['width']} px")
    return found


async def test_no_page_has_a_serious_fault_or_is_wider_than_a_phone(tmp_path):
    if not AXE.exists():
        pytest.skip("axe-core is not installed; `make .venv/node` does that")
    async with (
        ChatServer(showroom.Model()) as model,
        tills.opened(tmp_path, lambda project: showroom.furnish(project, model.url)) as till,
    ):
        page = await till.page(await fill_the_shop(till))
        found = {name: faults async for name in tour(page) if (faults := await examine(page))}
        assert (found, till.faults) == ({}, [])
