import asyncio
import json
import sys
import threading
import zlib
from subprocess import PIPE
from types import SimpleNamespace
from urllib.parse import quote

import pytest

import hames
from hames.errors import OutcomeUnknown
from support.server import Served


def problem(response):
    assert response.headers["content-type"] == "application/problem+json"
    return response.status_code, response.json()["code"]


async def test_a_run_starts_once_for_its_id(admin):
    run = await admin.start("greet", {"who": "世界"}, id="a/b %2F?")
    assert (run["status"], run["output"], run["tasks"]) == ("succeeded", "Hello 世界", {"text": "succeeded"})
    assert await admin.start("greet", {"who": "世界"}, id=run["id"]) == run
    assert await admin.ok("GET", f"/v1/runs/{quote(run['id'], safe='')}") == run
    other = await admin.post("/v1/runs", json={"name": "greet", "params": {"who": "else"}, "id": run["id"]})
    assert problem(other) == (409, "conflict")


@pytest.mark.parametrize(
    ("body", "status", "code", "cause"),
    [
        ('{"name": "gret"}', 404, "not_found", "greet"),
        ('{"name": "greet"}', 400, "bad_params", "who"),
        ('{"name": "greet", "param": {}}', 400, "bad_request", "param"),
        ('{"name": "greet", "params": {"who": NaN}}', 400, "bad_params", "nan"),
        ('{"name": "greet", "id": "schedule:greet:1"}', 400, "bad_request", "scheduled"),
        ('{"name": "greet", "thread": "\\u0000"}', 400, "bad_request", "thread"),
        ('{"name": "\\ud800"}', 400, "bad_request", "name"),
        ('{"name": ', 400, "bad_request", "not JSON: Expecting value (char 9)"),
        pytest.param("[" * 100_000, 400, "bad_request", "body", id="deep"),
    ],
)
async def test_a_bad_start_names_its_cause_and_stores_nothing(admin, body, status, code, cause):
    response = await admin.post("/v1/runs", content=body)
    assert problem(response) == (status, code)
    assert cause in response.json()["detail"]
    assert (await admin.ok("GET", "/v1/runs"))["items"] == []


async def test_awkward_text_comes_back_whole_however_the_body_is_labelled(admin):
    text = "\x00\ud800 \r\n\u2028 世界"
    body = b"\xef\xbb\xbf" + json.dumps({"name": "greet", "params": {"who": text}}).encode()
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    assert (await admin.post("/v1/runs?wait=60", content=body, headers=headers)).json()["output"] == f"Hello {text}"


async def test_runs_are_filtered_and_paged(admin):
    greeted = [(await admin.start("greet", {"who": number}))["id"] for number in range(5)]
    waiting = await admin.start("returns")
    pages = [await admin.ok("GET", "/v1/runs", name="greet", limit=2)]
    while pages[-1]["next"]:
        pages.append(await admin.ok("GET", "/v1/runs", name="greet", limit=2, cursor=pages[-1]["next"]))
    assert [run["id"] for page in pages for run in page["items"]] == greeted[::-1]
    assert (await admin.ok("GET", "/v1/runs", status=["waiting", "blocked"]))["items"] == [waiting]
    assert (await admin.ok("GET", "/v1/runs", until="2020-01-01"))["items"] == []
    assert problem(await admin.get("/v1/runs?status=asleep")) == (400, "bad_request")
    assert problem(await admin.delete("/v1/runs")) == (405, "method_not_allowed")


async def test_waiting_sits_through_timers_and_gives_up_at_its_limit(shop, server, admin):
    shop.write({"workflows/nap.yaml": "{dag: {name: nap}, tasks: [{name: z, type: sleep, duration: 3d}]}"})
    await server.node.reloader.check()
    run = await admin.start("nap", wait=0)
    await shop.settle(run)
    assert (await admin.ok("GET", f"/v1/runs/{run['id']}", wait=0.01))["waits"][0]["kind"] == "timer"
    assert (await admin.ok("GET", "/v1/waits"))["items"] == []
    waiting = asyncio.create_task(admin.settle(run))
    shop.clock.advance("3d")
    assert (await waiting)["status"] == "succeeded"


async def test_a_signal_is_checked_against_its_schema(admin):
    path = f"/v1/runs/{(await admin.start('returns'))['id']}/signals/parcel"
    assert problem(await admin.post(path, json=17)) == (400, "bad_signal")
    assert (await admin.ok("POST", path, "A17", wait=60))["waits"][0]["args"] == {"order": "A17"}


async def test_answers_in_reverse_order_each_reach_their_own_wait(admin):
    run = await admin.start("both")
    waits = {wait["args"]["order"]: wait for wait in (await admin.ok("GET", "/v1/waits", kind="approval"))["items"]}
    await admin.ok("POST", f"/v1/runs/{run['id']}/waits/{waits['B']['id']}", {"approved": True}, wait=60)
    done = await admin.ok("POST", f"/v1/runs/{run['id']}/waits/{waits['A']['id']}", {"approved": False}, wait=60)
    assert (done["output"]["second"], done["tasks"]["second"]) == ("refunded B", "succeeded")
    assert done["tasks"]["first"] != "succeeded"


async def test_a_late_copy_of_the_first_approval_is_refused_during_the_second(admin):
    run = await admin.start("twice")
    first = f"/v1/runs/{run['id']}/waits/{run['waits'][0]['id']}"
    second = await admin.ok("POST", first, {"approved": True}, wait=60)
    assert problem(await admin.post(first, json={"approved": True})) == (409, "conflict")
    assert (await admin.settle(run))["waits"] == second["waits"]
    assert second["waits"][0]["args"] == {"order": "B"}


async def test_an_effect_in_doubt_stays_in_the_inbox_until_it_is_resolved(shop):
    @hames.workflow
    async def pay(ctx):
        def charge():
            raise OutcomeUnknown("the line dropped")

        return await ctx.step("charge", charge, effect="once")

    shop.objects.append(pay)
    async with Served(shop) as server:
        admin = await server.client()
        run = await admin.start("pay")
        assert (await admin.ok("POST", f"/v1/runs/{run['id']}/cancel", wait=60))["status"] == "cancelled"
        [wait] = (await admin.ok("GET", "/v1/waits"))["items"]
        assert (wait["kind"], wait["run"], wait["may_answer"]) == ("in_doubt", run["id"], True)
        await admin.ok("POST", f"/v1/runs/{run['id']}/waits/{wait['id']}", {"resolution": "done", "output": 7}, wait=60)
        assert (await admin.ok("GET", "/v1/waits"))["items"] == []
        assert (await admin.ok("POST", f"/v1/runs/{run['id']}/retry", wait=60))["output"] == 7


async def test_a_tool_is_called_as_a_run(admin):
    for body in ({"order": "A17"}, {"args": {"order": "A17"}}):
        run = await admin.ok("POST", "/v1/tools/find_order/call", body)
        assert (run["kind"], run["output"]) == ("tool", {"order": "A17", "state": "shipped"})
    assert problem(await admin.post("/v1/tools/find_order/call", json={"order": 17})) == (400, "bad_arguments")
    assert problem(await admin.post("/v1/tools/find/call", json={})) == (404, "unknown_tool")
    assert (await admin.ok("POST", "/v1/tools/refund/call", {"order": "A17"}))["waits"][0]["kind"] == "approval"
    assert [tool["name"] for tool in (await admin.ok("GET", "/v1/tools"))["items"]] == ["find_order", "refund"]


@pytest.mark.parametrize(
    ("args", "cause"), [({"id": "..", "order": 1}, "part of the URL"), ({"id": "7"}, "args.order")]
)
async def test_arguments_that_only_the_call_can_refuse_are_a_400_too(shop, server, admin, args, cause):
    shop.write({"tools/t.yaml": "{name: t, endpoint: 'http://127.0.0.1:1/{id}', key: '{{ args.order }}'}"})
    await server.node.reloader.check()
    response = await admin.post("/v1/tools/t/call", json=args)
    assert problem(response) == (400, "bad_arguments")
    assert cause in response.json()["detail"]


async def test_bad_params_and_arguments_are_listed_by_field(admin):
    start = await admin.post("/v1/runs", json={"name": "greet"})
    call = await admin.post("/v1/tools/find_order/call", json={"order": 17})
    assert [[each["field"] for each in reply.json()["violations"]] for reply in (start, call)] == [["who"], ["order"]]


async def test_a_file_comes_back_as_an_inert_download(admin):
    page = b"<script>alert(1)</script>\xff"
    file = (await admin.post("/v1/files", files={"file": ("报告.html", page, "text/html")})).json()
    assert file == {"file": file["file"], "name": "报告.html", "content_type": "text/html", "size": len(page)}
    assert (
        await admin.post("/v1/files?name=报告.html", content=page, headers={"Content-Type": "text/html"})
    ).json() == file
    response = await admin.get(f"/v1/files/{file['file']}", params={"name": 'a";b'})
    assert response.content == page
    assert response.headers["content-disposition"] == "attachment; filename*=UTF-8''a%22%3Bb"
    assert "sandbox" in response.headers["content-security-policy"]


async def test_only_large_values_leave_the_loop_to_be_compressed_and_read(server, admin, monkeypatch):
    on_loop = []

    def spy(function):
        def spying(data, *level):
            result = function(data, *level)
            on_loop.append(threading.current_thread() is threading.main_thread())
            return result

        return spying

    spies = SimpleNamespace(compress=spy(zlib.compress), decompress=spy(zlib.decompress))
    await admin.start("returns")  # stores the definitions
    monkeypatch.setattr("hames.store.tables.blobs.zlib", spies)
    for size, expected in ((3000, True), (1_000_000, False)):
        on_loop.clear()
        file = (await admin.post("/v1/files", content=b"a" * size)).json()
        assert (await admin.get(f"/v1/files/{file['file']}")).content == b"a" * size
        await admin.start("returns", {"note": "b" * size})
        assert set(on_loop) == {expected}


async def test_a_run_keeps_the_graph_that_it_started_with(shop, server, admin):
    run = await admin.start("returns")
    before = await admin.ok("GET", "/v1/definitions/returns/graph")
    shop.write({"workflows/returns.yaml": "{dag: {name: returns}, tasks: [{name: only, type: value, value: 1}]}"})
    await server.node.reloader.check()
    assert await admin.ok("GET", f"/v1/runs/{run['id']}/graph") == before
    assert "only" in str(await admin.ok("GET", "/v1/definitions/returns/graph"))
    assert (await admin.ok("POST", f"/v1/runs/{run['id']}/signals/parcel", "A", wait=60))["tasks"]["pay"] == "waiting"


async def test_a_broken_definition_is_reported_while_the_last_good_one_stays(shop, server, admin):
    good, alerts = (shop.folder / "workflows/greet.yaml").read_text(), []
    with server.engine.store.notifications.listen("alert", alerts.append):
        shop.write({"workflows/greet.yaml": good.replace("type: value", "type: valeu")})
        await server.node.reloader.check()
        assert (await admin.start("greet", {"who": "you"}))["output"] == "Hello you"
        assert (await admin.ok("GET", "/healthz"))["definitions"] == "broken"
        assert "greet.yaml" in (await admin.ok("GET", "/v1/definitions"))["problems"][0]
        shop.write({"workflows/greet.yaml": good.replace("Hello", "Hi")})
        await server.node.reloader.check()
    assert (await admin.start("greet", {"who": "you"}))["output"] == "Hi you"
    assert [alert["resolved"] for alert in alerts] == [False, True]


@pytest.mark.parametrize("limits", ["max_body_bytes = 100\nmax_upload_bytes = 1000"])
async def test_bodies_past_their_limits_are_refused(admin):
    async def chunked(size):
        yield b" " * size

    for path, limit in (("/v1/runs", 100), ("/mcp", 100), ("/v1/files", 1000)):
        for content in (b" " * (limit + 1), chunked(limit + 1)):
            response = await admin.post(path, content=content)
            assert problem(response) == (413, "too_large")
            assert f"{limit:,} bytes" in response.json()["detail"]
    assert (await admin.post("/v1/files", content=b" " * 1000)).json()["size"] == 1000


@pytest.mark.parametrize("limits", ["max_runs_per_tenant = 1\nmax_queued_per_tenant = 3"])
async def test_a_full_queue_says_when_to_come_back_and_holds_up_no_other_tenant(shop, server, admin):
    let_go = asyncio.Event()

    async def slow(request):
        await let_go.wait()
        return "at last"

    shop.reply = slow
    starts = [{"name": "helper", "message": "hi", "id": f"run{number}"} for number in range(20)]
    responses = [await admin.post("/v1/runs", json=starts[0])]
    responses += await asyncio.gather(*(admin.post("/v1/runs", json=start) for start in starts[1:]))
    accepted = [response.json() for response in responses if response.status_code == 200]
    refused = [response for response in responses if response.status_code != 200]
    assert 1 < len(accepted) <= 4
    assert {(*problem(response), response.headers["retry-after"]) for response in refused} == {(429, "queue_full", "1")}
    assert (await admin.post("/v1/runs", json=starts[0])).status_code == 200
    assert (await (await server.client(tenant="other")).start("greet", {"who": "you"}))["status"] == "succeeded"
    let_go.set()
    assert {(await admin.settle(run))["status"] for run in accepted} == {"succeeded"}


async def test_no_run_fails_while_another_process_holds_the_stores_lock(shop, server, admin, caplog, monkeypatch):
    monkeypatch.setattr("hames.store.drivers.sqlite.LOCK_WAIT_S", 0.005)
    parked = await admin.start("returns")
    hold = "import apsw; db = apsw.Connection('.hames/hames.db'); db.set_busy_timeout(60_000); "
    hold += "db.execute('BEGIN IMMEDIATE'); print(flush=True); input()"
    holder = await asyncio.create_subprocess_exec(sys.executable, "-c", hold, cwd=shop.folder, stdin=PIPE, stdout=PIPE)
    await holder.stdout.readline()
    signal = admin.ok("POST", f"/v1/runs/{parked['id']}/signals/parcel", "A17", wait=60)
    writes = asyncio.gather(signal, *(admin.start("greet", {"who": number}) for number in range(5)))
    while "until the store is back" not in caplog.text:
        assert await admin.ok("GET", f"/v1/runs/{parked['id']}") == parked
    await holder.communicate(b"\n")
    assert [run["status"] for run in await writes] == ["waiting"] + ["succeeded"] * 5
