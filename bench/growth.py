"""Commit latency, disk use and the time to resume."""

import argparse
import asyncio
import gc
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import uvloop

import hames
from hames.server.process import GC_THRESHOLDS

THREE_TASKS = """
dag = { name = "three" }
tasks = [
  { name = "a", type = "value", value = { order = "{{ params.n }}" } },
  { name = "b", type = "value", value = "{{ a.order + 1 }}" },
  { name = "c", type = "value", value = "Order {{ b }} is on its way." },
]
"""


async def add_one(number):
    return number + 1


@hames.workflow
async def long(ctx: hames.Context, steps: int) -> int:
    number = 0
    for _ in range(steps):
        number = await ctx.step("add", add_one, number, effect="read")
    await ctx.wait("go")
    return number


async def at_a_steady_rate(per_s, duration_s, job):
    started_at = time.perf_counter()
    async with asyncio.TaskGroup() as jobs:
        for number in range(int(per_s * duration_s)):
            await asyncio.sleep(started_at + number / per_s - time.perf_counter())
            jobs.create_task(job(number))


async def latency(folder):
    taken_ms = []

    async def start(number):
        asked_at = time.perf_counter()
        await runtime.start("three", {"n": number})
        taken_ms.append(1000 * (time.perf_counter() - asked_at))

    async with hames.Runtime(folder) as runtime:
        await runtime.run("three", {"n": 0})
        gc.freeze()  # as `hames serve` does
        gc.set_threshold(*GC_THRESHOLDS)
        await at_a_steady_rate(500, 10, start)
    cuts = statistics.quantiles(taken_ms, n=100)
    print(f"a start is on disk, at 500 runs/s: p50 {cuts[49]:.1f} ms, p99 {cuts[98]:.1f} ms")


async def disk(folder):
    numbers = itertools.count()

    async def lane(until):
        while (number := next(numbers)) < until:
            await runtime.run("three", {"n": number})

    for since, until in itertools.pairwise([0, 10_000, 100_000]):
        numbers, started_at = itertools.count(since), time.perf_counter()
        async with hames.Runtime(folder) as runtime:
            await asyncio.gather(*(lane(until) for _ in range(200)))
        rate = (until - since) / (time.perf_counter() - started_at)
        size = sum(file.stat().st_size for file in folder.glob(".hames/hames.db*") if file.is_file())
        print(f"{until:,} runs of three tasks: {size / 1e6:.0f} MB, at {rate:,.0f} runs/s")


async def resume(folder):
    for steps in (1000, 10_000):
        async with hames.Runtime(folder) as runtime:
            handle = await runtime.start(long, {"steps": steps})
            await handle.settled()
            started_at = time.perf_counter()
            await handle.signal("go")
            assert await handle.result() == steps
            print(f"resuming a run of {steps:,} steps: {time.perf_counter() - started_at:.3f} s")


def main():
    measures = {each.__name__: each for each in (latency, disk, resume)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=Path(__file__).parent, prefix=".run-") as name:
        (folder := Path(name)).joinpath("workflows").mkdir()
        (folder / "workflows/three.toml").write_text(THREE_TASKS)
        uvloop.run(measures[options.measure](folder))


if __name__ == "__main__":
    main()
