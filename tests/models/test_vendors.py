"""Requests held against what vendors refuse. Every server here is a stand-in on loopback."""

import asyncio
import json
import runpy
from pathlib import Path

import pytest
from aiohttp import web
from pydantic import BaseModel

import hames
from hames.cli.examples import examples, find_example
from hames.definitions.schema.checks import violations
from hames.errors import ModelError
from hames.models.messages import tool_message, user_message
from hames.models.tokens import MAX_SCHEMA_TOKENS, estimate
from support.chat_server import call, fails, says
from support.model_rig import WEATHER
from support.through_vendor import through
from support.vendors import VENDORS, Anthropic, Bedrock, DeepSeek, Gemini, Mistral, OpenAi

# The SDKs take seconds to import, and the names of models are retired as time goes by.
pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:Model .* is deprecated")]

RECORDERS = runpy.run_path(str(Path(__file__).parents[1] / "evals" / "test_replayed_examples.py"))["EXAMPLES"]
THINKING = {"thinking": {"type": "enabled", "budget_tokens": 10_000}}


@pytest.fixture(autouse=True)
def no_cloud_credentials(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture(params=VENDORS)
async def vendor(request):
    async with VENDORS.get(request.param, request.param)() as serving:
        yield serving


def only(*kinds):
    return pytest.mark.parametrize("vendor", kinds, indirect=True)


@hames.tool(effect="read")
def find_order(order: str) -> dict:
    """Look up an order."""
    return {"order": order, "notes": f"Order {order} was packed on Monday and sent by post. " * 8}


@hames.tool(effect="once")
def refund(order: str) -> str:
    """Refund an order."""
    return "refunded"


class Summary(BaseModel):
    states: dict[str, str]


# One of those left out calls no model, and the other needs speech, which most of these vendors lack.
@pytest.mark.parametrize("name", [name for name in examples() if name not in ("order_pipeline", "parts_desk")])
async def test_every_example_runs(vendor, project, monkeypatch, name):
    find_example(name).copy_to(project.folder)
    with through(vendor, monkeypatch, stream=True) as refused:
        run = await RECORDERS[name][0](project)
    assert (run["status"], refused) == ("succeeded", [])
    assert vendor.requests


@pytest.mark.parametrize("stream", [False, True])
async def test_parallel_calls_a_goal_and_a_map_in_the_output(vendor, stream):
    found = [call("find_order", order="A1"), call("find_order", order="A2")]
    vendor.script(says("Looking.", calls=found), call("refund", order="A1"), "", {"states": {"A1": "refunded"}})
    model = hames.Model(**vendor.entry(stream=stream, temperature=0.2, max_tokens=500))
    goal = "{{ results.refund is defined }}"
    agent = hames.Agent("support", model=model, tools=[find_order, refund], goal=goal, output=Summary)
    result = await agent.run("Refund A1")
    assert (result.stop_reason, result.output) == ("goal", Summary(states={"A1": "refunded"}))
    if isinstance(vendor, Anthropic | Bedrock):  # A closed schema would have let the model write only {}.
        assert not vendor.output_schema(vendor.requests[-1]) and not vendor.refusals


@pytest.mark.parametrize("alias", [None, "spare"], ids=["named", "behind an alias"])
async def test_a_fallback_in_mid_loop_goes_on(vendor, server, alias):
    foreign = {
        "id": "functions.find_order:0|" + "x" * 50,
        "function": {"name": "find_order", "arguments": '{"order": "A"}'},
    }
    server.script(says(calls=[foreign], reasoning_content="Mine."), lambda _: fails(503))
    vendor.script(call("refund", order="A"), "Refunded")
    entry = vendor.entry(model=alias) if alias and isinstance(vendor, Mistral | DeepSeek) else vendor.entry()
    model = hames.Model("first", base_url=server.url, retries=0, fallback=hames.Model(**entry))
    agent = hames.Agent("support", model=model, tools=[find_order, refund], goal="{{ results.refund is defined }}")
    assert (await agent.run("Refund A")).output == "Refunded"
    assert "Mine." not in str(vendor.requests) and (alias or not vendor.refusals)


async def test_tool_schemas_are_adapted_and_arguments_mapped_back(vendor, models):
    dates = {"type": "object", "properties": {"DateSent<": {"type": "string"}, "DateSent>": {"type": "string"}}}
    branches = [{"properties": {"id": {"type": "integer"}}, "required": ["id"]}, dates | {"required": ["DateSent<"]}]
    tool = {"name": "sms.list", "description": "List", "input_schema": {"oneOf": branches}}

    def reply(body):
        [(name, schema)] = vendor.tools(body).items()
        offered = (schema.get("oneOf") or schema.get("anyOf") or [schema])[-1]["properties"]
        return call(name, **dict(zip([each for each in offered if each != "id"], "ab", strict=True)))

    vendor.script(reply, "Two")
    models.configure(**vendor.entry())
    first = await models.chat(tools=[tool])
    [made] = first.tool_calls
    assert (made.name, made.args) == ("sms.list", {"DateSent<": "a", "DateSent>": "b"})
    assert (await models.chat([user_message("Hi"), first.message, tool_message(made, "2")], tools=[tool])).text == "Two"
    assert ("DateSent<" in str(vendor.requests[-1])) != isinstance(vendor, Anthropic | Bedrock)


@only(Anthropic, Bedrock)
async def test_an_agent_of_30_turns_reads_most_of_its_input_from_the_cache(vendor):
    vendor.script(*(call("find_order", order=f"A{number}") for number in range(29)), "Done")
    model = hames.Model(**vendor.entry(price={"input": 3, "output": 15, "cached_input": 0.3}))
    usage = (await hames.Agent("support", model=model, tools=[find_order], max_steps=30).run("Check them")).usage
    read, written = usage.cache_read_tokens, usage.cache_write_tokens
    print(f"{read:,} of {usage.input_tokens:,} input tokens came from the cache")
    assert len(vendor.requests) == 30 and read / usage.input_tokens >= 0.8 and written
    plain = usage.input_tokens - read - written
    assert usage.usd * 1e6 == pytest.approx(3 * plain + 0.3 * read + 3.75 * written + 15 * usage.output_tokens)


@only(Anthropic)
@pytest.mark.parametrize(
    ("cache", "tools", "expected"), [(None, [], False), (True, [], True), (False, [WEATHER], False)]
)
async def test_a_single_prompt_is_cached_only_on_request(vendor, models, cache, tools, expected):
    vendor.script("Cold")
    models.configure(**vendor.entry(cache=cache))
    await models.chat(tools=tools)
    assert ("cache_control" in str(vendor.requests)) == expected


@only(Anthropic, Bedrock)
@pytest.mark.parametrize(
    ("tokens", "thinking"), [(1_000_000, range(10_000, 10_001)), (6000, range(1024, 6000)), (900, None)]
)
async def test_thinking_works_under_a_budget(vendor, tokens, thinking):
    vendor.script(call("find_order", order="A"), "Done")
    model = hames.Model(**vendor.entry(extra_body=THINKING, temperature=0))
    assert (
        await hames.Agent("a", model=model, tools=[find_order], budget={"tokens": tokens}).run("Go")
    ).output == "Done"
    sent = vendor.sampling(vendor.requests[0])[0]
    assert sent["budget_tokens"] in thinking if thinking else sent is None


@only(Anthropic)
@pytest.mark.parametrize("stream", [False, True])
async def test_a_paused_turn_goes_on(vendor, models, stream):
    vendor.script(says("One, ", finish="pause_turn"), says("two, ", finish="pause_turn"), "three.")
    models.configure(**vendor.entry(stream=stream))
    reply = await models.chat()
    assert (reply.text, reply.stop_reason, reply.usage.output_tokens) == ("One, two, three.", "stop", 15)
    assert vendor.turns(vendor.requests[2])[-1][:2] == ("assistant", ["One, ", "two, "])


async def test_pings_keep_a_stream_alive(models, site, rig):
    async def think(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        head = {"id": "1", "model": "m", "role": "assistant", "usage": {"input_tokens": 1, "output_tokens": 1}}
        content = [{"type": "thinking", "thinking": "", "signature": "x"}, {"type": "text", "text": "Cold"}]
        for number, event in enumerate(Anthropic().stream(head, content, "end_turn")):
            await response.write(Anthropic.event(event).encode())
            for _ in range(10 * (number == 1)):
                await response.write(Anthropic.event({"type": "ping"}).encode())
                await asyncio.sleep(0.05)
                rig.clock.advance(30)
        return response

    site.routes["*"] = think
    models.configure(provider="anthropic", base_url=site.url, api_key="key", stream=True, retries=0)
    assert await models.ask() == "Cold"


@only(OpenAi)
async def test_tools_with_reasoning_name_the_provider_that_takes_them(vendor, models):
    models.configure(**vendor.entry(model="gpt-6-sol"))
    with pytest.raises(ModelError, match='provider = "openai-responses"'):
        await models.chat(tools=[WEATHER])


@pytest.mark.parametrize(
    ("vendor", "reason"), [(Gemini, "MALFORMED_FUNCTION_CALL"), (Bedrock, "malformed_tool_use")], indirect=["vendor"]
)
async def test_a_malformed_call_is_a_bad_reply_and_no_outage(vendor, models, reason):
    vendor.script(*[says(finish=reason)] * 7, call("weather", city="Oslo"))
    models.configure(**vendor.entry())
    for _ in range(2):
        with pytest.raises(ModelError) as raised:
            await models.chat(tools=[WEATHER])
    assert raised.value.code == "bad_reply" and not models.layer.router.chain(None, "chat")[0].breaker.is_open
    assert (await models.chat(tools=[WEATHER])).tool_calls[0].args == {"city": "Oslo"}


@only(Bedrock)
async def test_a_hundred_calls_to_bedrock_are_in_flight_at_once(vendor):
    all_here = asyncio.Barrier(100)

    async def reply(_):
        await all_here.wait()
        return "Cold"

    vendor.script(reply)
    model = hames.Model(**vendor.entry(timeout=60))
    assert await asyncio.gather(*(model.ask(f"Question {number}") for number in range(100))) == ["Cold"] * 100


@only(OpenAi)
@pytest.mark.parametrize("fan_out", [0, 5], ids=["wide", "deep"])
async def test_a_huge_schema_is_offered_within_a_bound(vendor, project, fan_out):
    def level(number):
        fields = {f"text_{n}": {"type": "string", "description": "Some words about it. " * 6} for n in range(40)}
        refs = {f"part_{n}": {"$ref": f"#/components/schemas/L{(number + 1) % 30}"} for n in range(fan_out)}
        return {"type": "object", "properties": fields | refs}

    wide = {f"field_{n}": {"type": "string", "description": "Words. " * 9} for n in range(1500 * (not fan_out))}
    top = {
        "type": "object",
        "required": ["last"],
        "properties": level(0)["properties"] | wide | {"last": {"type": "integer"}},
    }
    operation = {"operationId": "make", "requestBody": {"content": {"application/json": {"schema": top}}}}
    schemas = {f"L{number}": level(number) for number in range(30)}
    document = {"openapi": "3.1.0", "paths": {"/": {"post": operation}}, "components": {"schemas": schemas}}
    files = {"api.json": document, "hames.yaml": {"models": {"default": vendor.entry(context_window=16_000)}}}
    files["tools/api.yaml"] = {"name": "api", "openapi": "../api.json", "base_url": vendor.origin}
    files["agents/a.yaml"] = {"agent": {"name": "a", "instructions": "Help.", "tools": ["api.*"]}}
    project.write({path: json.dumps(content) for path, content in files.items()})
    vendor.script("Hello")
    assert (await project.run("a", message="Hi"))["output"] == "Hello"
    offered = vendor.tools(vendor.requests[0])["api__make"]
    assert estimate(offered) <= MAX_SCHEMA_TOKENS and {"last", "text_0"} <= offered["properties"].keys()
    assert not violations(offered, {"last": 1, "part_0": {"part_1": {"part_2": {"text_3": "deep"}}}})
