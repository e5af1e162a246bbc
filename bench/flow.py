"""What flow control and `continue_as_new` cost as a queue or a run grows. docs/benchmarks.md gives the method."""

import argparse
import asyncio
import contextlib
import statistics
import tempfile
import time
from pathlib import Path

from compare import fresh_database

import hames
from hames.runs.service import RunService
from hames.runtime.engine import Engine

RUNS_PER_KEY, AT_ONCE, SIGNALS_PER_GENERATION = 10, 1000, 50
BY_CUSTOMER = {"limit": 1, "key": "{{ params.customer }}"}
finished = 0


async def count() -> None:
    global finished
    finished += 1


async def job(ctx: hames.Context, customer: int) -> None:
    await ctx.step("count", count, effect="read")


@hames.workflow
async def endless(ctx: hames.Context) -> None:
    for _ in range(SIGNALS_PER_GENERATION):
        await ctx.wait("tick")
    await ctx.continue_as_new()


@contextlib.asynccontextmanager
async def fresh_engine(store, program):
    # Beside the checkout, since /tmp may be in memory, where fsync is free.
    with tempfile.TemporaryDirectory(dir=Path(__file__).parent, prefix=".run-") as folder:
        async with Engine(folder, store=store, objects=[program]) as engine:
            yield engine


async def queue(engine, runs):
    for first in range(0, runs, AT_ONCE):
        customers = (number // RUNS_PER_KEY for number in range(first, first + AT_ONCE))
        await asyncio.gather(*(RunService(engine).start("job", {"customer": each}, detach=True) for each in customers))


async def medians(measure, subjects, rounds):
    """The subjects take turns, so that a slow minute hits them all."""
    times = [[await measure(each) for each in subjects] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


async def drain(stores, runs):
    global finished
    for store, concurrency in zip(stores, (None, BY_CUSTOMER), strict=True):
        async with fresh_engine(store, hames.workflow(job, concurrency=concurrency)) as engine:
            await queue(engine, runs)
            finished, started_at = 0, time.perf_counter()
            engine.worker.take_all_runs()
            while finished < runs:
                await asyncio.sleep(0.02)
            rate = runs / (time.perf_counter() - started_at)
            print(f"{runs:,} runs, with the limit {concurrency}: {rate:,.0f} a second")


async def claims(stores, runs):
    async def claim_ten_us(engine):
        table, now, started_at = engine.store.runs, time.time(), time.perf_counter()
        [first] = await table.due_queues(now)
        due = await table.due(now, python_names=["job"], has_deps=False, limit=10, queue=first)
        assert all(await asyncio.gather(*(table.claim(run, "a worker") for run in due)))
        return 1e5 * (time.perf_counter() - started_at)

    limited = hames.workflow(job, concurrency=BY_CUSTOMER)
    async with fresh_engine(stores[0], limited) as few, fresh_engine(stores[1], limited) as many:
        await queue(few, runs // 10)
        await queue(many, runs)
        few_us, many_us = await medians(claim_ten_us, (few, many), runs // 1100)
    print(f"A claim: {few_us:.0f} µs among {runs // 10:,} queued runs, and {many_us:.0f} among {runs:,}")


async def signals(stores, total):
    async def signal_ms(engine, count=1):
        service, started_at = RunService(engine), time.perf_counter()
        await asyncio.gather(*(service.signal("run", "tick") for _ in range(count)))
        await service.settled("run")
        return 1000 * (time.perf_counter() - started_at)

    async with fresh_engine(stores[0], endless) as young, fresh_engine(stores[1], endless) as old:
        for engine, earlier in ((young, 50), (old, total - 50)):
            await RunService(engine).start("endless", id="run")
            for _ in range(earlier // SIGNALS_PER_GENERATION):
                await signal_ms(engine, SIGNALS_PER_GENERATION)
        young_ms, old_ms = await medians(signal_ms, (young, old), 100)
    print(f"From a signal until the run has parked: {young_ms:.1f} ms at the 100th, and {old_ms:.1f} at {total:,}")


if __name__ == "__main__":
    works = {work.__name__: work for work in (drain, claims, signals)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=works)
    parser.add_argument("--size", type=int, default=100_000, help="runs or signals; a multiple of 10,000")
    parser.add_argument("--postgres", metavar="URL", help="a server to make databases on; by default SQLite")
    options = parser.parse_args()
    with contextlib.ExitStack() as made:
        urls = [options.postgres and made.enter_context(fresh_database(options.postgres)) for _ in range(2)]
        asyncio.run(works[options.work](urls, options.size))
