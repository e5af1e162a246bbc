"""What flow control and `continue_as_new` cost as a queue or a run grows. docs/benchmarks.md gives the method."""

import argparse
import asyncio
import statistics
import tempfile
import time
from pathlib import Path

from compare import fresh_database

import hames
from hames.runs.service import RunService
from hames.runtime.engine import Engine

RUNS_PER_KEY, AT_ONCE, SIGNALS_PER_GENERATION = 10, 1000, 50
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


async def drain(folder, store, runs, concurrency):
    """Returns the runs a second, and the microseconds that each of the first 5,000 took."""
    global finished
    finished = 0
    async with Engine(folder, store=store, objects=[hames.workflow(job, concurrency=concurrency)]) as engine:
        service = RunService(engine)
        for first in range(0, runs, AT_ONCE):
            customers = (number // RUNS_PER_KEY for number in range(first, first + AT_ONCE))
            await asyncio.gather(*(service.start("job", {"customer": each}, detach=True) for each in customers))
        started_at, first_us = time.perf_counter(), None
        engine.worker.take_all_runs()
        while finished < runs:
            await asyncio.sleep(0.02)
            if first_us is None and finished >= 5000:
                first_us = 1e6 * (time.perf_counter() - started_at) / finished
        return runs / (time.perf_counter() - started_at), first_us


async def signals(folder, store, total):
    """The median time from a signal until the run has parked again, around the 100th and around the last."""
    async with Engine(folder, store=store, objects=[endless]) as engine:
        engine.worker.take_all_runs()
        service, took_ms = RunService(engine), []
        id = (await service.start("endless")).id
        for number in range(total):
            started_at = time.perf_counter()
            await service.signal(id, "tick")
            is_timed = number < 150 or number >= total - 100
            if is_timed or number % SIGNALS_PER_GENERATION == 0 or number == total - 101:
                await service.settled(id)
            if is_timed:
                took_ms.append(1000 * (time.perf_counter() - started_at))
        return statistics.median(took_ms[50:150]), statistics.median(took_ms[-100:])


def measure(work, postgres, *args):
    # Beside the checkout, since /tmp may be in memory, where fsync is free.
    with tempfile.TemporaryDirectory(dir=Path(__file__).parent, prefix=".run-") as folder:
        if not postgres:
            return asyncio.run(work(folder, None, *args))
        with fresh_database(postgres) as url:
            return asyncio.run(work(folder, url, *args))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100_000, help="a multiple of 10,000, and 50,000 or more")
    parser.add_argument("--postgres", metavar="URL", help="a server to make databases on; by default SQLite")
    options = parser.parse_args()
    by_customer = {"limit": 1, "key": "{{ params.customer }}"}
    print("| Queued runs | Limit | Runs/s | Each of the first 5,000 (µs) |\n|---|---|---|---|")
    for runs, concurrency in ((options.runs, None), (options.runs, by_customer), (options.runs // 10, by_customer)):
        rate, first_us = measure(drain, options.postgres, runs, concurrency)
        limit = f"1 for each of {runs // RUNS_PER_KEY:,} keys" if concurrency else "None"
        print(f"| {runs:,} | {limit} | {rate:,.0f} | {first_us:.0f} |", flush=True)
    early_ms, late_ms = measure(signals, options.postgres, options.runs)
    print(f"\nSignal 100: {early_ms:.1f} ms. Signal {options.runs:,}: {late_ms:.1f} ms.")
