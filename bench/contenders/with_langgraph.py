import contextlib
import uuid
from types import SimpleNamespace
from typing import TypedDict

from harness import INSTRUCTIONS, KEY, MOCKS, POSTGRES, Client, add_one, main, read_page
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END, START, StateGraph
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool


class Count(TypedDict):
    number: int
    steps: int


class Triage(TypedDict, total=False):
    text: str
    order: str
    late: bool
    route: str


def counting_graph():
    async def add(state):
        return {"number": await add_one(state["number"])}

    async def again(state):
        return "add" if state["number"] < state["steps"] else END

    return StateGraph(Count).add_node(add).add_edge(START, "add").add_conditional_edges("add", again)


def triage_graph(client):
    async def extract(state):
        return {"order": await client.extract(state["text"])}

    async def find_order(state):
        return await client.find_order(state["order"])

    async def route(state):
        return "escalate" if state["late"] else "close"

    async def escalate(state):
        return {"route": "escalate"}

    async def close(state):
        return {"route": "close"}

    graph = StateGraph(Triage).add_sequence([extract, find_order]).add_node(escalate).add_node(close)
    return graph.add_edge(START, "extract").add_conditional_edges("find_order", route)


@contextlib.asynccontextmanager
async def checkpointer():
    if POSTGRES:
        options = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
        async with AsyncConnectionPool(POSTGRES, max_size=20, kwargs=options, open=False) as pool:
            yield AsyncPostgresSaver(pool)
    else:
        async with AsyncSqliteSaver.from_conn_string("langgraph.db") as saver:
            await saver.conn.execute("PRAGMA synchronous = FULL")
            yield saver


@contextlib.asynccontextmanager
async def contender():
    async def invoke(graph, state, field):
        config = {"configurable": {"thread_id": uuid.uuid4().hex}, "recursion_limit": 1000}
        return (await graph.ainvoke(state, config, durability="sync"))[field]

    async def ask(task):
        return (await invoke(reader, {"messages": [{"role": "user", "content": task}]}, "messages"))[-1].content

    async with checkpointer() as saver, Client() as client:
        await saver.setup()
        counting, triage = counting_graph().compile(saver), triage_graph(client).compile(saver)
        model = ChatOpenAI(model="mock", base_url=f"{MOCKS}/v1", api_key=KEY)
        reader = create_agent(model, [read_page], system_prompt=INSTRUCTIONS, checkpointer=saver)
        yield SimpleNamespace(
            count=lambda steps: invoke(counting, {"number": 0, "steps": steps}, "number"),
            triage=lambda text: invoke(triage, {"text": text}, "route"),
            ask=ask,
        )


if __name__ == "__main__":
    main(contender)
