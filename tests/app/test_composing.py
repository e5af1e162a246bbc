"""Workflows around conversations and inside agents, and providers of one's own."""

import asyncio
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel as PydanticTestModel

import hames
from hames.testing import ScriptedModel, replay


def counting(name):
    return hames.Agent(name, model=ScriptedModel(lambda request: f"{name} sees {len(request.messages)}"))


async def test_a_workflow_wraps_a_conversation_and_replays(open_runtime, project):
    first, second = counting("first"), counting("second")

    @hames.workflow
    async def desk(ctx: hames.Context, text: str) -> list[str]:
        aside = await ctx.agent(first, "aside")
        answer = await ctx.agent(first, text, remember=True)
        await ctx.wait("go")
        return [aside, answer, await ctx.agent(second, "and?", remember=True)]

    outputs = []
    for number in (1, 2):
        async with open_runtime(include=[desk]) as runtime:
            await (await runtime.start(desk.with_args(f"turn {number}"), thread="t", id=f"r{number}")).settled()
        async with open_runtime(include=[desk]) as runtime:
            await (run := await runtime.find(f"r{number}")).signal("go")
            outputs.append(await run.result())
            said = [message["content"] for message in await runtime.thread("t").messages()]
    assert outputs == [
        ["first sees 1", "first sees 1", "second sees 3"],
        ["first sees 1", "first sees 5", "second sees 7"],
    ]
    assert said[4:] == ["turn 2", "first sees 5", "and?", "second sees 7"]
    project.cli("export", "r2", "--to", "r.json", check=True)
    assert await asyncio.to_thread(replay, project.folder / "r.json", project.folder, include=[desk]) == outputs[1]


async def test_two_agents_cannot_take_the_same_turn_at_once(open_runtime):
    @hames.workflow
    async def both(ctx: hames.Context) -> None:
        await ctx.gather(*(ctx.agent(counting(name), "Hi", remember=True) for name in "ab"))

    async with open_runtime() as runtime:
        with pytest.raises(hames.RunError, match="side by side"):
            await runtime.run(both, thread="t")


async def test_a_list_as_a_message_is_noticed():
    with pytest.warns(UserWarning, match="append"):
        await counting("a").run([{"role": "user", "content": "Hi"}])


async def test_a_workflow_is_a_durable_tool_of_an_agent(open_runtime):
    paid = []

    @hames.workflow
    async def refund(ctx: hames.Context, order: str) -> str:
        """Refund an order once its parcel is back."""
        await ctx.step("pay", paid.append, order, effect="once")
        return f"{order} came back {await ctx.wait('parcel')}"

    def reply(request):
        if request.messages[-1]["role"] == "user":
            return ScriptedModel.call("refund", number=17)
        return ScriptedModel.call("refund", order="A17") if "bad_arguments" in request.prompt else request.prompt

    agent = hames.Agent("support", model=ScriptedModel(reply), tools=[refund])
    async with open_runtime(include=[agent]) as runtime:
        await (await runtime.start(agent.with_args("Refund"), id="r")).settled()
    async with open_runtime(include=[agent]) as runtime:
        await (run := await runtime.find("r")).signal("parcel", "whole")
        assert (await run.result(), paid) == ("A17 came back whole", ["A17"])
    [offered] = agent.model.requests[0].tools
    assert (offered["description"], offered["input_schema"]["required"]) == (refund.description, ["order"])


async def test_an_agent_file_may_name_a_workflow_file(project):
    project.write(
        {
            "workflows/double.yaml": """
                dag: {name: double, output: "{{ n }}"}
                tasks: [{name: n, type: value, value: "{{ params.n * 2 }}"}]
            """,
            "agents/sums.yaml": "agent: {name: sums, tools: [double]}",
        }
    )
    project.models["default"] = ScriptedModel(ScriptedModel.call("double", n=21), lambda request: request.prompt)
    assert (await project.run("sums", message="Go"))["output"] == "42"


async def test_steps_after_an_inner_workflow_keep_their_own_paths(open_runtime):
    @hames.workflow
    async def inner(ctx: hames.Context, number: int) -> set[int]:
        return {await ctx.step("double", lambda: number * 2, effect="read")}

    @hames.workflow
    async def outer(ctx: hames.Context) -> int:
        [number] = await ctx.run(inner.with_args(4))
        return await ctx.step("add", lambda: number + 1, effect="read")

    async with open_runtime() as runtime:
        run = await runtime.start(outer.with_args())
        assert [event.path async for event in run.events() if event.kind == "step.done"] == ["inner/double", "add"]
        assert await run.result() == 9


class Flaky:
    def __init__(self, *replies):
        self.replies, self.requests = list(replies), []

    async def complete(self, request: hames.ModelRequest) -> hames.ModelReply:
        self.requests.append(request)
        if isinstance(reply := self.replies.pop(0), Exception):
            raise reply
        return reply


async def test_an_own_provider_gets_retries_tools_budgets_and_a_record(open_runtime):
    @hames.tool(effect="read")
    def weather(city: str) -> str:
        return f"rain in {city}"

    provider = Flaky(
        hames.ModelError("busy", retryable=True),
        hames.ModelReply(tool_calls=[{"name": "weather", "args": {"city": "Oslo"}}], input_tokens=900, output_tokens=5),
        hames.ModelReply("Rain", input_tokens=20, output_tokens=1),
    )
    model = hames.Model("mine", provider=provider, price={"input": 1000, "output": 1000})
    agent = hames.Agent("a", model=model, tools=[weather], budget={"tokens": 2000})
    async with open_runtime() as runtime:
        run = await runtime.start(agent.with_args("Weather?"))
        steps = [
            event.data async for event in run.events() if event.kind == "step.done" and event.data["type"] == "model"
        ]
        assert (await run.result(), (await run.show())["usage"]["usd"]) == ("Rain", pytest.approx(0.926))
    assert [(each["provider"], each["model"], each.get("message")) for each in steps[0]["detail"]["attempts"]] == [
        ("own", "mine", "busy"),
        ("own", "mine", None),
    ]
    assert provider.requests[-1].messages[-1]["content"] == "rain in Oslo"
    assert provider.requests[-1].max_tokens <= 2000 - 905


async def test_a_broken_provider_names_its_cause_and_gives_way_to_the_fallback():
    with pytest.raises(hames.ModelError, match=r"KeyError"):
        await hames.Model(provider=Flaky(KeyError("choices"))).ask("Hi")
    assert await hames.Model(provider=Flaky("no reply object"), fallback=ScriptedModel("Hello")).ask("Hi") == "Hello"
    with pytest.raises(hames.UsageError, match="complete"):
        hames.Model(provider=Flaky)


async def test_any_pydantic_ai_model_is_a_provider_whether_or_not_it_streams():
    whole = hames.Model(provider=FunctionModel(lambda *_: ModelResponse(parts=[TextPart("[1, 2]")])))
    assert await whole.ask("Count", output=list[int]) == [1, 2]
    for model, text in (
        (whole, "[1, 2]"),
        (hames.Model(provider=PydanticTestModel(custom_output_text="a b c")), "a b c"),
    ):
        assert "".join([event.data["text"] async for event in model.stream("Hi") if event.kind == "token"]) == text


@dataclass
class Approved:
    reason: str


@dataclass
class Rejected:
    reason: str


class Cents(BaseModel):
    amount: Annotated[int, AfterValidator(lambda dollars: 100 * dollars)]


async def test_a_typed_value_that_json_would_change_is_refused_before_any_run(open_runtime):
    @hames.workflow
    async def review(ctx: hames.Context) -> list[Approved | Rejected]:
        return [Rejected("fraud")]

    @hames.tool(effect="once")
    def act(
        verdict: Approved | Rejected | None = None, price: Cents | None = None, after: timedelta = timedelta()
    ) -> str:
        return f"{verdict} {after}"

    for call in (
        review.with_args,
        partial(act.with_args, Rejected("no")),
        partial(act.with_args, price=Cents(amount=5)),
    ):
        with pytest.raises(hames.UsageError, match=r"look alike|would arrive as"):
            call()
    async with open_runtime() as runtime:
        assert (
            await runtime.run(act.with_args(Approved("ok"), after=timedelta(hours=1)))
            == "Approved(reason='ok') 1:00:00"
        )
