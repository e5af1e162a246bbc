"""The charts, rollouts, evals and tools, against figures that are worked out by hand from providers' recorded replies.

Model     Reply of    In     Cache read  Cache write  Out  Cost
default   DeepSeek    976    896         0            61   80 x $0.001 + 896 x $0.0001 + 61 x $0.002 = $0.2916
unpriced  Groq        336    256         0            96   not known
routed    OpenRouter  2,572  2,240       329          100  $0.00341475, as the reply says
"""

import asyncio
import itertools
import json
import os
import re
from pathlib import Path

import pytest
from playwright.async_api import expect

from hames.evals.datasets import Case
from hames.runs.caller import LOCAL
from hames.runs.evaluation import EvalPlan, Evaluation
from hames.runtime import releases
from support.chat_server import ChatServer, raw
from support.server import Served

pytestmark = pytest.mark.heavy

TOKENS_IN = {"deep": (976, 896), "quick": (336, 256), "routed": (2572, 2240)}  # These pick the recorded replies.
SETTINGS = """
    [models]
    default = { base_url = "URL", model = "deep", price = { input = 1000, cached_input = 100, output = 2000 } }
    unpriced = { base_url = "URL", model = "quick" }
    routed = { base_url = "URL", model = "routed" }
    [roles.member]
    permissions = ["run:*"]
"""
CLAIM = """
    dag: {name: claim, version: "VERSION", output: done}
    tasks:
      - {name: valid, type: value, value: 1, assert: "{{ params.text != 'broken' }}"}
      - {name: read, type: llm, prompt_template: "{{ params.text }}", depends_on: [valid]}
      - {name: last, type: value, value: "{{ read }}"}
      - {name: hold, type: wait, condition: "{{ params.text == 'hold' }}", depends_on: [last]}
      - {name: more, type: llm, model: unpriced, prompt_template: More, condition: "{{ params.text == 'long' }}"}
"""
LONG_VERSION = "2027.01.15-with-a-much-shorter-prompt-and-no-examples-"
ECHO = """
    dag: {name: echo, version: "VERSION", output: "{{ said }}"}
    tasks: [{name: said, type: value, value: "{{ params.text }}"}]
"""
FILES = {
    **{f"workflows/claim{version}.yaml": CLAIM.replace("VERSION", version) for version in "12"},
    **{f"workflows/echo{end}.yaml": ECHO.replace("VERSION", LONG_VERSION + end) for end in "ab"},
    "workflows/screen.yaml": """
        dag: {name: screen}
        tasks:
          - {name: first, type: llm, prompt_template: forbidden, on_error: continue, fallback: refused}
          - {name: second, type: llm, model: routed, prompt_template: "{{ first }}"}
    """,
    "tools/stock.py": """
        import hames

        @hames.tool(effect="read")
        def stock() -> int:
            raise hames.ToolError("the warehouse does not answer")

        @hames.tool(effect="read")
        def price() -> int:
            return 1
    """,
}


@pytest.fixture
async def model():
    path = Path(os.environ.get("HAMES_TEST_DATA", "")) / "provider-replies.jsonl"
    if not path.exists():
        pytest.skip("HAMES_TEST_DATA does not name a folder with provider-replies.jsonl")
    bodies = [row["body"] for row in map(json.loads, path.read_bytes().splitlines()) if not row["stream"]]

    def reply(request):
        usage = '"prompt_tokens": {}, [^}}]*"cached_tokens": {}'.format(*TOKENS_IN[request["model"]])
        [body] = [each for each in bodies if re.search(usage, each)]
        answer = json.loads(body)
        if request["messages"][-1]["content"] == "forbidden":  # No refusal was recorded, so this makes one of a reply.
            answer["choices"][0] |= {"finish_reason": "content_filter", "message": {"role": "assistant", "content": ""}}
        else:
            answer["choices"][0]["finish_reason"] = "stop"
        return raw(answer)

    async with ChatServer(reply) as served:
        yield served


@pytest.fixture
async def server(project, model):
    project.write(FILES | {"hames.toml": SETTINGS.replace("URL", model.url)})
    async with Served(project) as served:
        yield served


def chart(page, title):
    return page.get_by_role("region", name=title, exact=True)


async def expect_legend(page, title, *figures):
    await expect(chart(page, title).locator(".legend b")).to_have_text(list(figures))


async def expect_to_fit_a_phone(page):
    before = page.viewport_size
    await page.set_viewport_size({"width": 360, "height": 740})
    overflows = (
        "[document.documentElement, ...document.querySelectorAll('.table')].map(e => e.scrollWidth - e.clientWidth)"
    )
    assert not any(await page.evaluate(overflows))
    await page.set_viewport_size(before)


async def test_the_charts_count_what_was_spent_once(page, server, project):
    async def fork(run, at):
        await project.settle((await (await project.runs()).fork(run["id"], {"at": at})).id)

    await project.run("claim", {"text": "too old"})
    project.clock.advance("12m")
    source = await project.run("claim", {"text": "just in time"})  # It will be 23.9 hours old.
    project.clock.advance("23h54m")
    for at in ("last", "last", "last", "read"):  # Only the last of these asks the model again.
        await fork(source, at)
    await project.run("claim", {"text": "hold"})
    await project.cancel(await project.run("claim", {"text": "hold"}))
    for text in ("forbidden", "broken", "long"):
        await project.run("claim", {"text": text})
    await fork(await project.run("screen"), "second")  # It inherits the refusal, and asks the second model again.

    # That makes 12 runs, with 7 calls of the default model, 1 of the unpriced and 2 of the routed one.
    await page.goto("/#/charts")
    await expect_legend(page, "Runs", "8", "2", "1", "0", "1")
    await expect(chart(page, "Success rate").locator("strong")).to_have_text("80%8 of 10 that succeeded or failed")
    await expect_legend(page, "Tokens", "646", "11,008", "658", "723")
    await expect(chart(page, "Tokens").locator("strong")).to_have_text("13K89.4% of input cached")
    await expect(chart(page, "Cost").locator("strong")).to_have_text("$2.05without the unpriced calls of 1 run")
    await expect_legend(page, "Cost", re.compile(r"^\$2\.0480(29|3)$"))  # It is $2.0480295.
    await expect_legend(page, "Refusals", "2")
    claims = page.get_by_role("row", name="claim").get_by_role("cell")
    figures = ["claim", "10", "75%", re.compile("s"), re.compile("s"), "6,654", "5,632", "$1.74961 unpriced", "1"]
    await expect(claims).to_have_text(figures)
    await expect_to_fit_a_phone(page)

    plot = chart(page, "Cost").get_by_role("img")
    touch = await page.context.new_cdp_session(page)
    box = await plot.bounding_box()
    await touch.send(
        "Input.dispatchTouchEvent", {"type": "touchStart", "touchPoints": [{"x": box["x"] + 2, "y": box["y"] + 9}]}
    )
    await touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    await expect_legend(page, "Cost", "$0.2916")

    await page.get_by_label("Time", exact=True).select_option("7d")
    await page.get_by_label("Search").fill("CLA")
    await page.reload()
    await expect(page.locator("tbody tr")).to_have_text([re.compile(r"^claim11.*\$2\.0412")])

    async def nearly_all(route):
        stats = await (await route.fetch()).json()
        stats["total"] |= {"succeeded": 2499, "failed": 1, "success_rate": 2499 / 2500}
        await route.fulfill(json=stats)

    await page.goto(f"/#key={(await server.client('alice', 'member')).key}")
    await expect(page.get_by_text("alice")).to_be_visible()
    await page.route("**/v1/stats?*", nearly_all)
    await page.goto("/#/charts")
    await expect(page.get_by_text("These are only your own runs")).to_be_visible()
    await expect(chart(page, "Success rate").locator("strong")).to_contain_text("99.96%2,499 of 2,500")


async def test_a_rollout_says_who_is_served_and_what_a_run_costs(page, server, project):
    engine = server.engine
    await releases.start(engine, "claim", "2", 0.5, sticky="run")
    [rollout] = await engine.rollouts.current()

    async def run_on(version, texts):
        ids = (id for id in map(str, itertools.count()) if rollout.version_for("default", "", None, id) == version)
        return [await project.run("claim", {"text": text}, id=id) for text, id in zip(texts, ids, strict=False)]

    await run_on("1", ["fine", "fine", "long", "forbidden", "broken", "hold"])
    first, *_ = await run_on("2", ["fine"] * 8 + ["broken"] * 4)
    await project.settle((await (await project.runs()).fork(first["id"], {"at": "read"})).id)
    await engine.rollouts.close()

    await page.goto("/#/rollouts")
    card, time = page.get_by_role("region", name="claim"), re.compile("s$")
    await expect(card).to_contain_text("50% get version 1, 50% get version 2")
    stable = ["1 stable", "5", "40%2 of 5", "916", "$0.2187without 1 unpriced run", time]  # 3 calls in 4 priced runs
    canary = ["2 canary", "12", "33.3%4 of 12", "691", "$0.1944", time]  # 8 calls in 12 runs
    await expect(card.get_by_role("cell")).to_have_text(stable + canary)
    await expect_to_fit_a_phone(page)

    await releases.conclude(engine, "claim", "promoted")
    await page.reload()
    await expect(card.locator(".facts dd")).to_have_text(["100% get version 2", "just now", "decided by hand"])
    await releases.conclude(engine, "claim", "rolled_back")
    (project.folder / "workflows/claim1.yaml").unlink()
    await engine.reload()
    await page.get_by_label("State").select_option("promoted")
    await expect(page.get_by_text("No rollouts here")).to_be_visible()
    await page.get_by_label("State").select_option("rolled_back")
    await expect(card).to_contain_text("no version 1 of claim, so its runs get version 2")
    await expect(card.locator(".facts dd").first).to_have_text("100% get version 2")
    await expect(card.get_by_role("listitem")).to_contain_text(["Rolled back", "Promoted", "Canary at 50%"])
    await expect_to_fit_a_phone(page)


async def test_an_eval_shows_its_state_and_reaches_every_case(page, server):
    cases = [Case(id=f"c{n}", params={"text": f"word{n}"}, expected=f"word{n}" * (n != 519)) for n in range(520)]
    is_wanted, reached = asyncio.Event(), asyncio.Event()

    async def slow_at_ten(case, run):
        if case["id"] == "c10":
            reached.set()
            await is_wanted.wait()
        return True

    def evaluation(cases, **plan):
        return Evaluation(server.engine, EvalPlan("echo", "words.csv", **plan), cases, LOCAL)

    await evaluation(cases[:1], versions=[LONG_VERSION + end for end in "ab"]).run(1, lambda *_: None, fresh=False)
    running = asyncio.create_task(evaluation(cases, scorers=[slow_at_ten]).run(1, lambda *_: None, fresh=False))
    await reached.wait()
    await page.goto("/#/evals")
    rows = page.locator("tbody tr")
    await expect(rows).to_contain_text(["Running10 of 520 runs", re.compile("examples-a.*examples-b.*Ended")])
    await expect_to_fit_a_phone(page)
    running.cancel()
    await asyncio.wait([running])
    await rows.first.get_by_role("link").click()
    await expect(page.get_by_role("main")).to_contain_text("Interrupted10 of 520 runs")

    is_wanted.set()
    await evaluation(cases, scorers=[slow_at_ten]).run(8, lambda *_: None, fresh=False)
    await expect(page.get_by_role("main")).to_contain_text("99.8% 519 of 520 runs passed")
    await page.get_by_role("button", name="Show more").click()
    await expect(rows).to_have_count(100)
    await page.get_by_label("Cases").select_option("failed")
    await expect(rows).to_have_text([re.compile('c519{"text":"word519"}.*Failed')])
    await page.get_by_role("link", name="Failed").click()
    await expect(page.locator(".run-head")).to_be_visible()
    await page.go_back()
    await expect(rows).to_have_text([re.compile("c519")])
    await page.get_by_label("Cases").select_option("")
    await page.get_by_label("Search").fill("WORD51")
    await expect(rows).to_have_count(11)
    await expect_to_fit_a_phone(page)
    await page.goto("/#/evals?q=examples-A")
    await expect(rows).to_have_text([re.compile("Ended1")])
    await rows.get_by_role("link").click()
    await expect(page.get_by_role("heading", level=2)).to_have_text([f"echo@{LONG_VERSION}{end}" for end in "ab"])
    await expect_to_fit_a_phone(page)


async def test_a_dead_tool_comes_first_with_its_reason(page, admin):
    for name in ["price", *["stock"] * 6]:
        await admin.ok("POST", f"/v1/tools/{name}/call", {})
    await page.goto("/#/tools")
    rows = page.locator("tbody tr")
    await expect(rows.first).to_have_text(re.compile(r"Degradedstock.*its last 6 calls failed.*read60%"))
    await expect_to_fit_a_phone(page)
    await page.get_by_label("Search").fill("PRI")
    await page.reload()
    await expect(rows).to_have_text([re.compile("Healthyprice.*100%")])
