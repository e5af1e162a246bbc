"""What a workflow file costs for each task, with fsync on and tasks that do no work.

    python bench/workflow_tasks.py [--sizes 100 1000 10000] [--runs 5000]

If the cost is linear, the time for each task stays level as a workflow grows.
"""

import argparse
import asyncio
import json
import tempfile
import time
from pathlib import Path

from hames.runs.following import follow_until
from hames.runs.service import RunService
from hames.runs.views import view
from hames.runtime.engine import Engine

IN_FLIGHT = 512


def shapes(size):
    values = [{"name": f"t{number}", "type": "value", "value": 1} for number in range(size)]
    return {
        "chain": [values[0], *(task | {"value": "{{ input }}"} for task in values[1:])],
        "fan_in": [*values[1:], values[0] | {"depends_on": [task["name"] for task in values[1:]]}],
        "for_each": [values[0] | {"for_each": list(range(size)), "value": "{{ item }}"}],
    }


def write(folder, name, tasks):
    file = Path(folder, "workflows", f"{name}.yaml")
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps({"dag": {"name": name, "output": "done"}, "tasks": tasks}))


async def run(engine, name):
    record = await follow_until(engine, await RunService(engine).start(name, {}), lambda record: record.is_settled)
    assert record.status == "succeeded", await view(engine, record)


async def one_large_run(shape, tasks, size):
    with tempfile.TemporaryDirectory() as folder:
        write(folder, shape, tasks)
        started = time.perf_counter()
        async with Engine(Path(folder)) as engine:
            await engine.catalog()
            loaded = time.perf_counter()
            await run(engine, shape)
            run_us, load_us = (time.perf_counter() - loaded) / size * 1e6, (loaded - started) / size * 1e6
    print(f"{shape:9} {size:6,} tasks: {run_us:5.0f} us a task to run, {load_us:5.0f} us to load")


async def many_small_runs(runs):
    with tempfile.TemporaryDirectory() as folder:
        write(folder, "chain", shapes(3)["chain"])
        async with Engine(Path(folder)) as engine:
            await run(engine, "chain")
            left = iter(range(runs))

            async def caller():
                for _ in left:
                    await run(engine, "chain")

            started = time.perf_counter()
            await asyncio.gather(*(caller() for _ in range(IN_FLIGHT)))
            print(f"3 tasks, {IN_FLIGHT} in flight: {runs / (time.perf_counter() - started):,.0f} runs/s")


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100, 1000, 10_000])
    parser.add_argument("--runs", type=int, default=5000)
    options = parser.parse_args()
    for size in options.sizes:
        for shape, tasks in shapes(size).items():
            await one_large_run(shape, tasks, size)
    await many_small_runs(options.runs)


if __name__ == "__main__":
    asyncio.run(main())
