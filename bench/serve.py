"""The triage workflow of compare.py through a real `hames serve`, beside the same work in an embedded `Runtime`."""

import asyncio
import contextlib
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import uvloop
from compare import HERE, mocks
from compare import measure as measure_contender

sys.path.insert(0, str(HERE.parent / "tests"))
from support.project import TestProject
from support.server import hames_process

REQUEST = {"name": "triage", "params": {"text": "Where is my order A17?"}}
RUNS_PER_LANE = 20


async def measure(http, in_flight):
    taken_ms = []

    async def lane():
        for _ in range(RUNS_PER_LANE):
            asked_at = time.perf_counter()
            async with http.post("/v1/runs?wait=60", json=REQUEST) as response:
                assert (await response.json())["output"] == "escalate"
            taken_ms.append(1000 * (time.perf_counter() - asked_at))

    started_at = time.perf_counter()
    await asyncio.gather(*(lane() for _ in range(in_flight)))
    cuts = statistics.quantiles(taken_ms, n=100)
    return len(taken_ms) / (time.perf_counter() - started_at), cuts[49], cuts[94], cuts[98]


@contextlib.asynccontextmanager
async def serving(more_files):
    """A server on a copy of the benchmarks' project, and a client with its key."""
    with mocks() as url, tempfile.TemporaryDirectory(dir=HERE, prefix=".run-") as name:
        os.environ |= {"BENCH_MOCKS": url, "BENCH_EFFECT": "read"}
        project = TestProject(Path(shutil.copytree(HERE / "project", name, dirs_exist_ok=True)))
        project.write(more_files)
        async with hames_process(project, "serve", "--port", "0") as server:
            headers, unlimited = {"Authorization": f"Bearer {server.key}"}, aiohttp.TCPConnector(limit=0)
            async with aiohttp.ClientSession(
                server.url, headers=headers, connector=unlimited, raise_for_status=True
            ) as http:
                yield server, http


async def main():
    async with serving({}) as (_, http):
        await measure(http, 4)
        print("| In flight | Runs/s | p50 (ms) | p95 (ms) | p99 (ms) |\n|---|---|---|---|---|")
        for in_flight in (32, 512):
            rate, *latencies = await measure(http, in_flight)
            print(f"| {in_flight} |", *(f"{figure:,.0f} |" for figure in (rate, *latencies)))
    with mocks() as url:
        embedded = measure_contender("hames", "read", "triage", url, None)
    print(f"\nOver HTTP, {rate:,.0f} of the {embedded:,.0f} runs/s that are done embedded ({rate / embedded:.0%})")


if __name__ == "__main__":
    uvloop.run(main())
