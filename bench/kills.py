"""Kills a loaded worker with SIGKILL again and again, while a ledger in another process counts the effects.

The worker runs four kinds of order: plain steps, a saga with a child run, an agent, and an agent's script. Every second
saga fails after its charge, which must then be refunded.
"""

import argparse
import asyncio
import contextlib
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
from compare import fresh_database

import hames
import hames.api.runtime  # before forking, so that a worker is under load within milliseconds
from hames.testing import ScriptedModel

IN_FLIGHT = 20
LONGEST_LIFE_S = 0.3
ONCE = 'effect = "once"\nreconcile = "find"\ntimeout = 1'
TOOLS = {"charge": ONCE, "refund": ONCE, "ship": 'effect = "idempotent"', "find": 'effect = "read"'}
KINDS = ["plain", "saga", "undone", "agent", "script"]


@hames.workflow
async def plain(ctx: hames.Context, number: str) -> None:
    await ctx.tool("charge", {"number": number})
    await ctx.tool("ship", {"number": number})


@hames.workflow
async def shipment(ctx: hames.Context, number: str) -> None:
    if number.startswith("undone"):
        raise hames.StepError("no courier goes there")
    await ctx.tool("ship", {"number": number})


@hames.workflow
async def saga(ctx: hames.Context, number: str) -> None:
    async with ctx.saga() as steps:
        await steps.do(ctx.tool("charge", {"number": number}), undo=lambda _: ctx.tool("refund", {"number": number}))
        await (await ctx.start(shipment, {"number": number}, id=f"{number}-child")).result()


def reply(request):
    number = next(message["content"] for message in request.messages if message["role"] == "user")
    script = f"await charge(number={number!r})\nawait ship(number={number!r})"
    calls = [ScriptedModel.call(tool, number=number) for tool in ("charge", "ship")]
    moves = [ScriptedModel.call("run_code", code=script)] if number.startswith("script") else calls
    return [*moves, "Done."][sum(message["role"] == "tool" for message in request.messages)]


clerk = hames.Agent("clerk", model=ScriptedModel(reply), tools=["charge", "ship"], builtins=["code"])


def opened(folder, store):
    return hames.Runtime(folder, store=store, include=[plain, saga, shipment, clerk], worker=True)


def start(runtime, kind, number):
    if kind in ("agent", "script"):
        return runtime.start("clerk", message=number, id=number)
    return runtime.start("plain" if kind == "plain" else "saga", {"number": number}, id=number)


def keep_ledger(listener):
    effects, keys = Counter(), set()

    async def apply(request):
        tool, key, args = request.match_info["tool"], request.headers["Idempotency-Key"], await request.json()
        if tool != "ship" or key not in keys:
            effects[f"{tool} {args['number']}"] += 1
        keys.add(key)
        await asyncio.sleep(random.uniform(0, 0.02))
        return web.json_response({})

    async def find(request):
        return web.json_response({"happened": (await request.json())["key"] in keys, "output": {}})

    async def report(_):
        return web.json_response(effects)

    app = web.Application()
    app.add_routes([web.post("/find", find), web.post("/{tool}", apply), web.get("/", report)])
    web.run_app(app, sock=listener, print=None, handle_signals=False)


async def work(folder, store, life, acknowledged):
    async def keep_starting(runtime, lane):
        kind = KINDS[lane % len(KINDS)]
        for count in range(10**6):
            number = f"{kind}-{life}-{lane}-{count}"
            handle = await start(runtime, kind, number)
            os.write(acknowledged, f"{number}\n".encode())
            await handle.settled()

    async with opened(folder, store) as runtime:
        await asyncio.gather(*(keep_starting(runtime, lane) for lane in range(IN_FLIGHT)))


async def finish(folder, store, numbers):
    """How each acknowledged run ended, and how many runs had been blocked for being in five dying workers in a row."""
    statuses, suspected = {}, 0
    async with opened(folder, store) as runtime:
        for number in numbers:
            while (run := await (await runtime.find(number)).settled())["waits"]:
                last = run["waits"][-1]
                assert last["kind"] in ("crashing", "child", "timer"), run
                stuck = await runtime.find(last.get("blocked_by", number))
                if any(wait["kind"] == "crashing" for wait in (await stuck.show())["waits"]):
                    suspected += 1
                    await stuck.retry()
                await asyncio.sleep(0.01)
            statuses[number] = run["status"]
    return statuses, suspected


async def warm_up(folder, store):
    """A forked worker then has nothing left to import. A script would start threads that do not survive a fork."""
    async with opened(folder, store) as runtime:
        for kind in (kind for kind in KINDS if kind != "script"):
            await (await start(runtime, kind, f"{kind}-first")).settled()


def kill_workers(folder, store, kills, fork):
    log = folder / "acknowledged"
    acknowledged = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for life in range(kills):
        size = log.stat().st_size
        worker = fork.Process(target=lambda life=life: asyncio.run(work(folder, store, life, acknowledged)))
        worker.start()
        while log.stat().st_size == size and worker.is_alive():
            time.sleep(0.002)
        time.sleep(random.uniform(0, LONGEST_LIFE_S))
        assert worker.is_alive()
        worker.kill()
        worker.join()
    return log.read_text().split()


def judge(kills, statuses, suspected, effects):
    is_undone = {number: number.startswith("undone") for number in statuses}
    due = {f"{tool} {number}" for number in statuses for tool in ("charge", "refund" if is_undone[number] else "ship")}
    of_these = {effect for effect in effects if effect.split()[1] in statuses}
    faults = {
        "effects doubled": sum(count > 1 for count in effects.values()),
        "lost": len(due - of_these),
        "not due": len(of_these - due),
        "wrong endings": sum(statuses[each] != ("failed" if is_undone[each] else "succeeded") for each in statuses),
    }
    by_kind = dict(Counter(number.partition("-")[0] for number in statuses))
    print(f"{kills:,} kills; {len(statuses):,} acknowledged runs, {by_kind}; {suspected} needed a retry")
    print(faults)
    return not any(faults.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--postgres", metavar="URL", help="a server on which the benchmark may create a database")
    options, fork = parser.parse_args(), multiprocessing.get_context("fork")
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    fork.Process(target=keep_ledger, args=[listener], daemon=True).start()
    database = fresh_database(options.postgres) if options.postgres else contextlib.nullcontext()
    with tempfile.TemporaryDirectory() as name, database as store:
        (folder := Path(name)).joinpath("tools").mkdir()
        for tool, policy in TOOLS.items():
            (folder / f"tools/{tool}.toml").write_text(f'name = "{tool}"\nendpoint = "{url}/{tool}"\n{policy}')
        asyncio.run(warm_up(folder, store))
        gc.freeze()
        numbers = kill_workers(folder, store, options.kills, fork)
        statuses, suspected = asyncio.run(finish(folder, store, numbers))
    raise SystemExit(not judge(options.kills, statuses, suspected, json.load(urllib.request.urlopen(url))))


if __name__ == "__main__":
    main()
