"""How long the console takes to open a long run, from a cold browser until its timeline and details are drawn.

    python bench/console.py [--steps 10000]

It needs `chromium` on PATH. The server is a real `hames serve`.
"""

import argparse
import asyncio
import json
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import desk
from support.project import TestProject
from support.server import Client, hames_process

OPENINGS = 3
# Three events to an item, where a Python workflow's read has one.
EACH = """
dag: {name: each, output: done}
tasks:
  - {name: look, type: tool, tool: find_order, for_each: "{{ params.orders }}", args: {order: "{{ item }}"}}
"""
DRAWN_AT_MS = (
    """() => document.querySelector(".line") && document.querySelector(".inspector h2") && performance.now()"""
)


async def opening_s(browser, server, run):
    signed_in = {"origin": server.url, "localStorage": [{"name": "hames.key", "value": server.key}]}
    async with await browser.new_context(storage_state={"origins": [signed_in]}) as context:
        page = await context.new_page()
        await page.goto(f"{server.url}/#/runs/{run['id']}")
        return await (await page.wait_for_function(DRAWN_AT_MS)).json_value() / 1000


async def measure(project, steps):
    requests = {"count": {"steps": steps}, "each": {"orders": list(map(str, range(steps)))}}
    async with (
        hames_process(project, "serve", "--port", "0") as server,
        Client(server.url, server.key) as client,
        desk.chromium() as browser,
    ):
        for name, params in requests.items():
            run = await client.start(name, params, wait=0)
            while run["status"] in ("queued", "running"):
                run = await client.ok("GET", f"/v1/runs/{run['id']}", wait=30)
            assert run["status"] == "succeeded", run["error"]
            times_s = [await opening_s(browser, server, run) for _ in range(OPENINGS)]
            figures = {"median_s": round(statistics.median(times_s), 2), "slowest_s": round(max(times_s), 2)}
            print(json.dumps({"workflow": name, "steps": steps, **figures}), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as folder:
        project = TestProject(Path(folder))
        desk.furnish(project, "http://127.0.0.1:9/v1")  # neither workflow asks a model
        project.write({"workflows/each.yaml": EACH})
        asyncio.run(measure(project, steps))


if __name__ == "__main__":
    main()
