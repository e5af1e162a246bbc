import asyncio
import json
import socket

import pytest

import hames
from hames.server import watch
from support.server import Served


async def until(events, kind):
    seen = []
    async for event in events:
        seen.append(event)
        if event["event"] == kind:
            break
    return seen


async def test_a_browser_that_drops_its_stream_before_an_approval_gets_each_missed_event_once(admin):
    run = await admin.start("returns")
    async with admin.events(run) as events:
        before = await until(events, "run.parked")
    [wait] = (await admin.ok("POST", f"/v1/runs/{run['id']}/signals/parcel", "A17", wait=60))["waits"]
    async with admin.events(run, after=before[-1]["id"]) as events:
        missed = await until(events, "run.parked")
        await admin.ok("POST", f"/v1/runs/{run['id']}/waits/{wait['id']}", {"approved": True})
        rest = [event async for event in events]
    journal = (await admin.ok("GET", f"/v1/runs/{run['id']}/journal"))["items"]
    assert [event["data"] for event in before + missed + rest] == journal
    assert (rest[-1]["event"], rest[-1]["data"]["data"]["output"]) == ("run.ended", "refunded A17")
    async with admin.events(run, after=rest[-1]["id"]) as events:
        assert [event async for event in events] == []


async def test_the_journal_comes_in_pages_with_its_large_values(admin):
    run = await admin.start("greet", {"who": "x" * 10_000})
    pages = [await admin.ok("GET", f"/v1/runs/{run['id']}/journal", limit=2)]
    while pages[-1]["next"]:
        pages.append(await admin.ok("GET", f"/v1/runs/{run['id']}/journal", limit=2, cursor=pages[-1]["next"]))
    events = [event for page in pages for event in page["items"]]
    assert [event["seq"] for event in events] == list(range(len(events)))
    assert events[-1]["data"]["output"] == run["output"]


async def test_a_page_of_the_journal_ends_with_the_event_that_fills_it(admin, monkeypatch):
    run = await admin.start("greet", {"who": "x" * 10_000})
    path = f"/v1/runs/{run['id']}/journal"
    whole = (await admin.ok("GET", path))["items"]
    monkeypatch.setattr("hames.server.routes.events.PAGE_BYTES", 5000)
    pages = [await admin.ok("GET", path)]
    while pages[-1]["next"]:
        pages.append(await admin.ok("GET", path, cursor=pages[-1]["next"]))
    assert len(pages) > 2 and all(len(str(page["items"][:-1])) < 5000 for page in pages)
    assert [event for page in pages for event in page["items"]] == whole
    async with admin.events(run) as events:
        assert [event["data"] async for event in events] == whole


async def test_each_event_is_encoded_once(admin, monkeypatch):
    run = await admin.start("greet", {"who": "you"})
    encoded, dumps = [], json.dumps
    monkeypatch.setattr(json, "dumps", lambda *args, **options: encoded.append(dumps(*args, **options)) or encoded[-1])
    await admin.ok("GET", f"/v1/runs/{run['id']}/journal")
    async with admin.events(run) as events:
        await until(events, "run.ended")
    assert "".join(encoded).count('"kind":"run.ended"') == 2


async def test_a_client_that_never_reads_holds_up_neither_the_run_nor_the_shutdown(shop):
    @hames.workflow
    async def chatty(ctx):
        await ctx.wait("go")
        for number in range(20):
            await ctx.step("say", lambda number: f"{number}" * 500_000, number, effect="read")

    shop.objects.append(chatty)
    with socket.socket() as deaf:
        async with Served(shop) as server:
            admin = await server.client()
            run = await admin.start("chatty")
            deaf.connect(("127.0.0.1", admin.base_url.port))
            request = (
                f"GET /v1/runs/{run['id']}/events HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer {admin.key}\r\n\r\n"
            )
            deaf.sendall(request.encode())
            assert (await admin.ok("POST", f"/v1/runs/{run['id']}/signals/go", wait=60))["status"] == "succeeded"
        assert deaf.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize("limits", ["max_streams_per_tenant = 1"])
async def test_streams_are_counted_and_a_client_that_goes_frees_its_own(server, admin):
    run = await admin.start("returns")
    async with admin.events(run):
        refused = await admin.post("/v1/runs?wait=5", json={"name": "returns"})
        assert (refused.status_code, refused.json()["code"]) == (429, "too_many_streams")
        assert len((await admin.ok("GET", "/v1/runs"))["items"]) == 1
    while (await admin.get(f"/v1/runs/{run['id']}?wait=5")).status_code == 429:
        await asyncio.sleep(0)


async def test_a_stream_ends_when_its_key_is_revoked(server, admin, monkeypatch):
    monkeypatch.setattr(watch, "QUIET_S", 0)
    run, keys = await admin.start("returns"), server.engine.store.keys
    async with admin.events(run) as events:
        await until(events, "run.parked")
        await keys.revoke((await keys.find(admin.key)).id)
        assert [event async for event in events] == []
