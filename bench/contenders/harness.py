"""What the contenders share. Each is a process that does one kind of work, checks every result and prints its figure.

Python runs with its default event loop and garbage collector, as in an application that embeds the contender.
"""

import asyncio
import itertools
import json
import os
import random
import statistics
import sys
import time
from pathlib import Path

AT_LEAST_S = 5  # so that the fastest contender too meets its deferred work, and the machine's slow moments
CHAIN_STEPS = 200
FAN_RUNS, FAN_STEPS = 1000, 3
TRIAGE_RUNS, TRIAGE_IN_FLIGHT = 2048, 512
CROWD_AGENTS, CROWD_CALLS = 100, 10
LONG_CALLS = 200
QUESTION = "Where is my order A17?"
INSTRUCTIONS = "You read a shop's records for its staff. Read the pages that you are asked for, one at a time."
PAGE_BYTES = 400

EFFECT = os.environ.get("BENCH_EFFECT", "read")
MOCKS = os.environ.get("BENCH_MOCKS")
KEY = os.environ.get("BENCH_KEY")
POSTGRES = os.environ.get("BENCH_POSTGRES")

_WORDS = (__doc__ + INSTRUCTIONS).split()
# The pages differ, so that no store can keep one copy for all.
_PAGES = itertools.cycle([" ".join(random.choices(_WORDS, k=PAGE_BYTES // 3))[:PAGE_BYTES] for _ in range(2000)])


async def add_one(number):
    return number + 1


async def read_page(number: int) -> str:
    """Read one page of the records."""
    return next(_PAGES)


def task_of(calls):
    """The mock model reads the number, and calls the tool that often."""
    return f"Read {calls} pages."


class Client:
    """How the peers' users call a model and an HTTP tool."""

    async def __aenter__(self):
        import httpx
        import openai

        self.models = openai.AsyncOpenAI(base_url=f"{MOCKS}/v1", api_key=KEY)
        self.http = httpx.AsyncClient(timeout=None)
        return self

    async def __aexit__(self, *_):
        await self.models.close()
        await self.http.aclose()

    async def extract(self, text):
        messages = [{"role": "user", "content": f"Which order is this about? {text}"}]
        reply = await self.models.chat.completions.create(model="mock", messages=messages)
        return json.loads(reply.choices[0].message.content)["order"]

    async def find_order(self, order):
        return (await self.http.post(f"{MOCKS}/orders", json={"order": order})).json()


async def chain(contender):
    """Steps a second."""
    started_at = time.perf_counter()
    assert await contender.count(CHAIN_STEPS) == CHAIN_STEPS
    return CHAIN_STEPS / (time.perf_counter() - started_at)


async def fan(contender):
    """Runs a second."""
    started_at = time.perf_counter()
    assert await asyncio.gather(*(contender.count(FAN_STEPS) for _ in range(FAN_RUNS))) == [FAN_STEPS] * FAN_RUNS
    return FAN_RUNS / (time.perf_counter() - started_at)


async def triage(contender):
    """Runs a second."""

    async def lane():
        for _ in range(TRIAGE_RUNS // TRIAGE_IN_FLIGHT):
            assert await contender.triage(QUESTION) == "escalate"

    started_at = time.perf_counter()
    await asyncio.gather(*(lane() for _ in range(TRIAGE_IN_FLIGHT)))
    return TRIAGE_RUNS / (time.perf_counter() - started_at)


async def turns(contender, agents, calls):
    """Turns for a second of the process's CPU."""
    started_at = time.process_time()
    answers = await asyncio.gather(*(contender.ask(task_of(calls)) for _ in range(agents)))
    assert answers == [f"I have read {calls} pages."] * agents, answers[0]
    return agents * (calls + 1) / (time.process_time() - started_at)


async def crowd(contender):
    return await turns(contender, CROWD_AGENTS, CROWD_CALLS)


async def long(contender):
    return await turns(contender, 1, LONG_CALLS)


async def rate_of(work, open_contender):
    async with open_contender() as contender:
        await contender.count(FAN_STEPS)  # imports, connections and tables are no part of the figure
        await contender.triage(QUESTION)
        await contender.ask(task_of(1))
        rates, until = [], time.perf_counter() + AT_LEAST_S
        while time.perf_counter() < until:
            rates.append(await work(contender))
        return statistics.harmonic_mean(rates)


async def bytes_stored(open_contender):
    """The size of the closed store, after the agents' two kinds of work."""
    async with open_contender() as contender:
        await crowd(contender)
        await long(contender)
    return sum(file.stat().st_size for file in Path.cwd().glob("*.db*") if file.is_file())


def main(open_contender):
    works = {work.__name__: work for work in (chain, fan, triage, crowd, long)}
    name = sys.argv[1]
    print(asyncio.run(bytes_stored(open_contender) if name == "disk" else rate_of(works[name], open_contender)))
