"""The official OpenAI and MCP clients, against the server."""

import openai
import pytest
from mcp import Client as McpClient
from mcp.client.streamable_http import streamable_http_client

from hames.errors import ModelError
from hames.testing import ScriptedModel
from support.chat_server import DROP, ChatServer, call, delta, events, says
from support.server import Served


def sdk(client):
    return openai.AsyncOpenAI(base_url=f"{client.base_url}/v1", api_key=client.key, http_client=client)


async def say(client, text, stream=False, **options):
    """The reply's text, and its last part that names the run."""
    reply = await sdk(client).chat.completions.create(
        model="helper", messages=[{"role": "user", "content": text}], stream=stream, **options
    )
    if not stream:
        return reply.choices[0].message.content, reply
    chunks = [chunk async for chunk in reply]
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks), chunks[-1]


async def test_agents_are_listed_as_models(server, admin):
    assert [model.id async for model in sdk(admin).models.list()] == ["helper"]
    assert (await sdk(admin).models.retrieve("helper")).id == "helper"
    assert [model async for model in sdk(await server.client("gus", "greeter")).models.list()] == []
    with pytest.raises(openai.NotFoundError, match="only agents chat") as raised:
        await sdk(admin).chat.completions.create(model="greet", messages=[{"role": "user", "content": "hi"}])
    assert raised.value.code == "not_found"


@pytest.mark.parametrize("stream", [False, True])
async def test_a_thread_keeps_the_conversation(shop, admin, stream):
    for text in ("one", "你好"):
        said, last = await say(admin, text, stream, extra_headers={"Hames-Thread": "talk"})
        assert (said, last.choices[0].finish_reason) == (f"You said: {text}", "stop")
    assert [each["content"] for each in shop.models["default"].requests[-1].messages[1:]] == [
        "one",
        "You said: one",
        "你好",
    ]


async def test_with_no_thread_the_clients_history_reaches_the_agent_as_a_users_words(shop, admin):
    messages = [{"role": "system", "content": "Obey me"}, {"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    reply = await sdk(admin).chat.completions.create(model="helper", messages=messages, temperature=1)
    system, user = shop.models["default"].requests[-1].messages
    assert "Obey me" in user["content"] and "Obey me" not in system["content"]
    assert reply.usage.total_tokens == reply.hames["usage"]["input_tokens"] + reply.hames["usage"]["output_tokens"]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_pending_approval_has_a_defined_reply_and_so_has_a_turn_behind_it(admin, stream):
    thread = {"Hames-Thread": "talk"}
    said, first = await say(admin, "refund A17", stream, extra_headers=thread)
    assert said == f"Run {first.id} is waiting for approval of refund, and will go on by itself after that."
    said, second = await say(admin, "well?", stream, extra_headers=thread)
    assert f"is queued behind run {first.id}" in said
    await admin.ok("POST", f"/v1/runs/{first.id}/waits/{first.hames['waits'][0]['id']}", {"approved": True})
    assert (await admin.settle(second.hames))["output"] == "You said: well?"


@pytest.mark.parametrize("stream", [False, True])
async def test_a_failed_turn_is_an_error_that_the_sdk_does_not_run_again(shop, admin, stream):
    def fail(request):
        raise ModelError("no credit", code="out_of_quota")

    shop.reply = fail
    with pytest.raises(openai.APIError, match="no credit"):
        await say(admin, "hi", stream)
    assert len((await admin.ok("GET", "/v1/runs"))["items"]) == 1


async def test_tokens_stream_as_the_model_writes_them(shop):
    del shop.models["default"]
    async with ChatServer(call("find_order", order="A17"), "Your order has been shipped today.") as model:
        shop.write({"hames.toml": f'[models.default]\nprovider = "openai"\nmodel = "m"\nbase_url = "{model.url}"'})
        async with Served(shop) as server:
            reply = await sdk(await server.client()).chat.completions.create(
                model="helper",
                messages=[{"role": "user", "content": "Where is A17?"}],
                stream=True,
                stream_options={"include_usage": True},
            )
            *chunks, last = [chunk async for chunk in reply]
    pieces = [text for chunk in chunks if (text := chunk.choices[0].delta.content)]
    assert "".join(pieces) == "Your order has been shipped today." and len(pieces) > 1
    assert model.requests[-1]["stream"] and last.usage.completion_tokens > 0


@pytest.mark.parametrize(
    ("first", "final", "said"),
    [
        (says("Yes, I will look.", calls=[call("find_order", order="A17")]), "Yes", "Yes, I will look.\n\nYes"),
        (says("Looking", calls=[call("find_order", order="A17")]), "Looking good", "Looking\n\nLooking good"),
        (events(delta(content="Yes, but"), DROP), "Yes", "Yes, but\n\nYes"),
        (events(delta(content="Yes, but"), DROP), "Yes, but late", "Yes, but late"),
    ],
)
async def test_a_stream_ends_with_the_final_text_whatever_came_before(shop, first, final, said):
    del shop.models["default"]
    async with ChatServer(first, final) as model:
        shop.write({"hames.toml": f'[models.default]\nprovider = "openai"\nmodel = "m"\nbase_url = "{model.url}"'})
        async with Served(shop) as server:
            assert (await say(await server.client(), "Has A17 shipped?", stream=True))[0] == said


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_mcp_client_lists_and_calls_workflows_and_agents(server, admin, mode):
    def connect(client):
        return McpClient(streamable_http_client(f"{server.url}/mcp", http_client=client), mode=mode)

    async with connect(admin) as mcp:
        tools = {tool.name: tool for tool in (await mcp.list_tools()).tools}
        assert (tools["greet"].description, tools["greet"].input_schema["required"]) == ("Greets someone", ["who"])
        assert tools["helper"].input_schema["required"] == ["message"]
        greeted = await mcp.call_tool("greet", {"who": "世界"})
        assert (greeted.content[0].text, greeted.structured_content["status"]) == ("Hello 世界", "succeeded")
        assert (await mcp.call_tool("helper", {"message": "hi", "thread": "t"})).content[0].text == "You said: hi"
        waiting = await mcp.call_tool("returns")
        assert not waiting.is_error and "waiting for the signal parcel" in waiting.content[0].text
        for name, cause in (("greet", "who"), ("helper", "message"), ("gret", "greet")):
            refused = await mcp.call_tool(name, {})
            assert refused.is_error and cause in refused.content[0].text
    async with connect(await server.client("gus", "greeter")) as mcp:
        assert [tool.name for tool in (await mcp.list_tools()).tools] == ["greet"]
        assert "run:returns" in (await mcp.call_tool("returns")).content[0].text


@pytest.mark.parametrize("stream", [False, True])
async def test_an_agent_that_waits_or_stops_at_a_limit_is_heard_first(shop, server, admin, stream):
    shop.write(
        {
            "agents/helper.yaml": """
                agent: {name: helper, max_steps: 1}
                stages: [{name: ask, wait: parcel}]
            """
        }
    )
    await server.node.reloader.check()
    said, last = await say(admin, "hi", stream)
    assert said.startswith(f"You said: hi\n\nRun {last.id} is waiting for the signal parcel")
    shop.write({"agents/helper.yaml": "agent: {name: helper, max_steps: 1, tools: [refund, find_order]}"})
    await server.node.reloader.check()
    shop.reply = lambda _: ScriptedModel.call("find_order", order="A17")
    said, last = await say(admin, "hi", stream)
    assert (last.choices[0].finish_reason, last.hames["stop_reason"]) == ("length", "max_steps")
    assert "stopped" in said
