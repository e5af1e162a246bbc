"""How soon work resumes when `hames serve` is killed with runs in flight and started again.

    python bench/restart.py [--runs 500]

Times count from just before the new process is spawned, and end at a request that a separate ledger receives.
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.ledger import Ledger
from support.project import TestProject
from support.server import Client, hames_process

SERVE = ("serve", "--port", "0")
EFFECTS_PER_RUN = 3


async def measure(project, ledger, runs):
    async with hames_process(project, *SERVE) as first, Client(first.url, first.key) as client:
        for number in range(runs):
            await client.start("order", {"safe": number % 2 == 0}, wait=0)
        await ledger.until(lambda: ledger.held == runs)
        first.kill()
    ledger.let_go.set()
    requests_before, began = ledger.requests, time.perf_counter()

    async def seconds_until(condition):
        await ledger.until(condition)
        return round(time.perf_counter() - began, 2)

    resumed = asyncio.create_task(seconds_until(lambda: ledger.requests > requests_before))
    finished = asyncio.create_task(seconds_until(lambda: len(ledger.effects) == runs * EFFECTS_PER_RUN))
    async with hames_process(project, *SERVE):
        serving_s = round(time.perf_counter() - began, 2)
        figures = {"runs": runs, "first_request_s": await resumed, "last_effect_s": await finished}
    return figures | {"serving_s": serving_s, "doubled_effects": sum(count > 1 for count in ledger.effects.values())}


async def main(runs):
    with tempfile.TemporaryDirectory() as folder:
        project = TestProject(Path(folder))
        async with Ledger() as ledger:
            project.write(ledger.files)
            print(json.dumps(await measure(project, ledger, runs), indent=2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=500)
    asyncio.run(main(parser.parse_args().runs))
