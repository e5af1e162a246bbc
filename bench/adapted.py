"""The CPU that durability adds to one turn of another framework's agent: three model calls and two tool calls.

    python bench/adapted.py [TURNS]

Models are scripted, and every store is a SQLite file with its default settings. Each row runs in a process of its own.
Besides Hames's extras, it needs `dbos` and `langgraph-checkpoint-sqlite`, at the versions in bench/peers.txt.
"""

import asyncio
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
import uuid

os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}

ROWS = {"pydantic_ai": ["alone", "hames", "dbos"], "langgraph": ["alone", "hames", "checkpointer"]}
CALLS = ["look_up", "refund"]
ROUNDS = 5


async def look_up(order: str) -> str:
    """Find an order."""
    return "broken"


async def refund(order: str) -> str:
    """Pay an order back."""
    return "refunded"


async def on_hames(stack, native):
    import hames

    agent = hames.adapt(native, name="desk", effects={"look_up": "read", "refund": "once"})
    runtime = await stack.enter_async_context(hames.Runtime(".", include=[agent]))
    return lambda: runtime.run("desk", message="Go")


async def open_pydantic_ai(stack, way):
    from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    async def reply(messages, _):
        made = len(messages) // 2
        return ModelResponse([ToolCallPart(CALLS[made], {"order": "A1"}) if made < len(CALLS) else TextPart("Done")])

    tools, capabilities = [look_up, refund], []
    if way == "dbos":
        from dbos import DBOS
        from pydantic_ai.durable_exec.dbos import DBOSDurability

        DBOS(config={"name": "bench", "system_database_url": "sqlite:///dbos.db", "log_level": "ERROR"})
        tools, capabilities = [DBOS.step()(tool) for tool in tools], [DBOSDurability()]
    agent = Agent(FunctionModel(reply), name="desk", tools=tools, capabilities=capabilities)

    async def turn():
        return (await agent.run("Go")).output

    if way == "dbos":
        turn = DBOS.workflow()(turn)
        DBOS.launch()
        stack.callback(DBOS.destroy)
    return await on_hames(stack, agent) if way == "hames" else turn


async def open_langgraph(stack, way):
    from langchain.agents import create_agent
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage
    from langchain_core.outputs import ChatGeneration, ChatResult

    class Scripted(BaseChatModel):
        _llm_type = "scripted"

        def bind_tools(self, tools, **_):
            return self

        def _generate(self, messages, *_, **__):
            made = len(messages) // 2
            calls = [{"name": name, "args": {"order": "A1"}, "id": name} for name in CALLS[made : made + 1]]
            return ChatResult(
                generations=[ChatGeneration(message=AIMessage("" if calls else "Done", tool_calls=calls))]
            )

        async def _agenerate(self, messages, *_, **__):
            return self._generate(messages)

    if way == "hames":
        from hames.integrations.langgraph import HamesMiddleware

        return await on_hames(stack, create_agent(Scripted(), [look_up, refund], middleware=[HamesMiddleware()]))
    saver = None
    if way == "checkpointer":
        from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

        saver = await stack.enter_async_context(AsyncSqliteSaver.from_conn_string("checkpoints.db"))
    graph = create_agent(Scripted(), [look_up, refund], checkpointer=saver)

    async def turn():
        state = await graph.ainvoke({"messages": ["Go"]}, {"configurable": {"thread_id": uuid.uuid4().hex}})
        return state["messages"][-1].text

    return turn


async def measure(framework, way, turns):
    """The median over several rounds of the CPU of all threads, in milliseconds for each turn."""
    async with contextlib.AsyncExitStack() as stack:
        turn, rounds = await globals()[f"open_{framework}"](stack, way), []
        for _ in range(1 + ROUNDS):
            started = time.process_time()
            for _ in range(turns // ROUNDS):
                assert await turn() == "Done"
            rounds.append((time.process_time() - started) * 1000 / (turns // ROUNDS))
        print(statistics.median(rounds[1:]))


def main(turns="200"):
    print(f"{'framework':12} {'on':13} {'CPU ms':>7} {'added':>7}")
    for framework, ways in ROWS.items():
        cost = {}
        for way in ways:
            with tempfile.TemporaryDirectory() as folder:
                printed = subprocess.check_output([sys.executable, __file__, framework, way, turns], cwd=folder)
            cost[way] = float(printed.split()[-1])
            print(f"{framework:12} {way:13} {cost[way]:7.1f} {cost[way] - cost['alone']:7.1f}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 4:
        asyncio.run(measure(sys.argv[1], sys.argv[2], int(sys.argv[3])))
    else:
        main(*sys.argv[1:])
