"""How long a page of runs takes to list by tag, among 100,000."""

import argparse
import asyncio
import statistics
import tempfile
import time

import hames
from hames.runs.service import RunService

RUNS, AT_ONCE, PAGE, REPEATS = 100_000, 1000, 50, 50
FILTERS = {
    "A tag of 10 runs": {"tags": {"order": "7"}},
    "A tag of 50,000 runs": {"tags": {"shop": "north"}},
    "Two tags, of 50,000 and of 1,000 runs": {"tags": {"shop": "north", "desk": "2"}},
    "A tag of 50,000 runs, and a user of 1,000": {"tags": {"shop": "north"}, "user": "user2"},
    "A tag of 50,000 runs, and a status that none has": {"tags": {"shop": "north"}, "statuses": ["failed"]},
}


@hames.workflow
async def nothing(ctx: hames.Context) -> None:
    pass


async def main(store):
    with tempfile.TemporaryDirectory() as folder:
        async with hames.Runtime(folder, include=[nothing], store=store) as runtime:

            def run(n):
                tags = {"order": str(n % 10_000), "shop": "south" if n % 2 else "north", "desk": str(n % 100)}
                return runtime.run("nothing", tags=tags, user=f"user{n % 100}")

            for first in range(0, RUNS, AT_ONCE):
                await asyncio.gather(*map(run, range(first, first + AT_ONCE)))
            service = RunService(runtime._engine)
            for title, wanted in FILTERS.items():
                took_ms = []
                for _ in range(REPEATS):
                    started_at = time.perf_counter()
                    page = await service.newest(PAGE, **wanted)
                    took_ms.append(1000 * (time.perf_counter() - started_at))
                print(f"| {title} | {len(page)} | {statistics.median(took_ms):.1f} | {max(took_ms):.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", metavar="URL", help="an empty database; by default SQLite")
    print("| Filter | Runs on the page | p50 (ms) | Slowest (ms) |\n|---|---|---|---|")
    asyncio.run(main(parser.parse_args().postgres))
