import contextlib
import sqlite3
from types import SimpleNamespace

from dbos import DBOS
from harness import INSTRUCTIONS, KEY, MOCKS, POSTGRES, Client, add_one, main, read_page
from pydantic_ai import Agent, UsageLimits
from pydantic_ai.durable_exec.dbos import DBOSDurability
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

client = Client()
add = DBOS.step()(add_one)
reader = Agent(
    OpenAIChatModel("mock", provider=OpenAIProvider(base_url=f"{MOCKS}/v1", api_key=KEY)),
    name="reader",
    instructions=INSTRUCTIONS,
    tools=[DBOS.step()(read_page)],
    capabilities=[DBOSDurability()],
)


@DBOS.step()
async def extract(text):
    return await client.extract(text)


@DBOS.step()
async def find_order(order):
    return await client.find_order(order)


@DBOS.workflow()
async def count(steps):
    number = 0
    for _ in range(steps):
        number = await add(number)
    return number


@DBOS.workflow()
async def triage(text):
    order = await find_order(await extract(text))
    return "escalate" if order["late"] else "close"


@DBOS.workflow()
async def ask(task):
    return (await reader.run(task, usage_limits=UsageLimits(request_limit=None))).output


@contextlib.asynccontextmanager
async def contender():
    # DBOS leaves SQLite on its rollback journal. The write-ahead log is faster, and as safe with synchronous = FULL.
    with contextlib.closing(sqlite3.connect("dbos.db")) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
    url = POSTGRES or "sqlite:///dbos.db"
    DBOS(config={"name": "bench", "system_database_url": url, "enable_otlp": False, "log_level": "ERROR"})
    DBOS.launch()
    async with client:
        yield SimpleNamespace(count=count, triage=triage, ask=ask)
    DBOS.destroy()


if __name__ == "__main__":
    main(contender)
