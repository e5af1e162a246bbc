import contextlib
import sqlite3
from types import SimpleNamespace

from dbos import DBOS
from harness import POSTGRES, Client, add_one, main

client = Client()
add = DBOS.step()(add_one)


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


@contextlib.asynccontextmanager
async def contender():
    # DBOS leaves SQLite on its rollback journal. The write-ahead log is faster, and as safe with synchronous = FULL.
    with contextlib.closing(sqlite3.connect("dbos.db")) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
    url = POSTGRES or "sqlite:///dbos.db"
    DBOS(config={"name": "bench", "system_database_url": url, "enable_otlp": False, "log_level": "ERROR"})
    DBOS.launch()
    async with client:
        yield SimpleNamespace(count=count, triage=triage)
    DBOS.destroy()


if __name__ == "__main__":
    main(contender)
