"""Kills a loaded worker with SIGKILL again and again, while a ledger in another process counts the effects."""

import argparse
import asyncio
import gc
import json
import multiprocessing
import os
import random
import socket
import tempfile
import time
import urllib.request
from collections import Counter
from pathlib import Path

from aiohttp import web

import hames
import hames.api.runtime  # before forking, so that a worker is under load within milliseconds

IN_FLIGHT = 20
TOOLS = {
    "charge": 'effect = "once"\nreconcile = "find"\ntimeout = 1',
    "ship": 'effect = "idempotent"',
    "find": 'effect = "read"',
}


@hames.workflow
async def order(ctx: hames.Context, number: str) -> None:
    await ctx.tool("charge", {"number": number})
    await ctx.tool("ship", {"number": number})


def keep_ledger(listener):
    counts, keys = {"charge": Counter(), "ship": Counter()}, set()

    async def apply(request):
        tool, key, args = request.match_info["tool"], request.headers["Idempotency-Key"], await request.json()
        if tool == "charge" or key not in keys:
            counts[tool][args["number"]] += 1
        keys.add(key)
        await asyncio.sleep(random.uniform(0, 0.02))
        return web.json_response({})

    async def find(request):
        return web.json_response({"happened": (await request.json())["key"] in keys, "output": {}})

    async def report(_):
        return web.json_response(counts)

    app = web.Application()
    app.add_routes([web.post("/find", find), web.post("/{tool}", apply), web.get("/", report)])
    web.run_app(app, sock=listener, print=None, handle_signals=False)


async def work(folder, life, acknowledged):
    async def keep_starting(runtime, lane):
        for count in range(10**6):
            number = f"{life}-{lane}-{count}"
            handle = await runtime.start(order, {"number": number}, id=number)
            os.write(acknowledged, f"{number}\n".encode())
            await handle.settled()

    async with hames.Runtime(folder, include=[order], worker=True) as runtime:
        await asyncio.gather(*(keep_starting(runtime, lane) for lane in range(IN_FLIGHT)))


async def finish(folder, numbers):
    """How the acknowledged runs ended, and how many had been blocked for being in five dying workers in a row."""
    statuses, suspected = Counter(), 0
    async with hames.Runtime(folder, include=[order], worker=True) as runtime:
        for number in numbers:
            handle = await runtime.find(number)
            if [wait["kind"] for wait in (await handle.settled())["waits"]][-1:] == ["crashing"]:
                suspected += 1
                await handle.retry()
            statuses[(await handle.settled())["status"]] += 1
    return statuses, suspected


def kill_workers(folder, kills, fork):
    log = folder / "acknowledged"
    acknowledged = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for life in range(kills):
        size = log.stat().st_size
        worker = fork.Process(target=lambda life=life: asyncio.run(work(folder, life, acknowledged)))
        worker.start()
        while log.stat().st_size == size and worker.is_alive():
            time.sleep(0.002)
        time.sleep(random.uniform(0, 0.15))
        assert worker.is_alive()
        worker.kill()
        worker.join()
    return log.read_text().split()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    kills, fork = parser.parse_args().kills, multiprocessing.get_context("fork")
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    fork.Process(target=keep_ledger, args=[listener], daemon=True).start()
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("tools").mkdir()
        for tool, policy in TOOLS.items():
            (folder / f"tools/{tool}.toml").write_text(f'name = "{tool}"\nendpoint = "{url}/{tool}"\n{policy}')
        asyncio.run(finish(folder, []))
        gc.freeze()
        numbers = kill_workers(folder, kills, fork)
        statuses, suspected = asyncio.run(finish(folder, numbers))
    counts = json.load(urllib.request.urlopen(url)).values()
    doubled = sum(count > 1 for by_order in counts for count in by_order.values())
    lost = sum(number not in by_order for by_order in counts for number in numbers)
    print(f"{kills:,} kills; {len(numbers):,} acknowledged runs: {dict(statuses)}, {suspected} after a retry")
    print(f"effects doubled: {doubled}; lost: {lost}")
    raise SystemExit(bool(doubled or lost or statuses.keys() != {"succeeded"}))


if __name__ == "__main__":
    main()
