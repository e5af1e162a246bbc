import re
from pathlib import Path

import pytest

import hames
from hames.runs.following import follow_until
from hames.runs.service import RunService
from hames.runtime.engine import Engine
from hames.store.tables.journals import count_failed_steps
from support import desk

CONSOLE = Path(hames.__file__).with_name("console")


async def test_every_file_is_served_with_no_key_under_the_policy(server):
    anyone = await server.client_with(None)
    files = [f"/console/{file.relative_to(CONSOLE).as_posix()}" for file in CONSOLE.rglob("*.*")]
    for path in ["/", *files]:
        response = await anyone.get(path)
        assert response.status_code == 200, path
        assert "default-src 'none'" in response.headers["content-security-policy"]
        assert "unsafe" not in response.headers["content-security-policy"]
    script = await anyone.get("/console/app.js")
    assert script.headers["content-type"].startswith("text/javascript")
    assert (await anyone.get("/console/app.js", headers={"If-None-Match": script.headers["etag"]})).status_code == 304


@pytest.mark.parametrize("path", ["gone.js", "lib", "%2e%2e/errors.py", "a%00.js"])
async def test_what_is_not_a_file_of_the_console_is_not_found(admin, path):
    assert (await admin.get(f"/console/{path}")).status_code == 404


def test_no_script_turns_text_into_markup_or_code():
    sinks = re.compile(r"innerHTML|outerHTML|insertAdjacentHTML|document\.write|DOMParser|\beval\(|new Function")
    assert [file.name for file in CONSOLE.rglob("*.js") if sinks.search(file.read_text("utf-8"))] == []


async def test_the_timeline_outlines_each_event_in_pages_and_holds_no_contents(admin):
    run = await admin.start("triage", {"complaint": "It is somehow wrong"})
    path = f"/v1/runs/{run['id']}"
    first = await admin.ok("GET", f"{path}/timeline", limit=3)
    rest = await admin.ok("GET", f"{path}/timeline", cursor=first["next"])
    outline, journal = first["items"] + rest["items"], (await admin.ok("GET", f"{path}/journal"))["items"]
    assert [(each["seq"], each["kind"]) for each in outline] == [(each["seq"], each["kind"]) for each in journal]
    assert rest["next"] is None
    assert (outline[-1]["code"], outline[-1]["origin"]) == ("invalid_output", "verdict:call")
    assert (
        sum(each.get("tokens", 0) for each in outline) == run["usage"]["input_tokens"] + run["usage"]["output_tokens"]
    )
    assert "somehow" not in str(outline)


async def test_stats_count_each_run_in_its_bucket(server, admin):
    runs = [await admin.start("triage", {"complaint": "It is cracked"})]
    server.project.clock.advance("2d")
    runs += [await admin.start("triage", {"complaint": text}) for text in ("It is cracked", "forbidden words")]
    await admin.start("returns")
    stats = await admin.ok("GET", "/v1/stats", step=86_400, buckets=5)
    total = stats["total"]
    assert (total["runs"], total["succeeded"], total["failed"], total["refusals"]) == (4, 2, 1, 1)
    assert total["success_rate"] == pytest.approx(2 / 3)
    assert total["input_tokens"] == sum(run["usage"]["input_tokens"] for run in runs) > 0
    assert total["usd"] == pytest.approx(sum(run["usage"]["usd"] for run in runs))
    assert 0 <= total["p50_s"] <= total["p95_s"]
    first, *later = [bucket["runs"] for bucket in stats["buckets"] if bucket["runs"]]
    assert (len(stats["buckets"]), first, sum(later)) == (5, 1, 3)
    assert {each["name"]: each["success_rate"] for each in stats["names"]}["returns"] is None
    assert (await admin.ok("GET", "/v1/stats", name="triage"))["total"]["runs"] == 2


async def test_stats_and_timelines_are_only_of_runs_that_the_caller_sees(server, admin):
    alice = await server.client("alice", "member")
    await alice.start("returns")
    await admin.start("triage", {"complaint": "forbidden words"}, id="his")
    callers = [alice, await server.client("rita", "reader"), await server.client(tenant="other")]
    totals = [(await caller.ok("GET", "/v1/stats"))["total"] for caller in callers]
    assert [(total["runs"], total["refusals"]) for total in totals] == [(1, 0), (2, 1), (0, 0)]
    assert [(await caller.get("/v1/runs/his/timeline")).status_code for caller in callers] == [404, 200, 404]


async def test_refusals_are_counted_on_every_store(project, model, store_url):
    desk.furnish(project, model.url)
    async with Engine(project.folder, store=store_url) as engine:
        runs = [
            await RunService(engine).start("triage", {"complaint": text})
            for text in ("forbidden words", "somehow wrong")
        ]
        for run in runs:
            await follow_until(engine, run, lambda run: run.status == "failed")
        counted = await count_failed_steps(engine.store.database, [run.uid for run in runs], "content_filter")
    assert counted == {runs[0].uid: 1}
