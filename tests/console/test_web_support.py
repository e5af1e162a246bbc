"""The example app in a real browser, with two users at once and a kill in the middle of their turns."""

import asyncio
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from aiohttp import web
from playwright.async_api import expect

import hames
from hames.server.supervisor import listen
from support import desk

EXAMPLE = Path(hames.__file__).parent / "examples/web_support"


class SlowModel:
    """It streams the first half of each answer, and the rest only while `may_finish` is set."""

    def __init__(self):
        self.may_finish = asyncio.Event()
        self.prompts = []

    async def complete(self, request):
        self.prompts.append(messages := (await request.json())["messages"])
        last, reply = messages[-1], web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await reply.prepare(request)

        async def send(delta, finish=None):
            chunk = {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}
            await reply.write(f"data: {json.dumps(chunk)}\n\n".encode())

        if last["role"] == "tool":
            await send({"content": "The shop says: "})
            await self.may_finish.wait()
            await send({"content": last["content"]}, "stop")
        else:
            order = re.search(r"[AB]\d+", last["content"])
            call = {
                "name": "refund" if order else "my_orders",
                "arguments": json.dumps({"order": order[0]} if order else {}),
            }
            await send({"tool_calls": [{"index": 0, "id": f"c{len(messages)}", "function": call}]}, "tool_calls")
        await reply.write(b"data: [DONE]\n\n")
        return reply


@pytest.fixture
async def model():
    model, app = SlowModel(), web.Application()
    app.router.add_post("/v1/chat/completions", model.complete)
    runner, listener = web.AppRunner(app, handler_cancellation=True), listen("127.0.0.1", 0)
    await runner.setup()
    await web.SockSite(runner, listener).start()
    model.url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
    yield model
    await runner.cleanup()


@pytest.fixture
def app(tmp_path, model):
    """`app.start()` starts it, always on the same port."""

    class App:
        folder = shutil.copytree(EXAMPLE, tmp_path / "app")
        listener = listen("127.0.0.1", 0)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"

        def start(self):
            fd = self.listener.fileno()
            command = [sys.executable, "-m", "uvicorn", "app:app", "--fd", str(fd), "--log-level", "warning"]
            self.process = subprocess.Popen(command, cwd=self.folder, pass_fds=[fd])

        def kill(self):
            self.process.kill()
            self.process.wait()

    settings = App.folder / "hames.toml"
    _, roles = settings.read_text().split("\n\n")
    settings.write_text(f'[models.default]\nmodel = "m"\nbase_url = "{model.url}"\n{roles}')
    (app := App()).start()
    yield app
    app.kill()
    app.listener.close()


async def sign_in(browser, app, name):
    page = await (await browser.new_context()).new_page()
    await page.goto(app.url)
    await page.get_by_label("Name").fill(name)
    await page.get_by_label("Password").fill("demo")
    await page.get_by_role("button", name="Sign in").click()
    return page


async def say(page, text):
    await page.get_by_label("Message").fill(text)
    await page.get_by_role("button", name="Send").dblclick()


@pytest.mark.heavy
async def test_two_users_and_a_kill_leave_nothing_crossed_or_repeated(app, model):
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    async with desk.chromium() as browser:
        pages = ana, bo = await asyncio.gather(*(sign_in(browser, app, name) for name in ("ana", "bo")))
        model.may_finish.set()
        await asyncio.gather(*(say(page, "What did I order?") for page in pages))
        await expect(ana.get_by_role("listitem").last).to_contain_text("a kettle")
        await expect(bo.get_by_role("listitem").last).to_contain_text("a lamp")

        model.may_finish.clear()
        await asyncio.gather(say(ana, "Refund A17"), say(bo, "Refund B52"))
        await ana.get_by_role("button", name="Confirm").dblclick()
        await expect(ana.locator("#draft")).to_have_text("The shop says: ")
        await ana.reload()  # She joins in the middle of the reply.
        await expect(ana.locator("#draft")).to_have_text("The shop says: ")
        await expect(bo.get_by_text("Refund B52?")).to_be_visible()

        app.kill()
        app.start()
        model.may_finish.set()
        await bo.get_by_role("button", name="Confirm").click()
        for page, item, order in ((ana, "kettle", "A17"), (bo, "lamp", "B52")):
            said = ["What did I order?", re.compile(item), f"Refund {order}", f"The shop says: refunded {order}"]
            await expect(page.get_by_role("listitem")).to_have_text(said)
            await expect(page.locator("#draft")).to_be_empty()

        await ana.goto(f"{app.url}/hames/")
        await expect(ana.get_by_role("button", name="Sign in")).to_be_visible()  # It is the console's own.
    assert sorted((app.folder / "refunds.log").read_text().splitlines()) == ["ana A17", "bo B52"]
    assert not any("kettle" in str(prompt) and "lamp" in str(prompt) for prompt in model.prompts)
    assert not any(
        b"token-of-" in file.read_bytes() for file in (app.folder / ".hames").glob("*.db*") if file.is_file()
    )


def test_it_is_short_and_uses_only_public_names():
    source = (EXAMPLE / "app.py").read_text()
    assert len(source.splitlines()) < 100
    assert set(re.findall(r"\bhames\.(\w+)", source)) <= set(hames.__all__)
    assert not re.search(r"from hames|\._[a-z]", source)
