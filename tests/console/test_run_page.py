import asyncio
import io
import re
import wave

import pytest
from PIL import Image
from playwright.async_api import expect

from support import desk
from support.chat_server import HANG, delta, events

pytestmark = pytest.mark.heavy

VAGUE = {"complaint": "It is somehow wrong"}


def section(page, name):
    return page.get_by_role("region", name=name, exact=True)


def headline(page):
    return page.locator(".run-head .status")


async def test_one_click_leads_from_the_list_to_the_failing_prompt_and_then_to_a_retry(page, admin, model):
    await admin.start("triage", VAGUE, id="odd/id?#%")
    await page.get_by_role("link", name="triage").click()
    await expect(section(page, "Prompt")).to_contain_text("Decide on this claim: It is somehow wrong")
    attempts = section(page, "Attempts")
    await expect(attempts.get_by_role("listitem")).to_contain_text('is not of type "number"')
    await expect(attempts.locator(".message").last).to_contain_text("most of it")
    await attempts.get_by_text("Exact request").click()
    await expect(attempts).to_contain_text('"model": "desk-8b"')
    await expect(page.get_by_role("button", name="verdict, failed")).to_have_attribute("aria-pressed", "true")

    await page.get_by_role("button", name="order, succeeded").click()
    await page.reload()
    await expect(section(page, "Arguments")).to_contain_text("A-1042")

    model.replies[:] = ['{"refund": 1}', desk.reply]
    await page.get_by_role("button", name="Retry").click()
    await expect(headline(page)).to_have_text("Succeeded")
    await expect(page.get_by_role("button", name="verdict, succeeded")).to_be_visible()


async def test_a_fork_with_another_model_gets_past_the_failed_step(page, admin):
    await admin.start("triage", VAGUE, id="first")
    await page.goto("/#/runs/first")
    await page.get_by_role("button", name="Fork from here").click()
    await page.get_by_label("Another model").fill("careful")
    await page.get_by_role("button", name="Fork", exact=True).click()
    await expect(headline(page)).to_have_text("Succeeded")
    await expect(section(page, "Details").get_by_role("link", name="first")).to_be_visible()


async def test_a_hostile_tool_reply_is_shown_as_text(page, admin):
    await admin.start("mirror", {"value": f"{desk.HOSTILE}\u202e\x9b"}, id=desk.HOSTILE)
    await page.get_by_role("link", name="mirror").click()
    await page.get_by_role("option", name="reply").click()
    await expect(section(page, "Output")).to_contain_text(f"Got {desk.HOSTILE}‹U+202E›‹U+009B›")
    assert await page.locator("main img, main script, main [href^=javascript]").count() == 0
    assert await page.evaluate("window.hacked") is None


async def test_the_slider_shows_what_the_model_saw_at_each_frame(page, admin):
    await admin.start("support", message="Where is my order?", id="talk")
    await page.goto("/#/runs/talk")
    await page.get_by_role("slider").press("Home")
    await expect(section(page, "Context budget")).to_contain_text(re.compile(r"of 2,\d+ tokens.*Instructions\d+"))
    await expect(section(page, "Prompt")).not_to_contain_text("Espresso grinder")
    await expect(page.get_by_role("option", name="turn#2, pending")).to_be_visible()
    await page.keyboard.press("]")
    await expect(section(page, "Arguments")).to_contain_text("A-1042")
    await page.keyboard.press("]")
    await expect(section(page, "Prompt")).to_contain_text("Espresso grinder")
    await expect(section(page, "Reply")).to_contain_text("Your grinder was delivered.")


async def test_a_run_is_followed_live_and_cancelled(page, admin, model):
    watching = asyncio.Event()

    async def half_a_reply(_):
        await watching.wait()
        return events(delta(content="So far so good"), HANG)

    model.replies[:] = [half_a_reply]
    await admin.start("triage", VAGUE, id="slow", wait=0)
    async with page.expect_response(re.compile("/events")):
        await page.goto("/#/runs/slow")
    await expect(page.get_by_role("button", name="summary, running")).to_be_visible()
    watching.set()
    await expect(page.locator(".live-output")).to_have_text("So far so good")
    await page.get_by_role("button", name="Cancel").click()
    await page.get_by_role("button", name="Cancel the run").click()
    await expect(headline(page)).to_have_text("Cancelled")


async def test_a_long_run_draws_only_the_rows_in_sight(page, admin):
    await admin.start("count", {"steps": 500}, id="long")
    await page.goto("/#/runs/long")
    await page.get_by_role("listbox").press("End")
    await expect(section(page, "Output")).to_contain_text("998")
    await expect(page.get_by_role("option", name="double#500")).to_be_in_viewport()
    assert await page.get_by_role("option").count() < 60


async def test_pictures_and_sounds_are_shown_and_other_files_only_saved(page, admin):
    picture, sound = io.BytesIO(), io.BytesIO()
    Image.new("RGB", (40, 30), "teal").save(picture, "PNG")
    with wave.open(sound, "wb") as writer:
        writer.setparams((1, 1, 8000, 0, "NONE", ""))
        writer.writeframes(bytes(8000))
    contents = {"image/png": picture.getvalue(), "audio/wav": sound.getvalue(), "image/svg+xml": b"<svg/>"}
    files = [
        (await admin.post("/v1/files", content=data, headers={"Content-Type": type}, params={"name": type[-3:]})).json()
        for type, data in contents.items()
    ]
    await admin.start("mirror", {"value": files}, id="files")
    await page.goto("/#/runs/files")
    output = section(page, "Output")
    await expect(output.locator("img")).to_have_js_property("naturalWidth", 40)
    await expect(output.locator("audio")).to_have_js_property("duration", 1)
    async with page.expect_download() as download:
        await output.get_by_role("button", name="Download").last.click()
    assert (await (await download.value).path()).read_bytes() == b"<svg/>"
    assert await output.locator("img").count() == 1
