"""The CPU that durability adds to one turn of another framework's agent: three model calls and two tool calls.

    python bench/adapted.py [ROUNDS [FRAMEWORK...]]

Models are scripted, and every store is a SQLite file with its default settings. Each row runs in a process of its own.
Besides Hames's extras, it needs `dbos` and `langgraph-checkpoint-sqlite`, at the versions in bench/peers.txt.
"""

import asyncio
import contextlib
import operator
import os
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

os.environ |= {"LANGSMITH_TRACING": "false", "PYDANTIC_AI_NO_BANNER": "1"}

ROWS = {"pydantic_ai": ["alone", "hames", "dbos"], "langgraph": ["alone", "hames", "checkpointer"]}
CALLS = ["look_up", "refund"]
WARM_ROUNDS = 2
TURNS_IN_A_ROUND = 20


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
            usage = {"input_tokens": 50, "output_tokens": 10, "total_tokens": 60}
            message = AIMessage("" if calls else "Done", tool_calls=calls, usage_metadata=usage)
            return ChatResult(generations=[ChatGeneration(message=message)])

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


async def serve(framework, way):
    """For each count on standard input, take that many turns and print the CPU of all threads, in ms for each."""
    async with contextlib.AsyncExitStack() as stack:
        turn = await globals()[f"open_{framework}"](stack, way)
        while line := await asyncio.to_thread(sys.stdin.readline):
            started = time.process_time()
            for _ in range(int(line)):
                assert await turn() == "Done"
            print((time.process_time() - started) * 1000 / int(line), flush=True)


def measure(framework, rounds):
    """The subjects take turns, so that a change in the machine's load reaches them all alike."""
    with contextlib.ExitStack() as stack:
        subjects = {}
        for way in ROWS[framework]:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            command = [sys.executable, Path(__file__).resolve(), "--serve", framework, way]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            subjects[way] = stack.enter_context(subprocess.Popen(command, cwd=folder, **pipes))
        costs = {way: [] for way in subjects}
        for _ in range(WARM_ROUNDS + rounds):
            for way, subject in subjects.items():
                print(TURNS_IN_A_ROUND, file=subject.stdin, flush=True)
                costs[way].append(float(subject.stdout.readline()))
    return {way: each[WARM_ROUNDS:] for way, each in costs.items()}


def main(rounds="20", *frameworks):
    print(f"{'framework':12} {'on':13} {'CPU ms':>7} {'added':>7}  quartiles of added")
    for framework in frameworks or ROWS:
        costs = measure(framework, int(rounds))
        for way, cost in costs.items():
            low, added, high = statistics.quantiles(map(operator.sub, cost, costs["alone"]))
            print(f"{framework:12} {way:13} {statistics.median(cost):7.1f} {added:7.1f}  {low:.1f} to {high:.1f}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        asyncio.run(serve(*sys.argv[2:]))
    else:
        main(*sys.argv[1:])
