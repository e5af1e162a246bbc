import os
import runpy
from pathlib import Path

import pytest

import hames
from hames.agents.routing import search
from hames.testing import ScriptedModel

call = ScriptedModel.call
KEYWORDS = "[agent.context]\nvectors = false"


def tool(name, description, **keys):
    return hames.tool(name=name, description=description, effect="read", **keys)(lambda: name)


@pytest.fixture
def many(shop):
    shop.project.objects += [tool(f"filler_{number}", f"Does chore number {number}") for number in range(30)]
    shop.project.objects += [
        tool("weather", "Gives the forecast for a city", group="sky"),
        tool("zenith", "Tells where the sun stands", group="sky"),
        tool("radar", "Gives the forecast of rain", permission="radar"),
        tool("translate", "把文字翻译成英文"),
    ]
    return shop


async def test_up_to_twenty_tools_are_all_offered(many):
    many.define("Hi", tools=["filler_1?", "filler_2?"])
    await many.say()
    assert len(many.offered()) == 20


async def test_past_twenty_it_is_offered_ten_by_intent_and_group_and_none_that_it_may_not_call(many):
    many.project.write({"hames.toml": '[roles.guest]\npermissions = ["run:support"]'})
    many.define("Sunny", "好", tools=["*"], keys=KEYWORDS)
    await many.say("What is the forecast?", caller=await many.project.caller("guest", ["guest"]))
    assert len(many.offered()) == 11 and {"weather", "zenith", "search_tools"} <= set(many.offered())
    assert "radar" not in many.offered()
    await many.say("请帮我翻译这句话")
    assert "translate" in many.offered()


async def test_it_can_search_for_more(many):
    many.define(call("search_tools", query="sun"), call("zenith"), "Noon", tools=["*"], keys=KEYWORDS)
    await many.say("Do the chores")
    assert "zenith" not in many.offered(0) and "zenith" in many.offered(1) and len(many.offered(1)) == 11
    assert many.results()[-1] == "zenith"


async def test_a_tool_that_is_down_is_not_offered(shop, unused_tcp_port):
    url = f"http://127.0.0.1:{unused_tcp_port}"
    files = {"tools/gone.yaml": f"name: gone\nendpoint: {url}\neffect: read\nhealth_check: {{endpoint: /health}}"}
    shop.project.write(files | {"hames.toml": "[tools]\nhealth_failures = 1"})
    shop.define("Hi", "Hi", tools=["gone", "find_order"])
    await shop.say()
    engine = await shop.project.engine()
    await (await engine.catalog()).services.tools.check_health()
    await shop.say()
    assert (shop.offered(0), shop.offered(1)) == (["gone", "find_order"], ["find_order"])


@pytest.mark.parametrize(("use_vectors", "least"), [(False, 0.96), pytest.param(True, 0.98, marks=pytest.mark.heavy)])
async def test_the_right_tool_is_among_the_ten_offered(use_vectors, least):
    folder = Path(os.environ.get("HAMES_TEST_DATA", ""), "tool-choice")
    if not folder.is_dir():
        pytest.skip("HAMES_TEST_DATA has no tool-choice folder")
    hit_rate = runpy.run_path(str(Path(__file__).parents[2] / "bench" / "tool_routing.py"))["hit_rate"]
    assert await hit_rate(folder, use_vectors) >= least


async def test_tools_search_gives_what_an_agent_would_be_offered(many):
    services = (await (await many.project.engine()).catalog()).services
    assert [each.name for each in await search(services.tools, "翻译", 1, services.retrieval)] == ["translate"]
