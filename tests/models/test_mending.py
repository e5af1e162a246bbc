"""Weak and bent replies are mended where they have one reading, and asked for again where they have not."""

import datetime
import json
from decimal import Decimal

import pytest

import hames
from hames.definitions.models import ModelSpec
from hames.definitions.schema.decoding import decode_mistyped
from hames.errors import ModelError
from hames.models.mending import mend
from hames.models.messages import user_message
from hames.models.provider import Completion, Request, first_dialect
from hames.models.quirks import adapt_history, quirks_of
from support.chat_server import call, raw, says
from support.model_rig import WEATHER

OSLO = '{"name": "weather", "arguments": {"city": "Oslo"}}'
ROME = OSLO.replace("Oslo", "Rome")


async def attempts(models):
    return (await models.detail())["attempts"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("reply", "code"),
    [
        (says(None), "empty_reply"),
        (says(" \n"), "empty_reply"),
        (says(None, reasoning_content="I should call weather."), "empty_reply"),
        (says("<think>I should call weather.</think>"), "empty_reply"),
        (says("Let me look.", finish="tool_calls"), "bad_reply"),
        (says(None, finish="function_call_filter: MALFORMED_FUNCTION_CALL"), "bad_reply"),
    ],
)
async def test_a_reply_with_nothing_in_it_is_asked_for_again_and_then_fails(models, server, reply, code, stream):
    models.configure(stream=stream)
    server.script(reply, "Cold", lambda _: reply)
    assert (await models.chat(tools=[WEATHER])).text == "Cold"
    for _ in range(2):
        with pytest.raises(ModelError) as raised:
            await models.chat(tools=[WEATHER])
    assert (raised.value.code, len(await attempts(models))) == (code, 3)
    assert not models.layer.router.chain(None, "chat")[0].breaker.is_open


@pytest.mark.parametrize(
    "text",
    [
        f"[TOOL_CALLS][{OSLO}, {ROME}]",
        '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}[TOOL_CALLS]weather{"city": "Rome"}',
        "".join(
            f"<tool_call>\n<function=weather>\n<parameter=city>\n{city}\n</parameter>\n</function>\n</tool_call>\n"
            for city in ("Oslo", "Rome")
        ),
        '<function=weather>{"city": "Oslo"}</function><function=weather>{"city": "Rome"}</function>',
        f"<|python_tag|>{OSLO}; {ROME}".replace("arguments", "parameters"),
        f"```json\n[{OSLO}, {ROME}]\n```",
        f"[{OSLO}, {ROME}]".replace("arguments", "input"),
        f"I need both.</think>\n<tool_call>{OSLO}</tool_call><tool_call>{ROME}</tool_call>",
        pytest.param(f"[{OSLO}, {ROME}]", id="as granite-3.3-2b-instruct sent it through llama.cpp"),
        pytest.param(
            f"\n<tool_call>\n{OSLO}\n</tool_call>\n<tool_call>\n{ROME}\n</tool_call>",
            id="as SmolLM3-3B sent it through llama.cpp",
        ),
    ],
)
async def test_calls_that_come_as_text_are_made(models, server, text):
    models.watching = True
    server.script(text)
    reply = await models.chat(tools=[WEATHER])
    assert (reply.text, [each.args["city"] for each in reply.tool_calls]) == ("", ["Oslo", "Rome"])
    assert "the reply's text is a tool call" in (await attempts(models))[0]["mended"]
    assert models.live[-1]["kind"] == "restart"


@pytest.mark.parametrize(
    "text",
    [
        f"Let me look.\n<tool_call>{OSLO}</tool_call>",
        f"<tool_call>{OSLO}</tool_call>\nIt is 3 degrees.",
        f"[TOOL_CALLS][{OSLO[:-3]}",
        f"Looking. [TOOL_CALLS][{OSLO[:-3]}",
        f"[TOOL_CALLS][{OSLO.replace('weather', 'launch')}]",
        f"[{OSLO.replace('weather', 'launch')}]",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather",
        '[weather(city="Oslo")]',
        'Let me look.\n[weather(city="Oslo"), weather(city="Rome")]',
        f"I will look now.\n{OSLO}",
        f"{OSLO}\nIt is 3 degrees.",
        pytest.param(
            '[{"arguments": {"city": ""}, "name": "weather", "parameters": {}}]',
            id="as granite-3.3-2b-instruct sent it through llama.cpp",
        ),
        pytest.param(
            '[{"type": "function", "arguments": {"city": "Oslo"}}, '
            '{"type": "function", "arguments": {"city": "Rome"}}]',
            id="as that model sent parallel calls, with no names",
        ),
    ],
)
async def test_markup_with_more_than_one_reading_is_not_run_and_is_no_answer(models, server, text):
    server.script(text, "Cold")
    reply = await models.chat(tools=[WEATHER])
    assert (reply.text, reply.tool_calls) == ("Cold", [])
    assert "came as text" in server.requests[1]["messages"][-1]["content"]


@pytest.mark.parametrize(
    "text",
    [
        f"Mistral writes [TOOL_CALLS][{OSLO}] when it wants the weather.",
        f"Write it so:\n```\n<tool_call>{OSLO}</tool_call>\n```",
        f"The form is `<tool_call>{OSLO}</tool_call>`",
        '{"name": "Oslo", "arguments": "none"}',
        "The tag `</think>` ends reasoning, so put </think> after it.",
        '{"tag": "a</think>b"}',
        "[1, 2]",
        '{"name": "Oslo", "input": {"a": 1}}',
        'I used weather(city="Oslo")',
    ],
)
async def test_prose_that_quotes_markup_is_an_answer(models, server, text):
    server.script(text)
    reply = await models.chat(tools=[WEATHER])
    assert (reply.text, reply.tool_calls) == (text, [])


@pytest.mark.parametrize("summary", [f"[{OSLO}]", ""])
async def test_a_goal_stays_reached_if_only_its_summary_is_unusable(server, summary):
    @hames.tool(effect="read")
    def weather(city: str) -> str:
        return "Cold"

    server.script(call("weather", city="Oslo"), lambda _: summary)
    model = hames.Model("m", base_url=server.url)
    result = await hames.Agent("a", model=model, tools=[weather], goal="{{ results.weather is defined }}").run("Oslo?")
    assert (result.stop_reason, result.output["results"], len(server.requests)) == ("goal", {"weather": "Cold"}, 4)


async def test_reasoning_that_the_template_opened_is_no_part_of_the_answer(models, server):
    models.watching = True
    server.script("They ask about Oslo.\n</think>\n\nCold", "<think>Hm.</think><response>Cold</response>")
    assert await models.ask() == "Cold"
    assert [(each["kind"], each.get("text")) for each in models.live[-2:]] == [("restart", None), ("token", "Cold")]
    assert await models.ask() == "Cold"


async def test_an_agent_takes_mistyped_arguments_and_a_local_time(server):
    got = []

    @hames.tool(effect="read")
    def book(seats: int, names: list[str], at: datetime.datetime, alarm: datetime.time, code: str, vip: bool = False):
        got.append((seats, names, at, alarm, code, vip))

    server.script(call("book", seats="3", names='["a"]', at="2027-01-04T09:30:00", alarm="08:00", code="7", vip=None))
    server.script("Booked")
    agent = hames.Agent("desk", model=hames.Model("m", base_url=server.url), tools=[book])
    assert (await agent.run("Book")).output == "Booked"
    assert got == [(3, ["a"], datetime.datetime(2027, 1, 4, 9, 30), datetime.time(8), "7", False)]


async def test_a_decimal_keeps_digits_that_a_float_would_lose(server):
    digits, got = "1.123456789012345678", []

    @hames.tool(effect="read")
    def pay(amounts: list[Decimal], rate: float):
        got.append((amounts, rate))

    arguments = f'{{"amounts": [{digits}, {digits}9, 0.5], "rate": {digits}}}'
    server.script(says(calls=[{"function": {"name": "pay", "arguments": arguments}}]), f'So: {{"sum": {digits},}}')
    agent = hames.Agent("a", model=hames.Model("m", base_url=server.url), tools=[pay], output=dict[str, Decimal])
    assert (await agent.run("Pay")).output == {"sum": Decimal(digits)}
    assert got == [([Decimal(digits), Decimal(digits + "9"), Decimal("0.5")], float(digits))]


async def test_the_record_says_what_was_decoded(models, server):
    schema = {"type": "object", "properties": {"days": {"type": "integer"}}}
    server.script(call("weather", days="3"))
    await models.chat(tools=[WEATHER | {"input_schema": schema}])
    assert (await attempts(models))[0]["mended"] == ["weather.days: string read as integer"]


@pytest.mark.parametrize(
    ("schema", "sent", "expected"),
    [
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "null", None),
        ({"type": "boolean"}, "True", True),
        ({"enum": [1, 2]}, "2", 2),
        ({"type": "array", "items": {"$ref": "#/$defs/Item"}}, '[{"n": "1.5"}]', [{"n": 1.5}]),
        ({"type": ["string", "integer"]}, "3", "3"),
        ({"type": "integer"}, "3.5", "3.5"),
        ({"type": "integer"}, "007", "007"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "string"}, 7, 7),
        ({"type": "array"}, "a, b", "a, b"),
        ({"type": "integer"}, None, None),
    ],
)
def test_only_a_value_with_one_reading_is_decoded(schema, sent, expected):
    item = {"type": "object", "properties": {"n": {"type": "number"}}}
    whole = {"properties": {"x": schema}, "required": ["x", "missing"], "$defs": {"Item": item}}
    assert json.dumps(decode_mistyped(whole, {"x": sent})[0]) == json.dumps({"x": expected})


def with_usage(usage, **more):
    return raw({"choices": [{"message": {"content": "Cold"}, "finish_reason": "stop"}], "usage": usage, **more})


@pytest.mark.parametrize(
    ("usage", "parts", "microdollars"),
    [
        ({"total_tokens": 1610}, {"reasoning_tokens": 600}, 1000 + 6100),
        ({"completion_tokens_details": {"reasoning_tokens": 600}}, {"reasoning_tokens": 600}, 1000 + 6100),
        ({"total_tokens": 1010, "completion_tokens_details": {"reasoning_tokens": 6}}, {"reasoning_tokens": 6}, 1100),
        ({"prompt_cache_hit_tokens": 800}, {"cache_read_tokens": 800}, 200 + 80 + 100),
        ({"prompt_tokens_details": {"cache_write_tokens": 800}}, {"cache_write_tokens": 800}, 200 + 1600 + 100),
    ],
)
async def test_every_billed_token_is_counted_and_priced(models, server, usage, parts, microdollars):
    models.configure(price={"input": 1, "output": 10, "cached_input": 0.1, "cache_write": 2})
    server.script(with_usage({"prompt_tokens": 1000, "completion_tokens": 10} | usage))
    shown = (await models.chat()).usage.to_json()
    assert ({name: shown[name] for name in parts}, shown["usd"] * 1e6) == (parts, pytest.approx(microdollars))


async def test_a_budget_holds_when_thinking_is_counted_apart(server):
    def think(body):
        thought = min(2000, body["max_tokens"] - 10)
        usage = {"prompt_tokens": 50, "completion_tokens": 10, "total_tokens": 60 + thought}
        made = {"id": "1", "function": {"name": "look", "arguments": json.dumps({"page": len(server.requests)})}}
        return raw({"choices": [{"message": {"tool_calls": [made]}, "finish_reason": "tool_calls"}], "usage": usage})

    @hames.tool(effect="read")
    def look(page: int) -> int:
        return page

    server.script(think)
    model = hames.Model("grok", base_url=server.url, price={"input": 1, "output": 15})
    result = await hames.Agent("reader", model=model, tools=[look], budget={"usd": 0.1}).run("Read")
    assert (result.stop_reason, len(server.requests)) == ("budget", 4)
    assert 0.09 < result.usage.usd <= 0.1


@pytest.mark.parametrize(
    ("counted", "server_is", "words", "is_cut"),
    [
        (3100, "fp_ollama", 9000, True),
        (4096, None, 9000, True),
        (3100, "fp_ollama", 3000, False),
        (10, None, 9000, False),
    ],
)
async def test_a_server_that_drops_a_part_of_the_prompt_is_noticed(models, server, counted, server_is, words, is_cut):
    server.script(with_usage({"prompt_tokens": counted, "completion_tokens": 1}, system_fingerprint=server_is))
    chat = models.chat([user_message("one two six " * (words // 3))])
    if is_cut:
        with pytest.raises(ModelError, match=r"read only .*OLLAMA_CONTEXT_LENGTH") as raised:
            await chat
        assert (raised.value.code, (await attempts(models))[0]["usage"]["input_tokens"]) == (
            "context_overflow",
            counted,
        )
    else:
        assert (await chat).text == "Cold"


async def test_a_gateway_s_upstream_cause_is_kept(models, server):
    cause = json.dumps({"error": {"message": "prompt is too long: 300000 tokens"}})
    error = {"message": "Provider returned error", "code": 400, "metadata": {"raw": cause, "provider_name": "Acme"}}
    server.script(raw({"error": error}, status=400))
    with pytest.raises(ModelError, match=r"\(Acme\): prompt is too long") as raised:
        await models.ask()
    assert raised.value.code == "context_overflow"


async def test_a_model_that_only_streams_is_asked_so(models, server):
    refusal = raw({"error": {"message": "This model only support stream mode, please enable it."}}, status=400)
    server.script(lambda body: "Cold" if body.get("stream") else refusal)
    assert [await models.ask(), await models.ask(), len(server.requests)] == ["Cold", "Cold", 3]


@pytest.mark.parametrize(
    ("model", "expected"),
    [("SmolLM3-3B", "<tool_call>\n{}\n</tool_call>"), ("granite-3.3-2b-instruct", "<|tool_call|>[{}]")],
)
def test_calls_go_back_as_text_to_a_template_that_would_drop_them(model, expected):
    made = {"role": "assistant", "content": "", "tool_calls": [{"id": "1", "name": "weather", "args": {}}]}
    result = {"role": "tool", "content": "Cold", "tool_call_id": "1", "name": "weather"}
    [sent, _] = adapt_history([made, result], quirks_of(ModelSpec(provider="local", model=model)), has_tools=True)
    assert sent == {"role": "assistant", "content": expected.format('{"name":"weather","arguments":{}}')}


def test_smollm3_can_tell_a_result_from_the_users_words():
    result = {"role": "tool", "content": "Cold", "tool_call_id": "1", "name": "weather"}
    [sent] = adapt_history([result], quirks_of(ModelSpec(provider="local", model="SmolLM3-3B")), has_tools=True)
    assert sent == result | {"content": "<tool_response>\nCold\n</tool_response>"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"\nI will look.\n\n<tool_call>\n{OSLO}\n</tool_call>", "I will look."),
        (f"<tool_call>\n{OSLO}\n</tool_call>", ""),
        (f"I will look.\n<tool_call>\n{OSLO}\n</tool_call>\nIt is cold.", None),
        (f"A call looks like this:\n```\n<tool_call>\n{OSLO}\n</tool_call>\n```", None),
    ],
)
def test_smollm3_may_say_something_before_its_calls(text, words):
    dialect = first_dialect(ModelSpec(provider="local", model="SmolLM3-3B", tool_calls="native"))
    mend(reply := Completion(text), Request([user_message("Weather?")], [WEATHER], None, dialect, None, None, {}))
    assert (reply.text, len(reply.calls)) == ((text, 0) if words is None else (words, 1))


def test_granite_is_told_how_to_call_even_if_the_agent_has_instructions():
    quirks, asked = (
        quirks_of(ModelSpec(provider="local", model="granite-3.3-2b-instruct")),
        {"role": "user", "content": "Hi"},
    )
    history = [{"role": "system", "content": "Be brief."}, asked]
    [system, _] = adapt_history(history, quirks, has_tools=True)
    assert system["content"].startswith("Be brief.") and "<|tool_call|>" in system["content"]
    assert adapt_history(history, quirks, has_tools=False) == history
    assert adapt_history([asked], quirks, has_tools=True) == [asked]
