import json

import pytest

from hames.errors import ModelError
from hames.models.messages import tool_message, user_message
from hames.models.record import exact_request
from support.chat_server import ChatServer, call, fails, says
from support.model_rig import PIXEL, PIXEL_BASE64, TONE, WEATHER


async def test_a_plain_call_sends_only_what_it_must(models, server):
    server.script(says("Hi there", usage=(12, 3)))
    assert await models.ask("你好", system="Be brief.") == "Hi there"
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "你好"}]
    assert server.requests == [{"model": "default", "messages": messages}]
    assert "Authorization" not in server.headers[0]
    assert models.last_run["usage"] == {"input_tokens": 12, "output_tokens": 3, "usd": None}


@pytest.mark.parametrize("stream", [False, True])
async def test_a_tool_call_and_its_result_go_round(models, server, stream):
    models.configure(stream=stream)
    server.script(call("maps__weather", city="Oslo"), "Cold")
    tools = [WEATHER | {"name": "maps.weather"}]
    reply = await models.chat(tools=tools)
    [made] = reply.tool_calls
    assert (made.name, made.args, reply.stop_reason) == ("maps.weather", {"city": "Oslo"}, "tool_calls")
    history = [user_message("Hi"), reply.message, tool_message(made, "-3")]
    assert (await models.chat(history, tools=tools)).output == "Cold"
    _, asked, result = server.requests[1]["messages"]
    assert asked["tool_calls"][0]["function"] == {"name": "maps__weather", "arguments": '{"city":"Oslo"}'}
    assert result == {"role": "tool", "content": "-3", "tool_call_id": "call_1"}


async def test_the_record_holds_every_attempt_as_it_crossed_the_wire(models, server):
    server.script(fails(503, "busy"), {"tone": "meh"}, {"tone": "good"})
    await models.chat(tools=[WEATHER], output_schema=TONE)
    detail = await models.detail()
    attempts = detail["attempts"]
    assert [exact_request(detail, each) for each in attempts] == server.requests
    assert [each["request_id"] for each in attempts] == [each["X-Request-Id"] for each in server.headers]
    assert (attempts[0]["status"], attempts[0]["code"]) == (503, "overloaded")
    assert "meh" in attempts[1]["problems"][0]
    assert json.loads(attempts[2]["raw_reply"])["choices"][0]["message"]["content"] == '{"tone": "good"}'
    assert (attempts[2]["stop_reason"], attempts[2]["problems"], detail["defence"]) == ("stop", [], "feedback")
    assert models.last_run["usage"]["input_tokens"] == 20


async def test_no_key_reaches_the_record_an_error_or_a_log(models, server, caplog):
    caplog.set_level("DEBUG", "hames")
    models.configure(api_key="sk-very-secret", headers={"api-key": "azure-secret"})
    server.script(fails(401, "Wrong key sk-very-secret or azure-secret"))
    with pytest.raises(ModelError) as raised:
        await models.ask()
    assert server.headers[0]["Authorization"] == "Bearer sk-very-secret"
    everything = f"{await models.steps()} {raised.value} {raised.value.__cause__} {caplog.text}"
    assert "Wrong key" in everything
    assert "-secret" not in everything


async def test_a_resumed_run_does_not_ask_again(models, server, rig):
    server.script("once")

    async def body(scope):
        answer = await models.layer.ask(scope, "ask", "Hello")
        await scope.wait_for_signal("go", "go")
        return answer

    run = await rig.run(body)
    assert (await rig.signal(run, "go"))["output"] == "once"
    assert len(server.requests) == 1


async def test_an_image_is_sent_inline_and_recorded_by_its_digest(models, server):
    server.script("A cat")

    async def body(scope):
        image = scope.run.to_json(PIXEL, "image")
        await models.layer.ask(scope, "ask", "What is it?", files=[image])
        return image

    image = await models.run(body)
    assert (
        server.requests[0]["messages"][0]["content"][0]["image_url"]["url"] == f"data:image/png;base64,{PIXEL_BASE64}"
    )
    assert f"<file {image['file']}>" in str(await models.detail())


async def test_a_lone_surrogate_travels_as_an_escape(models, server):
    server.script(lambda body: body["messages"][0]["content"])
    assert await models.ask("a\ud83db\x00한") == "a\ud83db\x00한"


async def test_azure_keeps_its_query_and_the_record_does_not(models, server):
    models.configure(base_url=f"{server.origin}/openai/deployments/x/?api-version=2025-01-01")
    server.script("ok")
    await models.ask()
    assert server.urls == [f"{server.origin}/openai/deployments/x/chat/completions?api-version=2025-01-01"]
    assert "api-version" not in str(await models.detail())


@pytest.mark.parametrize(("no_proxy", "expected"), [("", "through the proxy"), ("127.0.0.1", "direct")])
async def test_proxy_variables_are_honoured(models, server, monkeypatch, no_proxy, expected):
    async with ChatServer("through the proxy") as proxy:
        monkeypatch.setenv("http_proxy", proxy.origin)
        monkeypatch.setenv("no_proxy", no_proxy)
        server.script("direct")
        assert await models.ask() == expected


async def test_usage_is_estimated_where_a_server_counts_none(models, server):
    server.script(says("Four words in all", usage=None))
    await models.ask()
    assert models.last_run["usage"]["output_tokens"] == 5
    assert (await models.detail())["attempts"][0]["usage_estimated"]
