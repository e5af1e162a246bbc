"""Features of the frameworks that would repeat an effect, skip a guard or mix up data if Hames let them be."""

import asyncio
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NotRequired, TypedDict

import pydantic_ai
import pytest
from fastmcp import FastMCP
from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.tools import ToolRuntime
from langchain_core.messages import ToolMessage
from langgraph.graph import START, StateGraph
from langgraph.types import Command, RetryPolicy, interrupt
from pydantic_ai.mcp import MCPToolset

import agents
import hames
from hames.integrations import step
from hames.integrations.langgraph import HamesMiddleware
from hames.integrations.pydantic_ai import HamesCapability
from hames.runs.recordings import replay_tree
from support.adapted import World, langchain_model, openai_model, pydantic_model, single


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


def calling(name, **args):
    return lambda tools, said, results: str(results[name]) if name in results else [(name, args)]


async def run_of(project, native, params=None, **options):
    project.objects = [hames.adapt(native, name="solo", **options)]
    return await project.run("solo", params, message=None if params else "Go")


class Result(TypedDict):
    result: object


def graph_of(node, **options):
    return StateGraph(Result).add_node("node", node, **options).add_edge(START, "node").compile()


@pytest.mark.parametrize("is_the_agent_s", [False, True])
async def test_pydantic_ai_s_own_timeout_is_a_doubt(project, world, is_the_agent_s):
    async def pay() -> None:
        world.add("paid")
        await asyncio.Event().wait()

    tool = pydantic_ai.Tool(pay, timeout=None if is_the_agent_s else 0.05)
    native = pydantic_ai.Agent(pydantic_model(calling("pay")), tools=[tool], tool_timeout=0.05)
    run = await run_of(project, native, effects={"pay": "once"})
    assert ([wait["kind"] for wait in run["waits"]], world.entries()) == (["in_doubt"], ["paid"])


async def test_an_output_function_is_a_tool(project, world):
    def send(order: str) -> dict:
        if len(asked) == 1:
            raise pydantic_ai.ModelRetry("once more")
        world.add("sent")
        return {"sent": order}

    def reply(tools, *_):
        asked.append(tools)
        return [(tools[0], {"order": "A1"})]

    asked, native = [], single("pydantic_ai", reply, output=send)
    run = await project.approve(await run_of(project, native, effects={"send": "once"}, approval=["send"]))
    assert (run["waits"][0]["tool"], world.entries()) == ("send", [])
    assert (await project.approve(run))["output"] == {"sent": "A1"}
    [replay] = await replay_tree(await project.engine(), await project.record(run))
    assert (replay.to_json()["same"], world.entries()) == (True, ["sent"])


async def test_an_effect_that_runs_a_durable_agent_is_told_to_delegate(project):
    inner = pydantic_ai.Agent(pydantic_model(lambda *_: "Hi"), capabilities=[HamesCapability()])

    async def ask() -> str:
        return (await inner.run("Hi")).output

    [wait] = (await run_of(project, single("pydantic_ai", calling("ask"), ask), effects={"ask": "once"}))["waits"]
    assert 'the effect "delegate"' in wait["message"]


async def test_a_change_to_the_dependencies_is_warned_of():
    @dataclass
    class Deps:
        cart: list = field(default_factory=list)

    def add(ctx: pydantic_ai.RunContext[Deps]) -> None:
        ctx.deps.cart.append("A1")

    agent = hames.adapt(single("pydantic_ai", calling("add"), add), effects={"add": "read"})
    with pytest.warns(UserWarning, match="'cart' of the run's dependencies changed during the tool add"):
        await agent.run("Go", deps=Deps())


def test_a_misspelt_guard_is_warned_of_where_more_tools_may_appear(world):
    native = single("pydantic_ai", world.reply, *world.tools()[1:])
    with pytest.warns(UserWarning, match="guards 'refnud' and not the tool 'refund'"):
        hames.adapt(native, effects={"reserve": "delegate", "refund": "once"}, approval=["refnud"])


async def test_an_input_guardrail_decides_before_anything_is_asked(project, world):
    @agents.input_guardrail
    async def slow(*_):
        await asyncio.sleep(0.3)
        return agents.GuardrailFunctionOutput(None, True)

    native = single("openai_agents", calling("refund", order="A1"), world.tools()[2]).clone(input_guardrails=[slow])
    run = await run_of(project, native, effects={"refund": "once"}, approval=["refund"])
    assert (run["status"], "tripwire" in run["error"]["message"]) == ("failed", True)


async def test_an_approval_in_an_agent_that_is_not_durable_is_refused(project, world):
    refund = agents.function_tool(world.tools()[2], needs_approval=True)
    billing = agents.Agent("billing", model=openai_model(calling("refund", order="A1")), tools=[refund])
    native = agents.Agent("a", model=openai_model(calling("ask", input="Go")), tools=[billing.as_tool("ask", "Ask.")])
    assert "durable(agent)" in (await run_of(project, native, effects={"ask": "once"}))["error"]["message"]


@pytest.mark.parametrize(("effect", "ending"), [("once", ("blocked", None)), ("read", ("succeeded", "Try again."))])
async def test_wording_an_error_does_not_clear_its_doubt(project, effect, ending):
    @agents.function_tool(failure_error_function=lambda *_: "Try again.")
    def pay() -> str:
        raise ValueError

    run = await run_of(
        project, agents.Agent("a", model=openai_model(calling("pay")), tools=[pay]), effects={"pay": effect}
    )
    assert (run["status"], run["output"]) == ending


async def test_a_tool_that_ends_the_run_gives_no_notes_for_a_model(project, world):
    native = single("openai_agents", calling("refund", order="A1"), world.tools()[2])
    native.tool_use_behavior = "stop_on_first_tool"
    run = await run_of(project, native, effects={"refund": "once"}, approval=["refund"])
    await (await project.runs()).approve(run["id"], None, True, None, {"order": "B7"})
    assert (await project.settle(run))["output"] == "refunded B7"


async def test_a_graph_s_thread_id_is_the_thread_s_or_else_its_own(project):
    def where(runtime: ToolRuntime) -> str:
        """Name the conversation."""
        return runtime.config["configurable"]["thread_id"]

    project.objects = [hames.adapt(single("langgraph", calling("where"), where), effects={"where": "read"})]
    ids = [(await project.run("solo", message="Go", thread=thread))["output"] for thread in ("ann", None, None)]
    assert ids[0] == "ann" and len(set(ids)) == 3


async def test_a_node_s_retry_keeps_its_finished_steps(project, world):
    def mail():
        world.add("mail")
        if len(world.entries("mail")) == 1:
            raise hames.StepError("mail is down")

    async def node(state):
        await step("pay", world.add, "paid", effect="once")
        await step("mail", mail, effect="once")

    native = graph_of(node, retry_policy=RetryPolicy(initial_interval=0.01, jitter=False, retry_on=Exception))
    assert (await run_of(project, native, {"result": 0}))["status"] == "succeeded"
    assert world.entries() == ["paid", "mail", "mail"]


async def test_a_command_keeps_the_state_s_types(project):
    class State(AgentState):
        prices: NotRequired[dict[int, Decimal]]
        page: dict

    def load(runtime: ToolRuntime) -> Command:
        """Load."""
        said = ToolMessage("loaded", tool_call_id=runtime.tool_call_id, name="load")
        return Command(update={"prices": {7: Decimal("1.50")}, "page": page, "messages": [said]})

    def show(runtime: ToolRuntime) -> str:
        """Show."""
        return f"{runtime.state['prices']} {runtime.state['page'] == page}"

    page = {"langgraph": "command", "value": {"goto": "elsewhere"}}
    model = langchain_model(lambda _, __, results: results.get("show") or [("show" if results else "load", {})])
    native = create_agent(model, [load, show], state_schema=State, middleware=[HamesMiddleware()])
    run = await run_of(project, native, effects={"load": "read", "show": "read"}, approval=["show"])
    assert (await project.approve(run))["output"] == "{7: Decimal('1.50')} True"


async def test_an_answer_that_does_not_fit_is_asked_for_again(project):
    run = await run_of(
        project, graph_of(lambda _: {"result": interrupt("How many?", response_schema=int)}), {"result": 0}
    )
    await (runs := await project.runs()).answer(run["id"], None, "five")
    assert "did not fit" in (await project.settle(run))["waits"][0]["message"]
    await runs.answer(run["id"], None, "5")
    assert (await project.settle(run))["output"] == {"result": 5}


async def test_an_edit_that_is_not_allowed_is_asked_for_again(project, world):
    pause = HumanInTheLoopMiddleware({"refund": {"allowed_decisions": ["approve", "reject"]}})
    model = langchain_model(calling("refund", order="A1"))
    native = create_agent(model, [world.tools()[2]], middleware=[pause, HamesMiddleware()])
    run = await run_of(project, native, effects={"refund": "once"})
    await (await project.runs()).approve(run["id"], None, True, None, {"order": "B7"})
    assert "cannot be changed" in (await project.settle(run))["waits"][0]["message"]
    assert (await project.approve(run))["output"] == "refunded A1"


async def test_a_run_that_a_deploy_has_blocked_is_retried_or_forked(project, world):
    async def deploy(instructions):
        await project.restart()
        model = pydantic_model(calling("refund", order="A1"))
        native = pydantic_ai.Agent(model, instructions=instructions, tools=[world.tools()[2]])
        project.objects = [hames.adapt(native, name="solo", effects={"refund": "once"}, approval=["refund"])]

    await deploy("Help.")
    kept, forked = [await project.run("solo", message="Go") for _ in range(2)]
    await deploy("Be brief.")
    assert [(await project.approve(run))["waits"][0]["kind"] for run in (kept, forked)] == ["diverged"] * 2
    fork = await (await project.runs()).fork(forked["id"], {"at": "turn#1/tool#1"})
    assert (await project.approve(await project.settle(fork.id)))["output"] == "refunded A1"
    assert (await project.cancel(forked))["status"] == "cancelled"
    await deploy("Help.")
    assert ((await project.retry(kept))["output"], len(world.entries())) == ("refunded A1", 2)


async def test_an_mcp_server_s_own_error_goes_to_pydantic_ai_s_model(project):
    server = FastMCP("shop")

    @server.tool
    def refund() -> str:
        raise ValueError("no such order")

    def reply(*_):
        replies.append(None)
        return "It failed." if len(replies) > 1 else [("refund", {})]

    replies, native = [], pydantic_ai.Agent(pydantic_model(reply), toolsets=[MCPToolset(server)])
    assert (await run_of(project, native, effects={"refund": "once"}))["output"] == "It failed."
