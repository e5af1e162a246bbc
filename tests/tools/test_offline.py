import asyncio
import socket

import pytest
from aiohttp import web

import hames
from hames.errors import DefinitionError, UsageError
from hames.runs.following import follow_until
from hames.tools.offline import watch_awaited_hosts
from support.stores import rig_on_each_store as rig_on_each_store


class Host:
    """It refuses connections until it comes up."""

    def __init__(self, held):
        self._socket, self.keys = held, []
        self.url = f"http://127.0.0.1:{held.getsockname()[1]}/orders"
        self.runner = web.ServerRunner(web.Server(self._handle), shutdown_timeout=0.01)

    async def come_up(self):
        await web.SockSite(self.runner, self._socket).start()

    async def _handle(self, request):
        self.keys.append(request.headers.get("Idempotency-Key"))
        return web.json_response({"ok": True})


@pytest.fixture
async def host():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        made = Host(held)
        await made.runner.setup()
        yield made
        await made.runner.cleanup()


def order(host, **keys):
    return {"name": "order", "endpoint": host.url, "effect": "once", "offline": "wait", "retries": 0} | keys


async def look_again(rig, run):
    rig.clock.advance(max((await rig.record(run)).wake_at - rig.clock.now(), 0))
    return await rig.settle(run)


@pytest.mark.parametrize(
    "keys", [{}, {"effect": "read"}, {"effect": "idempotent"}, {"key": "k"}, {"fallback": {"value": "stand-in"}}]
)
async def test_a_call_parks_its_run_and_is_sent_once_when_the_host_is_back(desk, rig, host, keys):
    await desk.open(order(host, **keys))
    run = await look_again(rig, await desk.call("order"))
    assert run["status"] == "waiting" and (await rig.record(run)).owner is None
    assert [(wait["path"], wait["message"][:17]) for wait in run["waits"]] == [("call", "order waits until")]
    assert not await rig.events(run, "step.intent")
    await host.come_up()
    run = await look_again(rig, run)
    assert (run["status"], run["output"]["output"], run["waits"]) == ("succeeded", {"ok": True}, [])
    assert len(host.keys) == 1


async def test_a_year_offline_adds_few_events(desk, rig, host):
    await desk.open(order(host))
    run, until = await desk.call("order"), rig.clock.now() + 365 * 86400
    while rig.clock.now() < until:
        run = await look_again(rig, run)
    assert run["status"] == "waiting" and len(await rig.events(run)) < 200


async def test_a_worker_wakes_the_run_long_before_its_timer(desk, rig, host):
    await desk.open(order(host))
    run = await desk.call("order")
    rig.clock.advance("30d")
    assert (await rig.record(await rig.settle(run))).wake_at > rig.clock.now() + 7 * 86400
    await host.come_up()
    watching = asyncio.create_task(watch_awaited_hosts(rig.host.store, rig.clock))
    async with asyncio.timeout(60):
        ended = await follow_until(rig, await rig.record(run), lambda record: record.ended_at is not None)
    watching.cancel()
    assert ended.status == "succeeded" and len(host.keys) == 1


async def test_a_waiting_call_is_cancelled_with_nothing_in_doubt(desk, rig, host):
    await desk.open(order(host))
    run = await rig.cancel(await desk.call("order"))
    assert (run["status"], run["waits"]) == ("cancelled", [])


async def test_a_dropped_connection_is_still_doubt(desk, site):
    site.routes["*"] = site.drop
    await desk.open(order(site))
    run = await desk.call("order")
    assert [wait["kind"] for wait in run["waits"]] == ["in_doubt"] and len(site.received) == 1


async def test_a_python_tool_names_its_host_in_its_health_check(desk, rig, host):
    @hames.tool(effect="read", offline="wait", health_check={"endpoint": host.url})
    def stock() -> int:
        return 7

    await desk.open(stock)
    run = await desk.call("stock")
    assert run["status"] == "waiting"
    await host.come_up()
    assert (await look_again(rig, run))["output"]["output"] == 7


async def test_a_tool_with_no_host_cannot_wait(desk):
    with pytest.raises(UsageError, match="needs a host"):
        hames.tool(name="stock", effect="read", offline="wait")(lambda: 7)
    with pytest.raises(DefinitionError, match="needs a host"):
        await desk.open({"name": "local", "command": "true", "offline": "wait"})
