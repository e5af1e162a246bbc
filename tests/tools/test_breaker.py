import asyncio
import threading

import pytest

from hames.definitions.settings import ToolSettings
from hames.definitions.tools import Sla
from hames.tools.health import Sample, Status
from hames.tools.python import tool

SLA = Sla(p95_latency_ms=100, availability=0.99)
SETTINGS = ToolSettings()


def after_windows(*slow_calls_of_100):
    status = Status()
    for window, slow_calls in enumerate([*slow_calls_of_100, 0]):
        for call in range(100):
            status.add_call(Sample(1000 + window * 20, 500 if call < slow_calls else 10, True), SLA, SETTINGS)
    return status


def test_three_windows_in_a_row_over_the_p95_degrade_a_tool():
    assert "3 windows" in after_windows(6, 6, 6).degraded
    assert after_windows(5, 5, 5, 5).degraded is None
    assert after_windows(90, 90, 0, 90, 90).degraded is None


def test_only_calls_made_since_it_degraded_bring_a_tool_back():
    status = after_windows(50, 50, 50)
    for sample in [Sample(1000, 10, True)] * 5 + [Sample(2000, 10, True), Sample(2001, 500, True)] * 3:
        status.add_call(sample, SLA, SETTINGS)
    assert status.degraded
    for _ in range(2):
        status.add_call(Sample(2010, 10, True), SLA, SETTINGS)
    assert status.degraded is None


def test_the_reason_is_what_is_wrong_with_a_tool_now():
    status = after_windows(50, 50, 50)
    for _ in range(3):
        status.add_call(Sample(2000, 10, False), SLA, SETTINGS)
    assert status.degraded == "its last 3 calls failed"
    status.add_call(Sample(2010, 500, True), SLA, SETTINGS)
    assert status.degraded == "it took 500 ms, against a p95 of 100 ms"


def test_a_tool_is_failing_while_half_of_its_latest_calls_fail():
    def failing(outcomes):
        return Status(recent=[(1, each == "+") for each in outcomes]).failing(SETTINGS)

    assert failing("-" * 100) == "its last 100 calls failed"
    assert failing("+" * 80 + "-+" * 10) == "10 of its last 20 calls failed"
    assert [failing(each) for each in ("----", "-++" * 30, "-" * 98 + "++")] == [None] * 3


@pytest.fixture
def alerts(rig):
    raised = []
    with rig.store.notifications.listen("alert", raised.append):
        yield raised


def rates(site, **keys):
    keys = {"sla": {"availability": 0.99}, "fallback": {"value": "stale"}, **keys}
    return {"name": "rates", "endpoint": f"{site.url}/rates", "method": "GET", **keys}


@pytest.mark.parametrize("status", [404, 503])
async def test_a_route_moves_under_load_and_comes_back(desk, site, alerts, until, status):
    site.routes = {"/rates": "fresh", "/other": "fine"}
    other = {"name": "other", "endpoint": f"{site.url}/other", "method": "GET"}
    await desk.open(rates(site, concurrency=8), other, settings='tools = {trial_interval = "1h", window = "1h"}')

    async def wave():
        runs = await asyncio.gather(*(desk.call(name) for name in ["rates", "other"] * 40))
        assert {run["output"]["output"] for run in runs[1::2]} == {"fine"}
        return {(run["output"]["output"], run["output"]["degraded"]) for run in runs[::2]}

    assert await wave() == {("fresh", False)}
    site.routes["/rates"] = status
    assert await wave() | await wave() == {("stale", True)}
    assert len(site.at("/rates")) - 40 < SETTINGS.min_failures + 8  # only what was in flight when it tripped
    await until(lambda: alerts)
    assert (desk.gate.describe("rates").state, desk.gate.describe("other").state) == ("degraded", "healthy")

    sent = len(site.at("/rates"))
    desk.rig.clock.advance("61m")
    assert await wave() == {("stale", True)}
    assert len(site.at("/rates")) == sent + 1

    site.routes["/rates"] = "fresh"
    desk.rig.clock.advance("61m")
    assert [await desk.output("rates") for _ in range(2)] == ["fresh"] * 2
    assert await wave() == {("fresh", False)}
    await until(lambda: len(alerts) == 2)
    assert [(alert["name"], alert["subject"], alert["resolved"]) for alert in alerts] == [
        ("tool_degraded", "rates", False),
        ("tool_degraded", "rates", True),
    ]


async def test_short_lived_processes_share_one_breaker(desk, site):
    await desk.open(rates(site), settings='tools.trial_interval = "1h"')
    for _ in range(7):
        assert await desk.output("rates") == "stale"
        await desk.hub.close()
        desk.hub, desk.gate = await desk.another_process()
    assert len(site.received) == 5
    [row] = await desk.gate.report()
    assert (row["state"], row["calls"], row["availability"]) == ("degraded", 5, 0)


@pytest.mark.parametrize("sla", [None, {"p95_latency_ms": 60_000}])
async def test_a_dead_tool_is_not_healthy_though_no_availability_is_promised(desk, site, alerts, until, sla):
    await desk.open({key: value for key, value in rates(site, sla=sla).items() if value})
    assert [await desk.output("rates") for _ in range(7)] == ["stale"] * 7
    [row] = await desk.gate.report()
    assert (row["state"], row["reason"], len(site.received)) == ("degraded", "its last 7 calls failed", 7)
    desk.hub.health.share()
    await until(lambda: alerts)
    site.routes["/rates"] = "fresh"
    assert [await desk.output("rates") for _ in range(2)] == ["fresh"] * 2
    assert desk.gate.describe("rates").state == "healthy"


async def test_a_callers_mistakes_do_not_degrade_a_tool(desk, site):
    site.routes["/rates"] = 422
    await desk.open(rates(site))
    for _ in range(8):
        await desk.call("rates")
    assert desk.gate.describe("rates").state == "healthy"


async def test_a_hung_tool_fills_only_its_own_cap_and_then_sheds_its_queue(desk, site, until):
    site.routes = {"/hung": site.hang, "/other": "fine"}
    tools = [{"name": name, "endpoint": f"{site.url}/{name}", "method": "GET"} for name in ("hung", "other")]
    await desk.open(tools[0] | {"concurrency": 5, "timeout": 600, "retries": 0}, tools[1])
    stuck = asyncio.gather(*(desk.error("hung") for _ in range(30)))
    await until(lambda: len(site.at("/hung")) == 5 and desk.hub.capacity(desk.gate.find("hung")).slots.waiting == 25)
    assert await desk.output("other") == "fine"
    assert len(site.at("/hung")) == 5

    desk.rig.clock.advance(600)
    assert sorted(error["code"] for error in await stuck) == ["timeout"] * 5 + ["tool_busy"] * 25


async def test_threads_that_outlive_their_timeout_still_count(desk, until):
    started, release = [], threading.Event()

    @tool(effect="read", concurrency=1, timeout=600, retries=0)
    def stuck():
        started.append(True)
        release.wait()

    await desk.open(stuck)
    try:
        first = asyncio.create_task(desk.error("stuck"))
        await until(lambda: started)
        desk.rig.clock.advance(600)
        assert ((await first)["code"], (await desk.error("stuck"))["code"]) == ("timeout", "tool_busy")
    finally:
        release.set()


async def test_five_failed_health_checks_take_a_tool_down_until_it_is_well(desk, site, alerts, until):
    site.routes = {"/rates": "fresh", "/health": {"status": "starting"}}
    check = {"endpoint": "/health", "body_regex": '"ok"', "interval": "1h", "timeout_ms": 60_000}
    await desk.open(rates(site, health_check=check, headers={"X-Key": "k"}))
    _, second_gate = await desk.another_process()
    monitor = desk.hub.health.monitor(desk.gate.find("rates"))

    async def tools():
        return desk.gate.tools, desk.gate.secrets

    for failures in range(5):
        assert desk.gate.describe("rates").state == "healthy"
        await asyncio.gather(desk.gate.check_health(), second_gate.check_health())
        assert len(site.at("/health")) == failures + 1
        desk.rig.clock.advance("1h")
        await desk.gate.refresh()
    assert (desk.gate.describe("rates").state, await desk.output("rates")) == ("down", "stale")
    assert site.received[0].headers["X-Key"] == "k"

    site.routes["/health"] = {"status": "ok"}
    watching = asyncio.create_task(desk.hub.health.watch(tools))
    await until(lambda: not monitor.status.down)
    desk.rig.clock.advance("1h")
    await until(lambda: len(site.at("/health")) == 7)
    watching.cancel()
    assert await desk.output("rates") == "fresh"
    assert [(alert["name"], alert["resolved"]) for alert in alerts] == [("tool_down", False), ("tool_down", True)]
