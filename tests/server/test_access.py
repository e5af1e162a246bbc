import asyncio
import re
from unittest.mock import AsyncMock

import pytest
from fastapi.routing import iter_route_contexts

from hames.server.app import create_app

SECRET = "alices-secret"
OPEN_PATHS = {"/v1/webhooks/find_order", "/healthz", "/openapi.json", "/metrics", "/"}
FOR_PAGES = """
    ag-ui ai-sdk ai-sdk/messages ai-sdk/stream chat/completions definitions files me models waits webhooks
    runs runs/cancel runs/files runs/retry runs/signals runs/waits threads threads/files threads/messages threads/search
"""


async def dump(server, where=None):
    """Every row of every table, or those of the runs that fit `where`."""
    await server.engine.telemetry.flush()
    read = server.engine.store.database.read
    if where:
        of_runs = f"WHERE run IN (SELECT uid FROM runs WHERE {where})"
        queries = [f"runs WHERE {where}", f"threads WHERE {where}", f"events {of_runs}", f"inbox {of_runs}"]
        queries.append("thread_uploads WHERE tenant = 'default'")
    else:
        # A virtual table has no root page, and keeps its data in plain tables.
        queries = [name for (name,) in await read("SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage")]
    return [await read(f"SELECT * FROM {query}") for query in queries]


@pytest.fixture
async def requests(server):
    """One request for each route of the app, aimed at what Alice has."""
    alice = await server.client("alice", "member")
    file = (await alice.post("/v1/files", content=SECRET)).json()
    await alice.start("helper", message=SECRET, thread="talk")
    run = await alice.start("helper", message=f"refund {SECRET}", thread="talk", id="hers")
    assert run["status"] == "waiting", run["error"]
    names = {"id": run["id"], "wait_id": run["waits"][0]["id"], "file": file["file"], "model": "helper"}
    names |= {"eval_id": "0" * 32, "thread": "talk", "path": "notes", "agent": "helper"}
    assert (await alice.request("PUT", "/v1/threads/talk/files/notes", content=SECRET)).status_code == 200
    arguments = {"name": "helper", "arguments": {"message": "What did I say?", "thread": "talk"}}
    asked, approval = "What did I say?", {"id": f"hers:{names['wait_id']}", "approved": True}
    approving = {"type": "tool-refund", "state": "approval-responded", "approval": approval}
    resuming = {"interruptId": approval["id"], "status": "resolved", "payload": approval}
    ag_ui = {"threadId": "talk", "runId": "r", "messages": []}
    message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": asked}]}
    a2a = [
        ("SendMessage", {"message": message | {"contextId": "talk"}}),
        ("SendStreamingMessage", {"message": message | {"taskId": "hers", "parts": [{"text": "approve"}]}}),
        *((method, {"id": "hers"}) for method in ("GetTask", "SubscribeToTask", "CancelTask")),
        ("ListTasks", {"contextId": "talk"}),
        ("ListTasks", {}),
    ]
    bodies = {
        "start_run": [{"name": "helper", "message": asked, "thread": "talk"}],
        "answer_wait": [{"approved": True}],
        "call_tool": [{"order": file}],
        "complete_chat": [{"model": "helper", "messages": [{"role": "user", "content": asked}]}],
        "speak_mcp": [{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": arguments}],
        "speak_a2a": [{"jsonrpc": "2.0", "id": 1, "method": method, "params": params} for method, params in a2a],
        "speak_ag_ui": [
            ag_ui,
            ag_ui | {"messages": [{"id": "m", "role": "user", "content": asked}]},
            ag_ui | {"resume": [resuming]},
        ],
        "speak_ai_sdk": [
            {"id": "talk", "messages": [{"role": role, "parts": [part]}]}
            for role, part in [
                ("user", {"type": "text", "text": asked}),
                ("user", {"type": "file", "url": file["file"]}),
                ("assistant", approving),
            ]
        ],
        "mint_key": [{"user": "someone", "roles": ["member"]}],
    }

    def aimed(path):
        path = path.replace("/a2a/{name}", "/a2a/helper")
        return re.sub(r"{(\w+)}", lambda match: names.get(match[1], "find_order"), path)

    found = [
        (method, aimed(route.path_format), route.name)
        for route in iter_route_contexts(create_app(server.node).routes)
        for method in (route.methods or {"GET"}) - {"HEAD"}
    ]
    assert len(found) > 20
    headers = {"Hames-Thread": "talk", "Accept": "application/json, text/event-stream", "A2A-Version": "1.0"}
    return [
        {"method": method, "url": path, "headers": headers, "json": None if method == "GET" else body}
        for method, path, name in found
        for body in bodies.get(name, [{}])
    ]


async def minted(server, user, role, tenant="default", **more):
    """A minted key, and the id of the key that minted it."""
    app = await server.client("app", "admin", tenant=tenant)
    return (await app.ok("POST", "/v1/keys", {"user": user, "roles": [role], **more}))["key"], app.key.split("_")[1]


@pytest.mark.parametrize(
    "who",
    [
        "no key",
        "a wrong key",
        "a revoked key",
        "no role",
        "a role that is gone",
        "an expired minted key",
        "a revoked key's minted key",
    ],
)
async def test_every_route_refuses_a_caller_with_no_rights_and_nothing_changes(server, requests, who):
    keys = server.engine.store.keys
    roles = {"a revoked key": ["admin"], "a role that is gone": ["gone"]}.get(who, [])
    key = await keys.create("default", "alice", roles)
    if who == "a revoked key":
        await keys.revoke((await keys.find(key)).id)
    if who == "an expired minted key":
        key, _ = await minted(server, "alice", "admin", expires_in=1)
        server.project.clock.advance(2)
    if who == "a revoked key's minted key":
        key, minter = await minted(server, "alice", "admin")
        await keys.revoke(minter)
    client = await server.client_with({"no key": None, "a wrong key": key[:-1]}.get(who, key))
    before = await dump(server)
    for request in requests:
        response = await client.request(**request)
        assert SECRET not in response.text, request
        if request["url"] not in OPEN_PATHS and not request["url"].startswith("/console/"):
            assert response.status_code == (403 if "role" in who else 401), request
            assert response.headers["content-type"] == "application/problem+json"
    assert await dump(server) == before


@pytest.mark.parametrize("who", ["another user", "another tenant", "an app's other user"])
async def test_every_route_hides_what_is_someone_elses_and_leaves_it_alone(server, requests, who):
    client = await {
        "another user": lambda: server.client("bob", "power"),
        "another tenant": lambda: server.client("alice", "admin", tenant="other"),
        "an app's other user": lambda: server.client("app", "admin", headers={"Hames-User": "bob"}),
    }[who]()
    hers = "username = 'alice' AND tenant = 'default'"
    before = await dump(server, hers)
    for request in requests:
        response = await client.request(**request)
        assert SECRET not in response.text, request
        if re.search(r"/hers\b|^/v1/files/", request["url"]):
            assert (response.status_code, response.json()["code"]) == (404, "not_found"), request
        else:
            assert '"hers"' not in response.text and response.status_code < 500, request
    assert await dump(server, hers) == before
    assert SECRET not in str([request.messages for request in server.project.models["default"].requests[2:]])


async def test_a_minted_key_reaches_only_a_pages_routes_and_only_its_users_own(server, requests):
    before = await dump(server, hers := "username = 'alice' AND tenant = 'default'")
    for user, tenant in (("bob", "default"), ("alice", "other")):
        page, reached = await server.client_with((await minted(server, user, "admin", tenant))[0]), set()
        for request in requests:
            response = await page.request(**request)
            assert SECRET not in response.text and '"hers"' not in response.text and response.status_code < 500, request
            if "a minted key reaches only" not in response.text and request["url"].startswith(("/v1", "/mcp", "/a2a")):
                reached.add(re.sub(r"/(hers|talk|helper|notes|find_order|[0-9a-f]{12,})\b", "", request["url"]))
        assert reached == {f"/v1/{path}" for path in FOR_PAGES.split()}
    assert await dump(server, hers) == before


async def test_reading_managing_and_approving_are_separate_rights(server):
    alice = await server.client("alice", "member")
    reader, manager, finance = [await server.client(role, role) for role in ("reader", "manager", "finance")]
    run = await alice.start("returns")
    path = f"/v1/runs/{run['id']}"
    assert [each["id"] for each in (await reader.ok("GET", "/v1/runs"))["items"]] == [run["id"]]
    for action in ("cancel", "retry", "signals/parcel"):
        assert (await reader.post(f"{path}/{action}", json="A17")).status_code == 403
    [wait] = (await manager.ok("POST", f"{path}/signals/parcel", "A17", wait=60))["waits"]
    for client in (alice, reader, manager):
        assert (await client.post(f"{path}/waits/{wait['id']}", json={"approved": True})).status_code == 403
        assert [each["may_answer"] for each in (await client.ok("GET", "/v1/waits"))["items"]] == [False]
    assert (await finance.post(f"{path}/waits/{wait['id']}", json={"resolution": "fail"})).status_code == 403
    done = await finance.ok("POST", f"{path}/waits/{wait['id']}", {"approved": True, "comment": "fine"}, wait=60)
    assert done["output"] == "refunded A17"
    journal = (await alice.ok("GET", f"{path}/journal"))["items"]
    authors = [(event["kind"], event["data"]["by"]) for event in journal if "by" in event["data"]]
    assert authors == [("run.started", "alice"), ("mail.signal", "manager"), ("mail.answer", "finance")]


async def test_an_approver_without_runs_read_answers_only_their_own_and_is_told_so(server):
    alice, bob = [await server.client(user, "power") for user in ("alice", "bob")]
    [wait] = (await alice.start("twice", id="hers"))["waits"]
    hidden, absent = [
        await bob.post(f"/v1/runs/{id}/waits/{wait['id']}", json={"approved": True}) for id in ("hers", "none")
    ]
    assert (hidden.status_code, "runs:read" in hidden.text) == (404, True)
    assert hidden.text.replace("hers", "none") == absent.text
    assert (await alice.post(f"/v1/runs/hers/waits/{wait['id']}", json={"approved": True})).status_code == 200


async def test_starting_and_calling_need_their_permissions(server):
    greeter = await server.client("gus", "greeter")
    assert [each["name"] for each in (await greeter.ok("GET", "/v1/definitions"))["items"]] == ["greet"]
    assert (await greeter.ok("GET", "/v1/tools"))["items"] == []
    for name in ("returns", "no_such_thing"):
        assert (await greeter.post("/v1/runs", json={"name": name})).status_code == 403
        assert (await greeter.get(f"/v1/definitions/{name}/graph")).status_code == 403
    member = await server.client("mel", "member")
    assert (await member.post("/v1/tools/find_order/call", json={"order": "A"})).status_code == 403


async def test_an_application_acts_for_its_users(server):
    app = await server.client("shop", "app", "member", "greeter")
    as_ann, as_ben = [await server.client_with(app.key, {"Hames-User": user}) for user in ("%E5%AE%89", "ben")]
    run = await as_ann.start("greet", {"who": "you"})
    assert run["user"] == "安"
    assert (await as_ben.get(f"/v1/runs/{run['id']}")).status_code == 404
    [started] = (await app.ok("GET", f"/v1/runs/{run['id']}/journal", limit=1))["items"]
    assert (started["data"]["by"], started["data"]["via"]) == ("安", "shop")

    assert (await as_ben.get("/v1/me", headers={"Hames-Roles": "greeter"})).json()["permissions"] == ["run:greet"]
    assert (await as_ben.get("/v1/me", headers={"Hames-Roles": "admin"})).status_code == 403
    member = await server.client("mel", "member")
    assert (await member.get("/v1/me", headers={"Hames-User": "ben"})).status_code == 403


async def test_the_record_names_the_application_behind_all_that_its_users_do(server, admin):
    ann = await server.client("shop", "app", "power", headers={"Hames-User": "ann"})
    path = f"/v1/runs/{(await ann.start('returns'))['id']}"
    await ann.ok("POST", f"{path}/cancel", wait=60)
    await ann.ok("POST", f"{path}/retry", wait=60)
    [wait] = (await ann.ok("POST", f"{path}/signals/parcel", "A17", wait=60))["waits"]
    await ann.ok("POST", f"{path}/waits/{wait['id']}", {"approved": True}, wait=60)
    journal = (await ann.ok("GET", f"{path}/journal"))["items"]
    authors = {
        event["kind"]: (event["data"]["by"], event["data"].get("via")) for event in journal if "by" in event["data"]
    }
    kinds = ("run.started", "mail.cancel", "mail.retry", "mail.signal", "mail.answer")
    assert authors == dict.fromkeys(kinds, ("ann", "shop"))

    for client, author in ((ann, ("ann", "shop")), (admin, ("admin", None))):
        forked = await client.ok("POST", f"{path}/fork", {"at": "pay"}, wait=60)
        [started] = (await ann.ok("GET", f"/v1/runs/{forked['id']}/journal", limit=1))["items"]
        assert (started["data"]["fork"]["by"], started["data"]["fork"].get("via")) == author


@pytest.mark.parametrize("bad", [{"params": {}}, {"name": "gret"}, {"message": "hi"}, {"id": "taken"}])
async def test_a_refused_start_claims_no_thread(server, bad):
    alice, bob = [await server.client(user, "member") for user in ("alice", "bob")]
    await alice.start("returns", id="taken")
    start = {"name": "greet", "params": {"who": "you"}, "thread": "new"}
    assert (await alice.post("/v1/runs", json=start | bad)).is_client_error
    assert [(await client.post("/v1/runs", json=start)).status_code for client in (bob, alice)] == [200, 404]


async def test_a_thread_that_is_taken_while_a_start_is_checked_stays_with_its_taker(server, monkeypatch):
    alice, bob = [await server.client(user, "member") for user in ("alice", "bob")]
    await alice.start("helper", message="hi", thread="new")
    monkeypatch.setattr(server.engine.store.owners, "of_thread", AsyncMock(return_value=None))
    assert (await bob.post("/v1/runs", json={"name": "helper", "message": "hi", "thread": "new"})).status_code == 404
    assert (await alice.start("helper", message="again", thread="new"))["status"] == "succeeded"


async def test_two_users_who_reach_a_new_thread_at_once_do_not_share_it(server):
    clients = [await server.client(user, "member") for user in ("alice", "bob")]
    start = {"name": "helper", "message": "hi", "thread": "new"}
    responses = await asyncio.gather(*(client.post("/v1/runs", json=start) for client in clients))
    assert sorted(response.status_code for response in responses) == [200, 404]


async def test_nobody_can_hand_a_run_a_file_that_is_not_theirs(server):
    alice, bob = [await server.client(user, "member") for user in ("alice", "bob")]
    file = (await alice.post("/v1/files", content=SECRET)).json()
    assert (await alice.start("greet", {"who": [file]}))["status"] == "succeeded"
    assert (await bob.post("/v1/runs", json={"name": "greet", "params": {"who": [file]}})).status_code == 404
    run = await bob.start("returns")
    assert (await bob.post(f"/v1/runs/{run['id']}/signals/other", json={"a": file})).status_code == 404


@pytest.mark.parametrize(("replaced", "status"), [(False, "failed"), (True, "waiting")])
async def test_a_run_loses_its_permissions_with_its_starters_last_key(server, admin, replaced, status):
    alice, keys = await server.client("alice", "member"), server.engine.store.keys
    run = await alice.start("returns")
    await keys.revoke((await keys.find(alice.key)).id)
    if replaced:
        await server.client("alice", "member")
    assert (await admin.ok("POST", f"/v1/runs/{run['id']}/signals/parcel", "A17", wait=60))["status"] == status


async def test_a_retry_has_no_more_permissions_than_its_caller(server, admin):
    manager = await server.client("manager", "manager")
    path = f"/v1/runs/{(await admin.start('returns'))['id']}"
    assert (await manager.ok("POST", f"{path}/cancel", wait=60))["error"]["message"] == "cancelled by manager"
    await manager.ok("POST", f"{path}/retry", wait=60)
    failed = await manager.ok("POST", f"{path}/signals/parcel", "A17", wait=60)
    assert "orders:refund" in failed["error"]["message"]
