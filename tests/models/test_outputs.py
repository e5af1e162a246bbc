import pytest

from hames.errors import ModelError
from hames.models.messages import tool_message, user_message
from hames.models.outputs import checker, read_output
from support.chat_server import call, fails, says
from support.model_rig import TONE, WEATHER

GOOD = {"tone": "good"}


@pytest.mark.parametrize(
    "text",
    [
        '```json\r\n{"tone": "good"}\r\n```',
        'Sure! Here it is: {"tone": "good"}. Anything else?',
        'It isn\'t {hard} [1]: {"tone": "good"}',
        '<think>Perhaps {"tone": "bad"}?</think>{"tone": "good"}',
        'Perhaps {"tone": "bad"}?</think>{"tone": "good"}',
        '{"tone": "good",}',
        "{'tone': 'good'}",
        '{tone: "good"} // done',
        '\ufeff{"tone": "good"}',
        '好的：{"tone": "good"}。',
        'The format is {"tone": "..."}, so: {"tone": "good"}',
    ],
)
def test_json_is_found_in_what_a_model_wrote(text):
    assert read_output(text, checker(TONE, None)) == (GOOD, [], True)


@pytest.mark.parametrize(
    "text",
    [
        '{"amount": 12',
        '{"name": "Ann", "note": "a } b',
        '{"items": [{"amount": 1}, {"amo',
        '```json\n{"amount": 12\n```',
        '{"amount": NaN}',
        '{"amount": 1e999}',
        "I cannot {really} say",
        "[" * 200_000,
        '"{' * 100_000,
        "",
    ],
    ids=range(10),
)
def test_nothing_is_made_up_from_a_fragment(text):
    numbers = {"type": "object", "additionalProperties": {"type": "number"}}
    assert read_output(text, checker(numbers, None)).problems


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[1, 2, ...]", None),
        ('{"items": [1, 2, …]}', None),
        ("I cannot do that [1].", None),
        ("No.\n[1] The rules", None),
        ("That is so [citation needed]", None),
        ("They are: [2, 3]. See [1].", [2, 3]),
        ("Here they are\n[2, 3]\nBye", [2, 3]),
        ('I chose ["a"] for you', ["a"]),
        ("['Well...', \"so...\",]", ["Well...", "so..."]),
    ],
)
def test_a_list_is_not_read_from_a_citation_or_with_items_left_out(text, expected):
    reading = read_output(text, checker({}, None))
    assert (None if reading.problems else reading.value) == expected


@pytest.mark.parametrize(
    ("replies", "defence"),
    [
        ([GOOD], "none"),
        (['```{"tone": "good"}```'], "lenient"),
        (["Good, I think", {"tone": "fine"}, GOOD], "feedback"),
    ],
)
async def test_the_record_says_which_defence_was_needed(models, server, replies, defence):
    server.script(*replies)
    assert await models.ask(output_schema=TONE) == GOOD
    assert (await models.detail())["defence"] == defence
    assert server.requests[0]["response_format"]["json_schema"] == {"name": "output", "schema": TONE, "strict": False}


@pytest.mark.parametrize(("more", "strict"), [({}, False), ({"additionalProperties": False}, True)])
async def test_an_object_that_may_be_null_must_be_closed_too_for_strict_mode(models, server, more, strict):
    server.script({"owner": None})
    owner = {"type": ["object", "null"], **more}
    schema = {"type": "object", "properties": {"owner": owner}, "required": ["owner"], "additionalProperties": False}
    await models.ask(output_schema=schema)
    assert server.requests[0]["response_format"]["json_schema"]["strict"] is strict


async def test_mistakes_are_fed_back_a_bounded_number_of_times(models, server):
    server.script(lambda _: {"tone": "fine"})
    with pytest.raises(ModelError, match=r"not valid: tone: .*fine") as raised:
        await models.ask(output_schema=TONE)
    assert (raised.value.code, len(server.requests)) == ("invalid_output", 3)
    _, echoed, feedback = server.requests[2]["messages"]
    assert (echoed["content"], "tone: " in feedback["content"]) == ('{"tone": "fine"}', True)


async def test_output_that_was_cut_off_never_passes_though_it_is_valid(models, server):
    server.script(lambda _: says("12", finish="length"))
    with pytest.raises(ModelError, match="raise max_tokens") as raised:
        await models.ask(output_schema={"type": "integer"})
    assert raised.value.code == "cut_off"


async def test_a_string_may_come_without_quotes(models, server):
    server.script("good\n")
    assert await models.ask(output_schema={"enum": ["good", "bad"]}) == "good"


async def test_the_format_steps_down_as_a_server_refuses_it_and_stays_there(models, server):
    server.script(lambda body: fails(400, "response_format is unavailable") if "response_format" in body else GOOD)
    assert [await models.ask(output_schema=TONE, retries=0) for _ in range(2)] == [GOOD, GOOD]
    formats = [each.get("response_format", {}).get("type") for each in server.requests]
    assert formats == ["json_schema", "json_object", None, None]
    assert '"enum":["good","bad"]' in server.requests[1]["messages"][0]["content"]


@pytest.mark.parametrize(
    ("refused", "complaint"),
    [
        ("max_tokens", "Use 'max_completion_tokens' instead"),
        ("stream_options", "stream_options: Extra inputs are not permitted"),
        ("stream", "Your organization must be verified to stream this model"),
    ],
)
async def test_other_refused_fields_step_down_too(models, server, refused, complaint):
    models.configure(stream=True, max_tokens=9)
    server.script(lambda body: fails(400, complaint) if refused in body else "ok")
    assert await models.ask() == "ok"
    assert server.requests[1].get("max_tokens", server.requests[1].get("max_completion_tokens")) == 9


async def test_with_tools_the_schema_goes_in_the_prompt_so_that_calls_stay_possible(models, server):
    server.script(call("weather", city="Oslo"), GOOD)
    assert (await models.chat(tools=[WEATHER], output_schema=TONE)).tool_calls
    assert (await models.chat(tools=[WEATHER], output_schema=TONE)).output == GOOD
    assert "response_format" not in server.requests[0]
    assert "JSON Schema" in server.requests[0]["messages"][0]["content"]


@pytest.mark.parametrize(("schema", "answer"), [(None, "Cold"), (TONE, GOOD)])
async def test_a_model_with_no_tool_calls_chooses_by_schema(models, server, schema, answer):
    models.configure(tool_calls="schema")
    server.script({"tool": "weather", "args": {"city": "Oslo"}}, {"reply": "?"}, {"answer": answer})
    reply = await models.chat(tools=[WEATHER], output_schema=schema)
    [made] = reply.tool_calls
    assert (made.name, made.args, reply.text) == ("weather", {"city": "Oslo"}, "")
    history = [user_message("Hi"), reply.message, tool_message(made, "-3")]
    assert (await models.chat(history, tools=[WEATHER], output_schema=schema)).output == answer
    sent = server.requests[1]
    assert "tools" not in sent
    assert [list(each["properties"]) for each in sent["response_format"]["json_schema"]["schema"]["anyOf"]] == [
        ["tool", "args"],
        ["answer"],
    ]
    assert sent["messages"][2:] == [
        {"role": "assistant", "content": '{"tool":"weather","args":{"city":"Oslo"}}'},
        {"role": "user", "content": "Result of weather: -3"},
    ]


async def test_a_server_that_refuses_tools_gets_them_as_a_schema(models, server):
    choice = {"tool": "weather", "args": {"city": "Oslo"}}
    server.script(lambda body: fails(400, "gemma3 does not support tools") if "tools" in body else choice)
    assert (await models.chat(tools=[WEATHER])).tool_calls[0].args == {"city": "Oslo"}
