"""Three `hames worker` processes take orders while they are killed and frozen and their servers restart.

HAMES_CHAOS_RUNS=1000 with `-s` gives the full size, prints the figures, and holds a takeover to its 10 seconds.
"""

import asyncio
import contextlib
import os
import random
import signal
import time
from collections import Counter

import pytest
from aiohttp import web

import servers
from hames.runs.service import RunService
from hames.runs.views import view
from hames.runtime.engine import Engine
from support.server import hames_process
from support.stores import eventually, running

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1200)]

RUNS = int(os.environ.get("HAMES_CHAOS_RUNS", "80"))
WORKFLOW = """
dag: {name: order}
tasks:
  - {name: charge, type: tool, tool: charge, args: {order: "{{ run.id }}"}}
  - {name: pack, type: tool, tool: pack, args: "{{ charge }}"}
  - {name: nap, type: sleep, duration: 2s, depends_on: [pack], condition: "{{ params.naps }}"}
  - {name: ship, type: tool, tool: ship, args: "{{ pack }}", depends_on: [nap], join: any}
"""
TOOLS = {
    "charge": "effect: once, timeout: 60",
    "pack": "effect: idempotent, timeout: 60",
    "ship": "effect: once, reconcile: look, timeout: 10",
    "look": "effect: read",
}


class Shop:
    """Keeps its own ledger. Only `pack` honours an idempotency key. While `open` is clear, some replies wait."""

    def __init__(self):
        self.ledger, self.keys, self.open = Counter(), set(), asyncio.Event()

    async def handle(self, request):
        tool, body, key = request.match_info["tool"], await request.json(), request.headers.get("Idempotency-Key")
        if tool == "look":
            return web.json_response({"happened": body["key"] in self.keys, "output": body["args"]})
        if not (tool == "pack" and key in self.keys):
            self.ledger[body["order"], tool] += 1
        self.keys.add(key)
        await (self.open.wait() if random.random() < 0.4 else asyncio.sleep(random.random() / 5))
        return web.json_response(body)


class Chaos:
    def __init__(self, project, engine, shop, stack):
        self.project, self.engine, self.shop, self.stack = project, engine, shop, stack
        self.read = engine.store.database.read
        self.workers, self.takeovers = {}, []

    async def add_worker(self):
        before = set(await self.read("SELECT worker FROM worker_leases"))
        process = await self.stack.enter_async_context(hames_process(self.project, "worker"))
        [(worker,)] = set(await self.read("SELECT worker FROM worker_leases")) - before
        self.workers[worker] = process

    @contextlib.asynccontextmanager
    async def under_load(self, count):
        """Enters when most of the new runs have begun, and some are at each step."""
        self.shop.open.clear()
        charged = self.charged()
        await asyncio.gather(
            *(RunService(self.engine).start("order", {"naps": n % 4 == 0}, detach=True) for n in range(count))
        )

        async def has_begun():
            return self.charged() >= charged + count * 0.8

        await eventually(has_begun)
        yield
        self.shop.open.set()

    def charged(self):
        return sum(tool == "charge" for _, tool in self.shop.ledger)

    async def strike_busiest(self, how):
        """Returns once all its runs have another worker."""
        busiest = "SELECT owner FROM runs WHERE owner IS NOT NULL GROUP BY owner ORDER BY COUNT(*) DESC LIMIT 1"
        [(worker,)] = await self.read(busiest)
        process, struck_at = self.workers.pop(worker), time.monotonic()
        process.send_signal(how)
        self.shop.open.set()
        epochs = dict(await self.read("SELECT uid, epoch FROM runs WHERE owner = $1", worker))

        async def have_moved():  # being taken away counts one epoch, and being claimed another
            runs = await self.engine.store.runs.by_uids(list(epochs))
            return not any(run.owner == worker or (run.epoch == epochs[run.uid] + 1 and not run.owner) for run in runs)

        await eventually(have_moved)
        self.takeovers.append((how.name, len(epochs), round(time.monotonic() - struck_at, 1)))
        return process, list(epochs)

    async def settle(self):
        async def is_quiet():
            return not await self.read("SELECT 1 FROM runs WHERE owner IS NOT NULL OR wake_at IS NOT NULL LIMIT 1")

        await eventually(is_quiet)

    async def count_in_doubt(self):
        return await self.read("SELECT COUNT(*) FROM runs WHERE status = 'blocked'")

    async def kill(self, count):
        async with self.under_load(count):
            await self.strike_busiest(signal.SIGKILL)
        await self.add_worker()

    async def freeze_and_thaw(self, count):
        async with self.under_load(count):
            frozen, uids = await self.strike_busiest(signal.SIGSTOP)
        await self.settle()
        before = await self.engine.store.runs.by_uids(uids)
        frozen.send_signal(signal.SIGCONT)  # it finds its replies, and has outcomes to record
        frozen.terminate()  # and it exits only when it has tried to
        assert await asyncio.to_thread(frozen.wait) == 0
        assert all(run in before for run in await self.engine.store.runs.by_uids(uids))
        await self.add_worker()

    async def restart(self, server, count):
        await self.settle()
        in_doubt = await self.count_in_doubt()
        async with self.under_load(count):
            await asyncio.to_thread(server.stop)
        await asyncio.to_thread(server.start)
        await self.settle()
        assert await self.count_in_doubt() == in_doubt  # no worker died, so no run may have been taken from one


@pytest.fixture(params=["local", "temporal"])
def fleet_servers(request):
    kinds = [servers.Postgres] if request.param == "local" else [servers.Postgres, servers.Temporal]
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(contextlib.contextmanager(running)(kind)) for kind in kinds]


@pytest.fixture
async def chaos(project, fleet_servers):
    shop, app = Shop(), web.Application()
    app.router.add_post("/{tool}", shop.handle)
    await (runner := web.AppRunner(app, access_log=None, shutdown_timeout=0.1)).setup()
    await web.TCPSite(runner, servers.HOST, 0, backlog=2048).start()
    url = f"http://{servers.HOST}:{runner.addresses[0][1]}"
    project.write(
        {f"tools/{name}.yaml": f"{{name: {name}, endpoint: '{url}/{name}', {TOOLS[name]}}}" for name in TOOLS}
    )
    project.write({"workflows/order.yaml": WORKFLOW, "hames.toml": "".join(each.settings() for each in fleet_servers)})
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(runner.cleanup)
        yield Chaos(project, await stack.enter_async_context(Engine(project.folder)), shop, stack)


async def test_every_run_ends_or_is_in_doubt_and_no_effect_is_doubled(chaos, fleet_servers):
    is_full, started_at = "HAMES_CHAOS_RUNS" in os.environ, time.monotonic()
    kills = 3 if is_full else 1
    share = RUNS // (kills + 1 + len(fleet_servers))
    for _ in range(3):
        await chaos.add_worker()
    for server in fleet_servers:
        await chaos.restart(server, share)
    for _ in range(kills):
        await chaos.kill(share)
    await chaos.freeze_and_thaw(RUNS - share * (kills + len(fleet_servers)))
    await chaos.settle()

    records = await chaos.engine.store.runs.by_uids([row[0] for row in await chaos.read("SELECT uid FROM runs")])
    runs, ledger = [await view(chaos.engine, record) for record in records], chaos.shop.ledger
    print(f"\n{Counter(run['status'] for run in runs)}, {len(ledger)} effects, {time.monotonic() - started_at:.0f} s")
    print(f"takeovers as (signal, runs, seconds): {chaos.takeovers}")
    assert (len(runs), set(ledger.values())) == (RUNS, {1})
    for run in runs:
        if run["status"] == "succeeded":
            assert [ledger[run["id"], tool] for tool in ("charge", "pack", "ship")] == [1, 1, 1]
        else:
            assert [(wait["kind"], wait["path"]) for wait in run["waits"]] == [("in_doubt", "charge")], run
    assert not is_full or max(seconds for _, _, seconds in chaos.takeovers) <= 10
