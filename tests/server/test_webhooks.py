"""Webhooks in. Standard deliveries are signed by the reference library, and the others as their vendors document."""

import asyncio
import hashlib
import hmac
import json
from datetime import UTC, datetime
from urllib.parse import urlencode

import pytest
from standardwebhooks import Webhook

from hames.errors import DefinitionError
from support.server import Served

SECRET = "whsec_c2lnbmluZy1rZXktZm9yLXRlc3Rz"
SCHEMES = ["standard", "github", "stripe"]
ORDER = json.dumps({"id": "evt_1", "type": "paid", "order": "订单 {{ 1 + 1 }}"}, ensure_ascii=False, indent=3).encode()


def workflow(name, webhook, task="{name: got, type: value, value: '{{ params.order }}'}"):
    return f"""
        dag:
          name: {name}
          params: {{type: object, required: [order], properties: {{order: {{}}}}}}
          output: "{{{{ got }}}}"
          webhook: {{secret: "${{HOOK_SECRET}}", {webhook}}}
        tasks: [{task}]
    """


def signed(scheme, body, now, id="evt_1", secret=SECRET):
    if scheme == "standard":
        signature = Webhook(secret).sign(id, datetime.fromtimestamp(now, UTC), body.decode())
        return {"webhook-id": id, "webhook-timestamp": str(int(now)), "webhook-signature": f"v1,b2xk {signature}"}
    prefix = f"{int(now)}.".encode() if scheme == "stripe" else b""
    digest = hmac.new(secret.encode(), prefix + body, hashlib.sha256).hexdigest()
    if scheme == "stripe":
        return {"Stripe-Signature": f"t={int(now)},v1=00,v1={digest},v0=00"}
    return {"X-Hub-Signature-256": f"sha256={digest}", "X-GitHub-Delivery": id, "X-GitHub-Event": "push"}


@pytest.fixture
async def server(shop, store_url, monkeypatch):
    monkeypatch.setenv("HAMES_STORE", store_url)
    shaped = "params: {order: '{{ body.order }}'}, when: \"{{ body.type == 'paid' }}\""
    shop.write({f"workflows/{each}.yaml": workflow(each, f"scheme: {each}, {shaped}") for each in SCHEMES})
    lookup = "{name: got, type: tool, tool: find_order, args: {order: A}}"
    shop.write({"workflows/narrow.yaml": workflow("narrow", "user: shop, roles: greeter", lookup)})
    shop.write({".env": f"HOOK_SECRET={SECRET}"})
    async with Served(shop) as served:
        served.sender = await served.client_with(None)
        yield served


async def deliver(server, scheme, body=ORDER, name=None, **signing):
    headers = signed(scheme, body, server.project.clock.now(), **signing)
    return await server.sender.post(f"/v1/webhooks/{name or scheme}", content=body, headers=headers)


async def stored(server):
    return (await server.engine.store.database.read("SELECT count(*) FROM runs"))[0][0]


@pytest.mark.parametrize("scheme", SCHEMES)
async def test_a_delivery_starts_a_run_and_redeliveries_give_that_run(server, admin, scheme):
    replies = await asyncio.gather(*(deliver(server, scheme) for _ in range(5)))
    server.project.clock.advance("1d")
    replies.append(await deliver(server, scheme, ORDER.replace(b"1 + 1", b"changed")))
    assert [reply.json() for reply in replies] == [{"id": f"webhook:{scheme}:evt_1"}] * 6
    run = await admin.settle(replies[0].json())
    assert (run["output"], run["user"], await stored(server)) == ("订单 {{ 1 + 1 }}", "webhook", 1)
    await deliver(server, scheme, ORDER.replace(b"evt_1", b"evt_2"), id="evt_2")
    assert await stored(server) == 2
    assert SECRET not in json.dumps([(await admin.get(f"/v1/definitions/{scheme}{x}")).text for x in ("", "/graph")])


@pytest.mark.parametrize("scheme", SCHEMES)
async def test_a_bad_delivery_is_refused_and_stores_nothing(server, admin, scheme):
    now = server.project.clock.now()
    good = signed(scheme, ORDER, now)
    bad = [({}, ORDER), (good, ORDER + b" "), (signed(scheme, ORDER, now, secret="whsec_b3RoZXI="), ORDER)]
    bad += [({name: "é,t=x".encode() for name in good}, ORDER), ({"Authorization": f"Bearer {admin.key}"}, ORDER)]
    bad += [(signed(scheme, ORDER, now + skew_s), ORDER) for skew_s in (-310, 310) if scheme != "github"]
    for headers, body in bad:
        reply = await server.sender.post(f"/v1/webhooks/{scheme}", content=body, headers=headers)
        assert (reply.status_code, reply.json()["code"]) == (401, "bad_signature")
    for body in (b"not JSON", b'{"type": "paid"}', b'{"type": "paid", "order": NaN}', b"[" * 100_000):
        assert (await deliver(server, scheme, body)).status_code == 400
    assert await stored(server) == 0


async def test_deliveries_that_are_not_meant_to_start_a_run_are_acknowledged(server):
    ping = signed("github", b"{}", 0) | {"X-GitHub-Event": "ping"}
    assert (await server.sender.post("/v1/webhooks/github", content=b"{}", headers=ping)).json() == {"id": None}
    assert (await deliver(server, "stripe", b'{"type": "opened"}')).json() == {"id": None}
    assert await stored(server) == 0


async def test_a_redelivery_of_a_debounced_start_changes_nothing(server, admin):
    debounced = workflow("calm", "scheme: standard").replace(
        "name: calm", "name: calm\n          debounce: {period: 1h}"
    )
    server.project.write({"workflows/calm.yaml": debounced})
    await server.engine.reload()
    replies = [await deliver(server, "standard", b'{"order": %d}' % n, name="calm", id=str(n)) for n in (1, 2, 1)]
    assert {reply.json()["id"] for reply in replies} == {"webhook:calm:1"}
    server.project.clock.advance("2h")
    assert (await admin.settle(replies[0].json()))["output"] == 2


async def test_the_forms_that_senders_use(server, admin):
    form = await deliver(server, "github", urlencode({"payload": ORDER}).encode())
    marked = await deliver(server, "standard", "\ufeff".encode() + ORDER, id="long" * 100)
    assert [(await admin.settle(each.json()))["output"] for each in (form, marked)] == ["订单 {{ 1 + 1 }}"] * 2


async def test_the_run_has_only_the_webhook_s_roles_and_no_one_else_s_files(server, admin):
    run = await admin.settle((await deliver(server, "standard", name="narrow")).json())
    assert (run["user"], run["error"]["code"]) == ("shop", "forbidden")
    file = (await admin.post("/v1/files", files={"file": ("a.txt", b"private")})).json()
    reply = await deliver(server, "standard", json.dumps({"order": file}).encode(), name="narrow", id="2")
    assert reply.status_code == 404


async def test_only_the_route_itself_needs_no_key(server, admin):
    for name in ("greet", "nothing", "standard@1", "..%2Fruns"):
        assert (await deliver(server, "standard", name=name)).status_code == 404
    others = [("GET", "/standard"), ("POST", ""), ("POST", "/"), ("POST", "/standard/x"), ("POST", "x/standard")]
    for method, rest in others:
        assert (await server.sender.request(method, f"/v1/webhooks{rest}")).json()["code"] == "unauthorized"
    squatter = await admin.post("/v1/runs", json={"name": "greet", "params": {"who": 1}, "id": "webhook:stripe:evt_1"})
    assert (squatter.status_code, await stored(server)) == (400, 0)
    assert (await deliver(server, "stripe", b" " * 5_000_000)).status_code == 413


@pytest.mark.parametrize(
    ("webhook", "secret", "expected"),
    [
        ("scheme: gitlab", SECRET, "'standard', 'github' or 'stripe'"),
        ("params: {order: '{{ bdy.order }}'}", SECRET, "body"),
        ("scheme: standard", "whsec_not base64!", "base64"),
        ("scheme: github", "", "at least 1 character"),
    ],
)
async def test_mistakes_in_the_file(project, webhook, secret, expected):
    project.write({"workflows/a.yaml": workflow("a", webhook), ".env": f"HOOK_SECRET='{secret}'"})
    with pytest.raises(DefinitionError, match=expected):
        await (await project.engine()).catalog()
