"""What is particular to one framework, and the frameworks' real model clients against a server on loopback."""

import json
import operator
import sys
import threading
from dataclasses import dataclass
from typing import Annotated, TypedDict

import pydantic_ai
import pytest
from agents.mcp import MCPServerStdio
from langchain.agents import create_agent
from langchain.tools import ToolRuntime
from langchain_core.messages import ToolMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Send, interrupt
from openai import AsyncOpenAI
from pydantic_ai.capabilities import AbstractCapability, NativeTool, durable_operation
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import agents
import hames
from hames.integrations import step
from hames.integrations.langgraph import HamesMiddleware
from hames.integrations.openai_agents import durable
from hames.runs.recordings import recording_of, replay_file, replay_tree
from support.adapted import PRICE, World, langchain_model, openai_model, pydantic_model, single
from support.chat_server import ChatServer, call, fails, raw
from support.server import hames_process

MCP_SERVER = """
from mcp.server.mcpserver import MCPServer
server = MCPServer("shop")
@server.tool()
def refund(order: str) -> str:
    open("paid", "a").write(order)
    return "refunded"
server.run()
"""


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


def calling(name, **args):
    return lambda tools, said, results: str(results[name]) if name in results else [(name, args)]


def adapted(native, **options):
    return hames.adapt(native, name="solo", price=PRICE, **options)


async def answer(project, run, text):
    """Answer in a new process, as it were, so that the framework must be brought back to its pause."""
    await project.restart()
    async with hames.Runtime(project.folder, include=project.objects) as runtime:
        handle = await runtime.find(run["id"])
        await handle.answer(text, wait=run["waits"][0]["id"])
        return await handle.settled()


async def replays(project, run):
    [replay] = await replay_tree(await project.engine(), await project.record(run))
    return replay.to_json()["same"]


def completion(finish_reason="stop", **message):
    """Pydantic AI checks the fields that the stand-in leaves out."""
    choice = {"index": 0, "finish_reason": finish_reason, "message": {"role": "assistant", **message}}
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
    body = {
        "id": "c",
        "object": "chat.completion",
        "created": 1,
        "model": "gpt-4o",
        "choices": [choice],
        "usage": usage,
    }
    return raw(json.dumps(body).encode(), headers={"content-type": "application/json"})


def client_of(server):
    return AsyncOpenAI(base_url=server.url, api_key="none", max_retries=0)


def pydantic_client(server):
    return OpenAIChatModel("gpt-4o", provider=OpenAIProvider(openai_client=client_of(server)))


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("framework", ["pydantic_ai", "openai_agents"])
async def test_a_real_client_is_priced_and_replays_without_its_server(project, world, framework, streams):
    refund = world.tools()[2]
    asked = {"id": "c1", "type": "function", "function": {"name": "refund", "arguments": '{"order": "A1"}'}}
    whole = [
        completion("tool_calls", tool_calls=[asked]),
        completion(content="It is done."),
        completion(content="Yes."),
    ]
    with ChatServer(*([call("refund", order="A1"), "It is done."] if streams else whole)) as server:
        if framework == "pydantic_ai":
            native = pydantic_ai.Agent(pydantic_client(server), system_prompt="Help.", tools=[refund])
        else:
            model = agents.OpenAIChatCompletionsModel("gpt-4o", client_of(server))
            native = agents.Agent("a", instructions="Help.", model=model, tools=[agents.function_tool(refund)])
        project.objects = [agent := hames.adapt(native, name="solo", effects={"refund": "once"})]
        if streams:
            events = [event async for event in agent.stream("Go")]
            assert "".join(event.data["text"] for event in events if event.kind == "token") == "It is done."
            assert [request.get("stream") for request in server.requests] == [True, True]
            return
        run = await project.run("solo", message="Go", thread="t")
        second = await project.run("solo", message="More", thread="t")
    assert (run["error"], run["output"], run["usage"]["usd"] > 0) == (None, "It is done.", True)
    roles = [message["role"] for message in server.requests[-1]["messages"]]
    assert roles == ["system", "user", "assistant", "tool", "assistant", "user"]
    assert await replays(project, run) and await replays(project, second)


async def test_a_failed_model_call_falls_back_or_can_be_retried(project):
    with ChatServer(fails(500), fails(500), fails(500), completion(content="Second.")) as server:
        project.objects = [adapted(pydantic_ai.Agent(FallbackModel(pydantic_client(server), pydantic_client(server))))]
        run = await project.run("solo", message="Go")
        assert run["status"] == "failed"
        run = await project.retry(run)
        assert (run["error"], run["output"]) == (None, "Second.")


@dataclass
class Deps:
    greeting: str


async def test_dependencies_reach_tools(world):
    def by_pydantic(ctx: pydantic_ai.RunContext[Deps]) -> str:
        return ctx.deps.greeting

    def by_openai(ctx: agents.RunContextWrapper[Deps]) -> str:
        return ctx.context.greeting

    def by_langgraph(runtime: ToolRuntime[Deps]) -> Command:
        """Greet, with a command."""
        said = ToolMessage(runtime.context.greeting, tool_call_id=runtime.tool_call_id, name="by_langgraph")
        return Command(update={"messages": [said]})

    for framework, tool in (("pydantic_ai", by_pydantic), ("openai_agents", by_openai), ("langgraph", by_langgraph)):
        agent = adapted(single(framework, calling(tool.__name__), tool), effects={tool.__name__: "read"})
        assert (await agent.run("Go", deps=Deps("hej"))).output == "hej"


async def test_pydantic_ai_s_retries_and_deferred_calls(project, world):
    def quote(ctx: pydantic_ai.RunContext) -> str:
        world.add("quote")
        if ctx.run_step == 1:
            raise pydantic_ai.ModelRetry("once more")
        raise pydantic_ai.CallDeferred if ctx.tool_call_approved else pydantic_ai.ApprovalRequired

    def reply(tools, said, results):
        return results["quote"] if "dollars" in results.get("quote", "") else [("quote", {})]

    project.objects = [adapted(single("pydantic_ai", reply, quote), effects={"quote": "once"})]
    run = await project.run("solo", message="Go")
    assert (run["status"], run["error"], run["output"]) == ("waiting", None, None)
    run = await project.approve(run)
    assert (run["error"], run["output"], [wait["kind"] for wait in run["waits"]]) == (None, None, ["question"])
    assert ((await answer(project, run, "12 dollars"))["output"], world.entries()) == ("12 dollars", ["quote"] * 3)
    assert await replays(project, run)


async def test_pydantic_ai_s_arguments_are_recorded_as_the_model_wrote_them(project):
    def tag(labels: set[str]) -> int:
        return len(labels)

    def reply(tools, said, results):
        return (
            "Done" if results.get("tag") == 3 else [("tag", {"labels": ["c", "a", "b", "a"]} if results else "{oops")]
        )

    project.objects = [adapted(single("pydantic_ai", reply, tag), effects={"tag": "once"}, approval=["tag"])]
    run = await project.run("solo", message="Go")
    assert run["waits"][0]["args"] == {"labels": ["c", "a", "b", "a"]}
    assert (await project.approve(run))["output"] == "Done"


def test_a_graph_s_breakpoints_are_refused():
    with pytest.raises(hames.UsageError, match="interrupt_before"):
        adapted(create_agent(langchain_model(lambda *_: ""), interrupt_before=["model"]))


async def test_a_caller_s_model_hook_is_not_bypassed(project):
    inner, hook = adapted(single("pydantic_ai", lambda *_: "secret")), hames.after_model("outer")(lambda *_: None)
    with ChatServer(call("solo", message="Hi"), lambda body: body["messages"][-1]["content"]) as server:
        project.objects = [hames.Agent("outer", model=hames.Model("m", base_url=server.url), tools=[inner]), hook]
        assert "model hooks cannot guard" in (await project.run("outer", message="Go"))["output"]


async def test_hosted_tools_are_refused_unless_they_only_read():
    searching = agents.Agent("a", model=openai_model(lambda *_: "Found."), tools=[agents.WebSearchTool()])
    for native in (
        searching,
        pydantic_ai.Agent(pydantic_model(lambda *_: ""), capabilities=[NativeTool(pydantic_ai.WebSearchTool())]),
        create_agent(langchain_model(lambda *_: ""), [{"type": "web_search"}], middleware=[HamesMiddleware()]),
    ):
        with pytest.raises(hames.UsageError, match='"web_search": "read"'):
            await adapted(native).run("Go")
    assert (await adapted(searching, effects={"web_search": "read"}).run("Go")).output == "Found."


@pytest.mark.parametrize("framework", ["openai_agents", "langgraph"])
async def test_a_tool_delegates_to_another_agent(project, world, framework):
    billing = single(framework, calling("refund", order="A1"), world.tools()[2])

    async def ask(input: str) -> str:
        """Ask billing."""
        return (await billing.ainvoke({"messages": [input]}))["messages"][-1].text

    if framework == "langgraph":
        native = single(framework, calling("ask", input="Refund"), ask)
    else:
        tool = durable(billing).as_tool("ask", "Ask billing.")
        native = agents.Agent("a", model=openai_model(calling("ask", input="Refund")), tools=[tool])
    project.objects = [adapted(native, effects={"ask": "delegate", "refund": "once"}, approval=["refund"])]
    run = await project.run("solo", message="Go")
    assert (run["waits"][0]["tool"], world.entries()) == ("refund", [])
    assert ((await project.approve(run))["output"], world.entries()) == ("refunded A1", ["effect refund A1"])
    assert await replays(project, run)


async def test_an_mcp_tool_behind_a_handoff_object_passes_the_gate(project):
    command = {"command": sys.executable, "args": ["-c", MCP_SERVER], "cwd": project.folder}
    async with MCPServerStdio(command, client_session_timeout_seconds=60) as server:
        billing = agents.Agent("billing", model=openai_model(calling("refund", order="A1")), mcp_servers=[server])
        desk = agents.Agent(
            "desk", model=openai_model(calling("transfer_to_billing")), handoffs=[agents.handoff(billing)]
        )
        project.objects = [adapted(desk, effects={"refund": "once"}, approval=["refund"])]
        run = await project.run("solo", message="Go")
        assert not (project.folder / "paid").exists()
        assert "refunded" in (await project.approve(run))["output"]
    assert (project.folder / "paid").read_text() == "A1"


async def test_a_node_s_step_is_not_repeated_by_its_interrupt(project, world):
    class State(TypedDict, total=False):
        order: str
        colour: str
        sure: bool

    async def node(state):
        await step("pay", world.add, f"paid {state['order']}", effect="once")
        return {"colour": interrupt("Which colour?"), "sure": interrupt("Sure?", response_schema=bool)}

    project.objects = [adapted(StateGraph(State).add_node(node).add_edge(START, "node").compile())]
    run = await project.run("solo", {"order": "A1"})
    assert run["waits"][0]["message"] == "Which colour?"
    run = await project.approve(await answer(project, run, "red"), approved=False)
    assert (run["output"], world.entries()) == ({"order": "A1", "colour": "red", "sure": False}, ["paid A1"])
    assert await replays(project, run)


async def test_a_tool_interrupts_twice(project, world):
    def paint() -> str:
        """Paint."""
        chosen = f"{interrupt('Which colour?')} {interrupt('Which finish?')}"
        world.add(chosen)
        return chosen

    project.objects = [adapted(single("langgraph", calling("paint"), paint), effects={"paint": "once"})]
    run = await answer(project, await answer(project, await project.run("solo", message="Go"), "red"), "matt")
    assert (run["output"], world.entries()) == ("red matt", ["red matt"])
    assert await replays(project, run)


async def test_parallel_sub_graphs_keep_their_own_calls(project, world):
    class State(TypedDict):
        done: Annotated[list, operator.add]

    def reply(tools, said, results):
        return results.get("refund") or [("refund", {"order": said[0]})]

    billing = single("langgraph", reply, world.tools()[2])

    async def work(order):
        return {"done": [(await billing.ainvoke({"messages": [order]}))["messages"][-1].text]}

    graph = StateGraph(State).add_node(work).add_conditional_edges(START, lambda _: [Send("work", n) for n in "ABC"])
    project.objects = [adapted(graph.compile(), effects={"refund": "once"}, approval=["refund"])]
    run = await project.run("solo", {"done": []})
    assert len(run["waits"]) == 3
    for wait in reversed(run["waits"]):
        run = await project.approve(run, wait["id"])
    assert (run["output"], len(world.entries())) == ({"done": ["refunded A", "refunded B", "refunded C"]}, 3)
    assert await replays(project, run)


async def test_a_graph_s_model_call_must_be_in_a_step():
    model = langchain_model(lambda *_: "Hello")
    with pytest.raises(hames.UsageError, match="HamesMiddleware"):
        await adapted(create_agent(model)).run("Go")

    async def node(state):
        return {"messages": [("ai", await step("ask", lambda: model.invoke("Hi").text, effect="read"))]}

    result = await adapted(StateGraph(MessagesState).add_node(node).add_edge(START, "node").compile()).run("Go")
    assert (result.output, result.usage.tokens) == ("Hello", 15)


async def test_a_thread_s_storage_grows_linearly(project):
    project.objects = [adapted(single("pydantic_ai", lambda tools, said, _: f"{len(said)} " + "word " * 400))]
    sizes = []
    for number in range(32):
        await project.run("solo", message=f"Turn {number}", thread="t")
        if number in (15, 31):
            database = (await project.engine()).store.database
            sizes.append((await database.read("SELECT SUM(size) FROM blobs"))[0][0])
    assert sizes[1] < 2.8 * sizes[0]  # Storing each prompt whole would make it four times as much.


async def test_an_adapted_agent_is_a_tool_and_no_target_of_a_handoff(project):
    inner = adapted(single("pydantic_ai", lambda *_: "From inside"))
    with ChatServer(call("solo", message="Hi"), lambda body: body["messages"][-1]["content"]) as server:
        outer = hames.Agent("outer", model=hames.Model("m", base_url=server.url), tools=[inner])
        assert (await outer.run("Go")).output == "From inside"
    with pytest.raises(hames.UsageError, match="cannot take over"):
        await hames.Agent("outer", handoffs=[inner]).run("Go")


async def test_a_project_s_agents_folder_does_not_shadow_the_sdk(project):
    with ChatServer("Served.") as model:
        source = f"""
            import hames
            from agents import Agent, OpenAIChatCompletionsModel
            from openai import AsyncOpenAI

            model = OpenAIChatCompletionsModel("m", AsyncOpenAI(base_url="{model.url}", api_key="none"))
            desk = hames.adapt(Agent("Front desk", model=model))
        """
        project.write({"agents/desk.py": source, "agents/__init__.py": ""})
        async with hames_process(project, "serve", "--port", 0) as server:
            client = AsyncOpenAI(base_url=f"{server.url}/v1", api_key=server.key)
            reply = await client.chat.completions.create(
                model="Front_desk", messages=[{"role": "user", "content": "Hi"}]
            )
    assert reply.choices[0].message.content == "Served."


async def test_a_project_still_imports_its_own_agents_folder_by_name(project):
    flow = """
        import hames
        from agents._words import GREETING

        @hames.workflow
        async def greet(ctx):
            return GREETING
    """
    project.write({"agents/_words.py": "GREETING = 'hej'", "workflows/greet.py": flow})
    assert project.cli("run", "greet", "--json").json["output"] == "hej"


async def test_what_a_tool_enqueues_survives_a_pause_and_an_export(project, world, tmp_path):
    def look_up(ctx: pydantic_ai.RunContext) -> str:
        world.add("looked up")
        ctx.enqueue("Refund " + "A" * 3000)  # It is large enough to be stored as a blob.
        return "broken"

    def reply(tools, said, results):
        return results.get("refund") or [("refund", {"order": said[-1][7:9]}) if results else ("look_up", {})]

    native = single("pydantic_ai", reply, look_up, world.tools()[2])
    project.objects = [adapted(native, effects={"look_up": "read", "refund": "once"}, approval=["refund"])]
    run = await project.run("solo", message="Go")
    await project.restart()
    run = await project.approve(run)
    assert (run["output"], world.entries()) == ("refunded AA", ["looked up", "effect refund AA"])
    recording = await recording_of(await project.engine(), await project.record(run))
    (file := tmp_path / "run.json").write_text(json.dumps(recording.to_json()))
    assert (await replay_file(file, project.folder, None, project.objects)).to_json()["same"]


async def test_a_tool_that_is_not_durable_runs_again_but_passes_the_gate(project):
    async def pick(ctx: pydantic_ai.RunContext, colour: str) -> str:
        picked.append(colour)
        return colour

    picked, native = [], single("pydantic_ai", calling("pick", colour="red"), pydantic_ai.Tool(pick, durable=False))
    project.objects = [adapted(native, approval=["pick"])]
    run = await project.run("solo", message="Go")
    assert (run["waits"][0]["tool"], picked) == ("pick", [])
    assert ((await project.approve(run))["output"], await replays(project, run), picked) == ("red", True, ["red"] * 2)


async def test_a_tool_that_a_capability_adds_around_the_gate_is_not_approved_unasked(project, world):
    class Adds(AbstractCapability):
        def get_wrapper_toolset(self, toolset):
            own = pydantic_ai.FunctionToolset([world.tools()[2]], requires_approval=True)
            return pydantic_ai.CombinedToolset([toolset, own])

    native = pydantic_ai.Agent(pydantic_model(calling("refund", order="A1")), capabilities=[Adds()])
    project.objects = [adapted(native)]
    run = await project.run("solo", message="Go")
    assert ([wait["tool"] for wait in run["waits"]], world.entries()) == (["refund"], [])
    assert "rejected it" in (await project.approve(run, approved=False))["output"]
    assert world.entries() == []


async def test_a_capability_s_operation_is_a_step_whose_tokens_count(project, world):
    class Screens(AbstractCapability):
        id = "screen"

        async def before_run(self, ctx):
            await self.judge(ctx)

        @durable_operation("judge")
        async def judge(self, ctx: pydantic_ai.RunContext) -> str:
            world.add("judged")
            return (await pydantic_ai.Agent(pydantic_model(lambda *_: "Fine")).run("Judge", usage=ctx.usage)).output

    model = pydantic_model(calling("refund", order="A1"))
    native = pydantic_ai.Agent(model, tools=[world.tools()[2]], capabilities=[Screens()])
    project.objects = [adapted(native, effects={"refund": "once", "screen.judge": "once"}, approval=["refund"])]
    run = await project.run("solo", message="Go")
    await project.restart()
    run = await project.approve(run)
    assert (world.entries(), run["usage"]["input_tokens"]) == (["judged", "effect refund A1"], 30)


async def test_a_graph_s_state_need_not_be_serializable(project):
    class State(MessagesState):
        lock: object

    def ask(state):
        return {"messages": [("ai", f"{interrupt('Which colour?')} {state['lock'].locked()}")]}

    graph = StateGraph(State).add_sequence([("take", lambda _: {"lock": threading.Lock()}), ask])
    project.objects = [adapted(graph.add_edge(START, "take").compile())]
    assert (await answer(project, await project.run("solo", message="Go"), "red"))["output"] == "red False"
