"""What parked runs cost a real `hames serve`: memory, idle CPU, the time to wake one, and the time to list a page.

    python bench/parked.py [--runs 100000]

Every run is started over HTTP and parked by the process that is measured. Linux only: it reads /proc.
"""

import argparse
import asyncio
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import aiohttp

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.project import TestProject
from support.server import hames_process

WORKFLOW = """
dag: {name: parked}
tasks:
  - {name: go, type: wait, timeout: 30d}
  - {name: done, type: value, value: "{{ go }}"}
"""
CLIENTS = 32
WARM_UP_RUNS = 200


def resident_mb(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def cpu_s(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


async def idle_cpu_percent(pid, span_s):
    before = cpu_s(pid)
    await asyncio.sleep(span_s)
    return round(100 * (cpu_s(pid) - before) / span_s, 2)


async def park(http, ids):
    async def client(unstarted):
        for id in unstarted:
            async with http.post("/v1/runs?wait=60", json={"name": "parked", "id": id}) as response:
                assert (await response.json())["status"] == "waiting"

    shared = iter(ids)
    await asyncio.gather(*(client(shared) for _ in range(CLIENTS)))


async def wake(http, id):
    """From sending the signal to holding the finished run."""
    async with http.post(f"/v1/runs/{id}/signals/go?wait=60", json=1) as response:
        assert (await response.json())["status"] == "succeeded"


async def list_page(http, query):
    async with http.get(f"/v1/runs{query}") as response:
        assert len((await response.json())["items"]) == 50


async def percentiles_ms(calls):
    times = []
    for call in calls:
        began = time.perf_counter()
        await call
        times.append((time.perf_counter() - began) * 1000)
    times.sort()
    return {"p50": round(times[len(times) // 2], 1), "p99": round(times[int(len(times) * 0.99)], 1)}


async def measure(http, pid, options):
    await park(http, warm_up := [f"warm{number}" for number in range(WARM_UP_RUNS)])
    for id in warm_up:
        await wake(http, id)
    empty_mb, empty_cpu = resident_mb(pid), await idle_cpu_percent(pid, options.idle)
    began = time.perf_counter()
    await park(http, ids := [f"run{number}" for number in range(options.runs)])
    figures = {
        "runs": options.runs,
        "parked_per_s": round(options.runs / (time.perf_counter() - began)),
        "memory_mb": {"empty": round(empty_mb, 1), "added": round(resident_mb(pid) - empty_mb, 1)},
        "idle_cpu_percent": {"empty": empty_cpu, "parked": await idle_cpu_percent(pid, options.idle)},
    }
    for query in ("", "?status=waiting", "?status=waiting&status=succeeded", "?name=parked&status=succeeded"):
        figures[f"GET /v1/runs{query} ms"] = await percentiles_ms(list_page(http, query) for _ in range(200))
    woken = random.Random(0).sample(ids, min(1000, options.runs))
    return figures | {"wake_ms": await percentiles_ms(wake(http, id) for id in woken)}


async def main(options):
    with tempfile.TemporaryDirectory() as folder:
        project = TestProject(Path(folder))
        project.write({"workflows/parked.yaml": WORKFLOW})
        async with (
            hames_process(project, "serve", "--port", "0") as server,
            aiohttp.ClientSession(server.url, headers={"Authorization": f"Bearer {server.key}"}) as http,
        ):
            print(json.dumps(await measure(http, server.pid, options), indent=2))
            server.terminate()
            server.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--idle", type=float, default=10, help="seconds over which idle CPU is measured")
    asyncio.run(main(parser.parse_args()))
