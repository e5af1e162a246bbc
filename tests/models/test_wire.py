"""Compatible servers bend the protocol. Every complete call must come out once, and no incomplete one may run."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hames.definitions.schema.checks import violations
from hames.models.live import LiveOutput, without_thinking
from hames.models.messages import tool_message, user_message
from hames.models.providers.chat_replies import ChatStream, read_reply
from hames.models.tool_calls import wire_name, wire_schema
from support.chat_server import DONE, DROP, HANG, call, delta, events, fails, raw, says
from support.model_rig import WEATHER, hurried

OSLO, ROME = '{"city": "Oslo"}', '{"city": "Rome"}'
BOTH = [{"city": "Oslo"}, {"city": "Rome"}]


def piece(arguments=None, name=None, **fields):
    return {"function": {"name": name, "arguments": arguments}, **fields}


def start(arguments=None, **fields):
    return piece(arguments, "weather", **fields)


BENT_STREAMS = {
    "interleaved": [start(index=0, id="a"), start(index=1, id="b"), piece(OSLO, index=0), piece(ROME, index=1)],
    "one index": [start(OSLO, index=0, id="a"), start(index=0, id="b"), piece(ROME, index=0)],
    "no index": [start(id="a"), piece(OSLO[:5]), piece(OSLO[5:]), start(ROME, id="b")],
    "no index or id": [start(OSLO), start(), piece(ROME)],
    "one id": [start(OSLO, index=0, id="a"), start(ROME, index=1, id="a")],
    "empty ids": [start(OSLO, index=1, id=""), start(ROME, index=2, id="")],
    "name repeated": [start(OSLO[:5], index=0, id="a"), start(OSLO[5:], index=0, id="a"), start(ROME, index=1)],
    "new id each chunk": [start(index=0, id="a"), piece(OSLO, index=0, id="b"), start(ROME, index=1, id="c")],
    "new index each chunk": [start(index=0, id="a"), piece(OSLO, index=1), start(ROME, index=2, id="b")],
    "placeholder": [start("{}", index=0, id="a"), piece(OSLO, index=0), start(ROME, index=1, id="b")],
    "sent twice": [start(OSLO, index=0, id="a"), start(OSLO, index=0, id="a"), start(ROME, index=1, id="b")],
    "objects": [start(BOTH[0], index=0), start(BOTH[1], index=1), piece("", index=2)],
}


@pytest.mark.parametrize("finish", ["tool_calls", "stop", None])
@pytest.mark.parametrize("bend", BENT_STREAMS)
async def test_each_streamed_call_comes_out_once_with_an_id_of_its_own(models, server, bend, finish):
    server.script(events(*(delta(tool_calls=[each]) for each in BENT_STREAMS[bend]), delta(finish), DONE))
    reply = await models.chat(tools=[WEATHER])
    assert [(each.name, each.args, each.error) for each in reply.tool_calls] == [("weather", a, None) for a in BOTH]
    assert len({each.id for each in reply.tool_calls if each.id}) == 2
    assert reply.stop_reason == "tool_calls"


@pytest.mark.parametrize(
    ("arguments", "finish", "args"),
    [
        ("", "stop", {}),
        (None, "tool_calls", {}),
        ("null", "tool_calls", {}),
        (json.dumps(OSLO), "tool_calls", BOTH[0]),
        ('{"city": "Oslo",}', "tool_calls", BOTH[0]),
        (OSLO, "length", None),
        ("", "length", None),
        ('{"city": "Os', "length", None),
        ('{"city": "Os', "tool_calls", None),
        (OSLO + ROME, "tool_calls", None),
        (OSLO + ROME[:9], "tool_calls", None),
        ("[1]", "tool_calls", None),
    ],
)
async def test_only_whole_arguments_may_run(models, server, arguments, finish, args):
    server.script(says(calls=[start(ROME), start(arguments)], finish=finish))
    whole, last = (await models.chat(tools=[WEATHER])).tool_calls
    assert (whole.args, whole.error) == (BOTH[1], None)
    assert (None if last.error else last.args) == args


async def test_a_stream_that_ends_after_a_calls_name_with_no_reason_makes_no_call(models, server):
    name_only = events(delta(tool_calls=[start("", index=0, id="a")]), DONE)
    server.script(name_only, call("weather", city="Oslo"), name_only)
    assert [each.args for each in (await models.chat(tools=[WEATHER])).tool_calls] == BOTH[:1]
    [made] = (await models.chat(tools=[WEATHER | {"input_schema": {"type": "object"}}])).tool_calls
    assert (made.args, made.error) == ({}, None)


async def test_reasoning_goes_back_untouched_after_a_restart_and_never_to_another_model(models, server, rig):
    details = [{"type": "reasoning.text", "text": "Hm\n", "signature": "c2ln"}]
    signed = start(OSLO, id="a", extra_content={"google": {"thought_signature": "abc"}})
    server.script(says(calls=[signed], reasoning_content="Hm\n", reasoning_details=details), fails(401), "Cold")

    async def body(scope):
        reply = await models.layer.chat(scope, "turn", [user_message("Hi")], tools=[WEATHER])
        await scope.wait_for_signal("go", "go")
        history = [user_message("Hi"), reply.message, tool_message(reply.tool_calls[0], "-3")]
        return (await models.layer.chat(scope, "turn", history, tools=[WEATHER])).text

    run = await rig.run(body)
    await rig.restart()
    models.configure({"other": {}}, fallback="other")
    assert (await rig.signal(run, "go"))["output"] == "Cold"
    same, other = (request["messages"][1] for request in server.requests[1:])
    assert (same["reasoning_content"], same["reasoning_details"]) == ("Hm\n", details)
    assert same["tool_calls"][0]["extra_content"] == signed["extra_content"]
    assert (set(other), set(other["tool_calls"][0])) == ({"role", "content", "tool_calls"}, {"id", "type", "function"})


async def test_references_are_inlined_and_an_open_object_stays_open(models, server):
    place = {"type": "object", "properties": {"zip": {"type": "integer"}}}
    schema = {"$defs": {"Place": place}, "properties": {"to": {"$ref": "#/$defs/Place"}, "more": {"type": "object"}}}
    server.script(call("ship", to={"zip": "x"}, more={"any": 1}))
    [made] = (await models.chat(tools=[WEATHER | {"name": "ship", "input_schema": schema}])).tool_calls
    function = server.requests[0]["tools"][0]["function"]
    assert function["parameters"] == {"type": "object", "properties": {"to": place, "more": {"type": "object"}}}
    assert "strict" not in function
    assert [each.field for each in violations(schema, made.args)] == ["to.zip"]


def test_a_recursive_schema_is_left_alone():
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}}}
    assert wire_schema(node | {"$defs": {"Node": node}}) == node | {"$defs": {"Node": node}}


def test_any_tool_name_gets_a_wire_name_of_its_own():
    names = [wire_name(name) for name in ("查询", "退款", "a" * 80, "a" * 81, "shop.find", "shop_find")]
    assert len(set(names)) == 6
    assert all(name.isascii() and len(name) <= 64 for name in names)


async def test_a_call_streams_only_when_someone_watches(models, server):
    server.script("Unseen", says("Hello there", calls=[call("weather", city="Oslo")], reasoning_content="Hm"))
    await models.ask()
    assert (models.live, "stream" in server.requests[0]) == ([], False)
    models.watching = True
    reply = await models.chat(tools=[WEATHER])
    assert [models.shown(kind) for kind in ("reasoning", "token", "tool_call")] == ["Hm", "Hello there", OSLO]
    assert (len(models.live), reply.usage.tokens) == (5, 15)


async def test_a_server_that_ignores_stream_is_shown_in_one_piece(models, server):
    models.watching = True
    server.script(raw({"choices": [{"message": {"content": "Whole"}}]}, headers={"Content-Type": "text/event-stream"}))
    assert (await models.ask(), models.shown("token")) == ("Whole", "Whole")


async def test_watchers_are_told_to_drop_what_a_broken_stream_showed(models, server, rig):
    models.watching = True
    server.script(events(delta(content="Half")), "All")
    assert await hurried(rig.clock, models.ask(), step_s=0.05) == "All"
    assert [(each["kind"], each.get("text")) for each in models.live] == [
        ("token", "Half"),
        ("restart", None),
        ("token", "All"),
    ]


@pytest.mark.parametrize("ending", [(DONE, HANG), (DROP,), ()], ids=["left open", "dropped", "no DONE"])
async def test_a_finished_reply_counts_however_its_stream_ends(models, server, ending):
    server.script(events(delta(content="All"), delta("stop"), *ending))
    assert await models.ask(retries=0) == "All"


def cut(data, draw):
    cuts = sorted(draw(st.lists(st.integers(0, len(data)), max_size=8)))
    return [data[begin:end] for begin, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


@settings(deadline=None, max_examples=60, database=None)
@given(st.data(), st.text(), st.lists(st.dictionaries(st.text(), st.text() | st.just({})), max_size=3))
def test_a_stream_gives_the_same_reply_wherever_it_is_cut(data, text, calls):
    arguments = [json.dumps(each, ensure_ascii=False) for each in calls]
    chunks = [delta(content=part) for part in cut(text, data.draw)]
    for index, whole in enumerate(arguments):
        chunks.append(delta(tool_calls=[start(index=index, id=f"c{index}")]))
        chunks += [delta(tool_calls=[piece(part, index=index)]) for part in cut(whole, data.draw)]
    chunks += [delta("stop"), {"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 4}}]
    newline, prefix = data.draw(st.sampled_from(["\n", "\r\n", "\r"])), data.draw(st.sampled_from(["data:", "data: "]))
    between = data.draw(st.sampled_from(["\n", "\n\n", "\n\n: ping\n\n", "\nid: 1\n\n"]))
    style = {"ensure_ascii": data.draw(st.booleans()), "indent": data.draw(st.sampled_from([None, 1]))}
    framed = "".join(prefix + json.dumps(each, **style).replace("\n", f"\n{prefix}") + between for each in chunks)
    body = (data.draw(st.sampled_from(["", "\ufeff"])) + framed + DONE).replace("\n", newline).encode()

    stream = ChatStream()
    for part in cut(body, data.draw):
        stream.feed(part)
    completion = read_reply(stream.reply())
    assert stream.is_whole
    assert (completion.text, [each.arguments for each in completion.calls]) == (text, arguments)
    assert (completion.input_tokens, completion.output_tokens) == (3, 4)

    broken = ChatStream()
    broken.feed(body[: data.draw(st.integers(0, body.rindex(b'"stop"')))] + b"\n")
    assert not broken.is_whole


@settings(deadline=None, database=None)
@given(st.data(), st.sampled_from(["", "<think>Hm <b></think>\n", " <think></think>", "<th"]), st.text("a <>\n"))
def test_watchers_see_the_answer_without_its_think_tags(data, opening, answer):
    shown, text = [], opening + answer
    live = LiveOutput(lambda kind, text: shown.append(text if kind == "token" else ""))
    for part in cut(text, data.draw):
        live.text(part)
    live.finish(without_thinking(text))
    assert "".join(shown) == without_thinking(text)
