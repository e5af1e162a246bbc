import shutil

import pytest
from playwright.async_api import expect

from support import desk
from support.chat_server import ChatServer
from support.server import Served

expect.set_options(timeout=30_000)


@pytest.fixture
async def model():
    async with ChatServer(desk.reply) as served:
        yield served


@pytest.fixture
async def server(project, model):
    desk.furnish(project, model.url)
    async with Served(project) as served:
        yield served


@pytest.fixture
async def admin(server):
    return await server.client()


@pytest.fixture
async def page(server, admin):
    """Signed in through the link that `hames serve` prints. It may throw nothing, and ask no other host."""
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    async with desk.chromium() as browser:
        page, faults = await browser.new_page(base_url=server.url), []
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: server.url in request.url or faults.append(request.url))
        await page.goto(f"/#key={admin.key}")
        await expect(page.get_by_role("heading", name="Runs")).to_be_visible()
        yield page
        assert faults == []
