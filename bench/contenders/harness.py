"""What the contenders share. Each is a process that does one kind of work, checks every result and prints its rate."""

import asyncio
import gc
import json
import os
import statistics
import sys
import time

import aiohttp
import uvloop

AT_LEAST_S = 5  # so that the fastest contender too meets its deferred work, and the machine's slow moments
CHAIN_STEPS = 200
FAN_RUNS, FAN_STEPS = 1000, 3
TRIAGE_RUNS, TRIAGE_IN_FLIGHT = 2048, 512
QUESTION = "Where is my order A17?"

EFFECT = os.environ.get("BENCH_EFFECT", "read")
MOCKS = os.environ.get("BENCH_MOCKS")
POSTGRES = os.environ.get("BENCH_POSTGRES")


async def add_one(number):
    return number + 1


class Client:
    """The peers call the mocks with aiohttp, as Hames does: their usual SDKs would cost them far more CPU."""

    async def __aenter__(self):
        self.session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        return self

    async def __aexit__(self, *_):
        await self.session.close()

    async def extract(self, text):
        request = {"model": "mock", "messages": [{"role": "user", "content": f"Which order is this about? {text}"}]}
        async with self.session.post(f"{MOCKS}/v1/chat/completions", json=request) as reply:
            return json.loads((await reply.json())["choices"][0]["message"]["content"])["order"]

    async def find_order(self, order):
        async with self.session.post(f"{MOCKS}/orders", json={"order": order}) as reply:
            return await reply.json()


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


def main(open_contender):
    async def measure(work):
        async with open_contender() as contender:
            await contender.count(FAN_STEPS)  # imports, connections and tables are no part of the figure
            await contender.triage(QUESTION)
            # As `hames serve` sets it. With the defaults, collecting takes a quarter of the time at 500 in flight.
            gc.freeze()
            gc.set_threshold(200_000, 20, 20)
            rates, until = [], time.perf_counter() + AT_LEAST_S
            while time.perf_counter() < until:
                rates.append(await work(contender))
            return statistics.harmonic_mean(rates)

    print(uvloop.run(measure({"chain": chain, "fan": fan, "triage": triage}[sys.argv[1]])))
