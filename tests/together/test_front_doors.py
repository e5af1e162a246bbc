"""`priority` and `start_at` over HTTP, and a tree of runs with limits under Temporal."""

import asyncio
import secrets
from datetime import UTC, datetime, timedelta

import pytest

import hames
from support.server import Served


@hames.workflow(concurrency=1)
async def checkout(ctx, depth: int = 0):
    async with ctx.saga() as saga:
        await saga.do(ctx.tool("charge"), undo=lambda paid: ctx.tool("refund"))
        if depth:
            await (await ctx.start("checkout", {"depth": depth - 1})).result()
        await ctx.tool("ship")


async def test_a_client_and_the_routes_take_a_priority_and_a_start_time(project, shop):
    project.objects.append(checkout)
    later = datetime.now(UTC).replace(microsecond=0) + timedelta(days=1)
    async with Served(project) as server:
        http = await server.client()
        client = hames.Client(server.url, http.key)
        handles = [
            await client.start("checkout", priority=7, start_at=later),
            await client.start(shop.tools[0].with_args(), priority=7, start_at=later.isoformat()),
        ]
        for run in [await handle.show() for handle in handles]:
            assert (run["status"], run["priority"], run["waits"][0]["id"]) == ("queued", 7, "start_at")
            assert datetime.fromisoformat(run["waits"][0]["until"]) == later
        for mistake in ({"priority": 5000}, {"start_at": "soon"}, {"start_at": "9999-01-01T00:00:00Z"}):
            assert (await http.post("/v1/runs", json={"name": "checkout", **mistake})).status_code in (400, 422)
        project.clock.advance("1d")
        await asyncio.gather(*(handle.result() for handle in handles))
    assert sorted(shop.ledger) == ["charge", "reserve", "ship"]


async def test_a_failed_undo_is_in_the_inbox_and_is_answered_there(project, shop):
    project.objects.append(checkout)
    shop.refuse("ship")
    shop.refuse("refund")
    async with Served(project) as server:
        http = await server.client()
        run = await http.start("checkout", {"depth": 1})
        [wait] = (await http.ok("GET", "/v1/waits"))["items"]
        assert (wait["kind"], run["waits"][0]["blocked_by"]) == ("undo_failed", run["children"][0]["id"])
        await (await hames.Client(server.url, http.key).find(run["children"][0]["id"])).resolve("retry")
        assert (await http.settle(run))["status"] == "failed"
    assert shop.ledger == ["charge", "charge", "refund", "refund"]


@pytest.mark.heavy
async def test_temporal_places_children_and_runs_that_waited_for_a_slot(project, shop, temporal):
    fleet = f'[temporal]\naddress = "{temporal.address}"\ntask_queue = "{secrets.token_hex(4)}"\n'
    project.write({"hames.toml": (project.folder / "hames.toml").read_text() + fleet})
    shop.refuse("ship")
    async with hames.Runtime(project.folder, include=[*shop.tools, checkout], worker=True) as runtime:
        runs = [runtime.run("checkout", {"depth": 1}, start_at=timedelta(seconds=delay)) for delay in (0, 0, 1)]
        endings = await asyncio.gather(*runs, return_exceptions=True)
    assert sum(isinstance(each, hames.RunError) for each in endings) == 1
    assert sorted(shop.ledger) == ["charge"] * 6 + ["refund"] * 2 + ["ship"] * 4
