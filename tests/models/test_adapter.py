"""The providers behind the adapter. Each entry has a loopback base_url and a key, so no other host is asked."""

import json

import pytest

from hames.errors import ModelError
from hames.models.failures import OUTAGES
from hames.models.messages import system_message, tool_message, user_message
from hames.models.record import exact_request
from support.chat_server import HANG, raw
from support.model_rig import PIXEL, TONE, WEATHER, hurried
from support.vendors import aws_event

# The SDKs take seconds to import, and the names of models are retired as time goes by.
pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:Model .* is deprecated")]

SIGNATURE = "c2lnbmVkLXRob3VnaHQ="
OSLO = {"city": "Oslo"}


def anthropic(text=None):
    thought = {"type": "thinking", "thinking": "Hm", "signature": SIGNATURE}
    used = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": OSLO}
    content = [{"type": "text", "text": text}] if text else [thought, used]
    usage = {"input_tokens": 7, "output_tokens": 3}
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m"}
    return head | {"content": content, "stop_reason": "end_turn" if text else "tool_use", "usage": usage}


def google(text=None):
    part = (
        {"text": text} if text else {"functionCall": {"name": "weather", "args": OSLO}, "thoughtSignature": SIGNATURE}
    )
    candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
    return {"candidates": [candidate], "usageMetadata": {"promptTokenCount": 7, "candidatesTokenCount": 3}}


def responses(text=None):
    said = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed"}
    said["content"] = [{"type": "output_text", "text": text, "annotations": []}]
    thought = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": SIGNATURE}
    used = {
        "type": "function_call",
        "id": "fc_1",
        "call_id": "call_1",
        "name": "weather",
        "arguments": json.dumps(OSLO),
    }
    head = {"id": "resp_1", "object": "response", "created_at": 1, "model": "gpt-5", "status": "completed"}
    usage = {"input_tokens": 7, "output_tokens": 3, "total_tokens": 10}
    return head | {"output": [said] if text else [thought, used], "usage": usage}


def bedrock(text=None):
    thought = {"reasoningContent": {"reasoningText": {"text": "Hm", "signature": SIGNATURE}}}
    used = {"toolUse": {"toolUseId": "tooluse_1", "name": "weather", "input": OSLO}}
    message = {"role": "assistant", "content": [{"text": text}] if text else [thought, used]}
    usage = {"inputTokens": 7, "outputTokens": 3, "totalTokens": 10}
    return {"output": {"message": message}, "stopReason": "end_turn" if text else "tool_use", "usage": usage}


PROVIDERS = {
    "anthropic": ("claude-sonnet-4-5", anthropic),
    "google": ("gemini-2.5-flash", google),
    "openai-responses": ("gpt-5", responses),
    "bedrock": ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", bedrock),
}


@pytest.fixture(params=PROVIDERS)
def use(request, models, server, monkeypatch):
    """Configures the provider, and gives the function that writes its replies."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    model, write = PROVIDERS[request.param]
    entry = {"provider": request.param, "model": model, "api_key": "test-key", "region": "us-east-1", "retries": 0}

    def configure(**more):
        models.configure({"chat": {}}, **entry | {"base_url": server.origin} | more)
        return lambda text=None: raw(write(text))

    return configure


async def test_a_signed_tool_call_goes_back_to_its_provider_alone(models, server, use):
    reply_with = use()
    server.script(reply_with(), reply_with("Cold"), "Cold too")
    opening = [system_message("Be brief."), user_message("Hi")]
    reply = await models.chat(opening, tools=[WEATHER])
    [made] = reply.tool_calls
    assert (made.name, made.args, reply.usage.tokens) == ("weather", OSLO, 10)
    assert reply.usage.usd > 0
    history = [*opening, reply.message, tool_message(made, "-3 degrees")]
    assert (await models.chat(history, tools=[WEATHER])).text == "Cold"
    detail = await models.detail()
    [attempt] = detail["attempts"]
    assert exact_request(detail, attempt) == server.requests[1]
    assert (attempt["request_id"], "Cold" in attempt["raw_reply"]) == (server.headers[1]["X-Request-Id"], True)
    assert all(each in str(server.requests[1]) for each in (SIGNATURE, "-3 degrees", "Be brief."))
    assert "test-key" in str(server.headers[1])
    await models.chat(history, tools=[WEATHER], model="chat")
    assert SIGNATURE not in str(server.requests[2])


async def test_a_schema_and_an_image_reach_the_provider(models, server, use):
    server.script(use()('{"tone": "good"}'))

    async def body(scope):
        image = scope.run.to_json(PIXEL, "image")
        return await models.layer.ask(scope, "ask", "Rate it", output_schema=TONE, files=[image])

    assert await models.run(body) == {"tone": "good"}
    assert all(each in str(server.requests[0]) for each in ("iVBORw0KGgo", "bad"))
    assert "iVBORw0KGgo" not in str(await models.detail())


@pytest.mark.parametrize(("status", "code"), [(429, "throttled"), (401, "bad_key"), (503, "overloaded")])
async def test_a_failure_has_its_kind_and_the_sdk_does_not_retry(models, server, use, status, code):
    use()
    server.script(lambda _: raw({"error": {"message": "No, test-key"}, "message": "No, test-key"}, status=status))
    with pytest.raises(ModelError, match=r"No, \$\{api_key\}") as raised:
        await models.ask()
    assert (raised.value.code, len(server.requests)) == (code, 1)


async def test_a_reply_of_another_shape_is_an_error(models, server, use):
    use()
    server.script(raw({"hello": "world"}))
    with pytest.raises(ModelError) as raised:
        await models.ask()
    assert raised.value.code == "bad_reply"


async def test_a_server_that_ignores_stream_is_asked_plainly(models, server, use):
    reply = use(stream=True)("Whole")
    server.script(lambda _: reply)
    assert await models.ask() == "Whole"


@pytest.mark.parametrize(("ending", "code"), [((), "stream_broken"), ((HANG,), "stream_stalled")], ids=["", ""])
async def test_half_a_stream_is_no_reply(models, server, rig, ending, code):
    models.configure(provider="anthropic", api_key="test-key", stream=True, retries=0, timeout="1d", stall_timeout=30)
    half = [
        {"type": "message_start", "message": anthropic("x") | {"content": [], "stop_reason": None}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Half"}},
    ]
    framed = [f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in half]
    server.script(raw(*framed, *ending, headers={"Content-Type": "text/event-stream"}))
    with pytest.raises(ModelError) as raised:
        await hurried(rig.clock, models.ask(), step_s=0.2)
    assert (raised.value.code, models.shown("token")) == (code, "Half")
    assert models.last_run["usage"]["input_tokens"] == 7


@pytest.mark.parametrize(
    ("use", "reply"),
    [
        (
            "openai-responses",
            responses("Half") | {"status": "failed", "error": {"code": "server_error", "message": ""}},
        ),
        ("google", json.loads(json.dumps(google("Half")).replace("STOP", "OTHER"))),
    ],
    indirect=["use"],
)
async def test_a_reply_that_its_provider_gave_up_is_no_answer_and_is_charged(models, server, use, reply):
    use()
    server.script(raw(reply))
    with pytest.raises(ModelError) as raised:
        await models.ask()
    assert (raised.value.code in OUTAGES, models.last_run["usage"]["output_tokens"]) == (True, 3)


@pytest.mark.parametrize("use", ["anthropic"], indirect=True)
async def test_a_call_that_claude_cut_off_does_not_run_though_it_parses(models, server, use):
    use(extra_body={"max_tokens": 900})
    server.script(raw(anthropic() | {"stop_reason": "max_tokens"}))
    [made] = (await models.chat(tools=[WEATHER], max_tokens=50)).tool_calls
    assert ("cut off" in made.error, server.requests[0]["max_tokens"]) == (True, 50)


@pytest.mark.parametrize("use", ["anthropic"], indirect=True)
@pytest.mark.parametrize("price", [None, {"input": 3, "output": 15}])
async def test_a_cache_write_for_an_hour_costs_twice_the_input(models, server, use, price):
    use(price=price)
    written = {"ephemeral_1h_input_tokens": 100, "ephemeral_5m_input_tokens": 200}
    usage = {"input_tokens": 10, "output_tokens": 1, "cache_creation_input_tokens": 300, "cache_creation": written}
    server.script(raw(anthropic("ok") | {"usage": usage}))
    assert (await models.chat()).usage.usd * 1e6 == pytest.approx(30 + 15 + 600 + 750)


@pytest.mark.parametrize("use", ["bedrock"], indirect=True)
async def test_bedrock_streams(models, server, use):
    use(stream=True)
    stream = [
        aws_event("messageStart", {"role": "assistant"}),
        *(aws_event("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": text}}) for text in ("Co", "ld")),
        aws_event("messageStop", {"stopReason": "end_turn"}),
        aws_event("metadata", {"usage": {"inputTokens": 7, "outputTokens": 3, "totalTokens": 10}}),
    ]
    server.script(raw(*stream, headers={"Content-Type": "application/vnd.amazon.eventstream"}))
    reply = await models.chat()
    assert (reply.text, reply.usage.tokens, [each["text"] for each in models.live]) == ("Cold", 10, ["Co", "ld"])
