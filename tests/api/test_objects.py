import asyncio

import hames
from hames.testing import ScriptedModel


def price_tool(version):
    @hames.tool(effect="read", version=version)
    def price() -> str:
        return f"from version {version}"

    return price


async def test_an_agent_calls_the_version_of_a_tool_that_it_was_given(tmp_path):
    model = ScriptedModel(*[ScriptedModel.call("price"), "Done"] * 2)
    agent = hames.Agent("seller", model=model, tools=[price_tool("1")])
    await agent.run("How much?")
    async with hames.Runtime(tmp_path, include=[price_tool("2")]) as runtime:
        await runtime.run(agent, message="How much?")
    assert [request.messages[-1]["content"] for request in model.requests[1::2]] == ["from version 1"] * 2


async def test_a_runtime_that_is_opened_again_advances_a_run_that_it_starts_again(tmp_path):
    went_on = asyncio.Event()

    @hames.workflow
    async def patient(ctx):
        await ctx.wait("go")
        went_on.set()

    runtime = hames.Runtime(tmp_path)
    async with runtime:
        await (await runtime.start(patient, id="one")).settled()
    async with runtime:
        await (await runtime.start(patient, id="one")).signal("go")
        await asyncio.wait_for(went_on.wait(), 10)
