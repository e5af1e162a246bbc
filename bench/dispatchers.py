"""What the Temporal dispatcher costs beside the local one: one `hames worker` on PostgreSQL, runs of 3 steps.

    python bench/dispatchers.py [--runs 1000]

Another process queues the runs, so each goes through the dispatcher. Temporal is its development server, on a SQLite
file. A run's time is from its start to its last event. CPU time is read from /proc, so this needs Linux.
"""

import argparse
import asyncio
import contextlib
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

from hames.runs.service import RunService

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
sys.path.insert(0, str(Path(__file__).parents[1] / "scripts"))
from hames.runtime.engine import Engine
from servers import Postgres, Temporal
from support.project import TestProject
from support.server import hames_process
from support.stores import eventually

LONE_RUNS = 30
WORKFLOW = """
import hames

async def add_one(number):
    return number + 1

@hames.workflow
async def count(ctx: hames.Context) -> int:
    number = 0
    for _ in range(3):
        number = await ctx.step("add", add_one, number, effect="read")
    return number
"""


def cpu_s(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


async def seconds_for(engine, count):
    started = await asyncio.gather(*(RunService(engine).start("count", detach=True) for _ in range(count)))

    async def have_ended():
        return not await engine.store.database.read("SELECT 1 FROM runs WHERE status IN ('queued', 'running') LIMIT 1")

    await eventually(have_ended)
    runs = await engine.store.runs.by_uids([run.uid for run in started])
    assert {run.status for run in runs} == {"succeeded"}
    return max(run.ended_at for run in runs) - min(run.created_at for run in runs)


async def measure(postgres, temporal, runs):
    with tempfile.TemporaryDirectory() as folder:
        project = TestProject(Path(folder))
        settings = f'store = "{postgres.new_database()}"\n' + (temporal.settings() if temporal else "")
        project.write({"hames.toml": settings, "workflows/count.py": WORKFLOW})
        async with hames_process(project, "worker") as worker, Engine(folder) as engine:
            lone_s = [await seconds_for(engine, 1) for _ in range(LONE_RUNS)]
            processes = {"worker": worker} | ({"temporal": temporal.process} if temporal else {})
            before = {name: cpu_s(process) for name, process in processes.items()}
            took_s = await seconds_for(engine, runs)
            figures = {"lone_run_ms": statistics.median(lone_s) * 1000, "runs_per_s": runs / took_s}
            for name, process in processes.items():
                figures[f"{name}_cpu_ms_per_run"] = (cpu_s(process) - before[name]) * 1000 / runs
    return {name: round(value, 1) for name, value in figures.items()}


def main(runs):
    figures = {}
    with Postgres() as postgres:
        for name, dispatcher in (("local", contextlib.nullcontext), ("temporal", Temporal)):
            with dispatcher() as temporal:
                figures[name] = asyncio.run(measure(postgres, temporal, runs))
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=1000)
    main(parser.parse_args().runs)
