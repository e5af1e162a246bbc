"""The table of effects, against a server that keeps its own ledger."""

import asyncio

import pytest
from aiohttp import web

import hames.tools.python
from hames.errors import ToolError
from hames.journal.values import File
from hames.runs.caller import Caller


def charge(site, **keys):
    return {"name": "charge", "endpoint": f"{site.url}/charge", "fallback": {"value": "stand-in"}, **keys}


def finder(site):
    return {"name": "find", "endpoint": f"{site.url}/find", "effect": "read"}


def keys_sent(site):
    return [request.headers["Idempotency-Key"] for request in site.at("/charge")]


def redirect(status):
    return lambda _: web.Response(status=status, headers={"Location": "/elsewhere"})


@pytest.mark.parametrize("method", ["POST", "PUT", "DELETE"])
@pytest.mark.parametrize("fault", ["drop", "500", "503", "303", "307"])
async def test_a_payment_whose_reply_is_lost_is_made_once_and_waits_for_a_person(desk, site, method, fault):
    site.routes["/charge"] = site.in_turn({}, site.drop if fault == "drop" else redirect(int(fault)))
    await desk.open(charge(site, method=method))
    await desk.output("charge", {"amount": 1})  # leaves a connection to reuse, which is when aiohttp would resend
    run = await desk.call("charge", {"amount": 5})
    [wait] = run["waits"]
    assert (run["status"], wait["kind"], wait["args"]) == ("blocked", "in_doubt", {"amount": 5})

    run = await desk.rig.resolve(run, "done", {"id": 7})
    assert run["output"]["output"] == {"id": 7}
    assert len(site.received) == 2


async def test_a_timeout_is_doubt_too(desk, site, until):
    site.routes["/charge"] = site.hang
    await desk.open(charge(site, timeout=100))
    calling = asyncio.create_task(desk.call("charge"))
    await until(lambda: site.received)
    desk.rig.clock.advance(100)
    assert (await calling)["status"] == "blocked"


@pytest.mark.parametrize("effect", ["read", None])
async def test_reconcile_finds_the_payment_whose_reply_was_lost(desk, site, effect):
    site.routes = {"/charge": site.drop, "/find": {"happened": True, "output": {"id": 7}}}
    await desk.open(charge(site, reconcile="find"), finder(site) | {"effect": effect})
    assert await desk.output("charge", {"amount": 5}) == {"id": 7}
    [key] = keys_sent(site)
    assert site.at("/find")[0].json == {"key": key, "args": {"amount": 5}}
    assert "Idempotency-Key" not in site.at("/find")[0].headers


async def test_not_happened_counts_only_after_the_intents_timeout(desk, site):
    site.routes = {"/charge": site.in_turn(502, {"id": 8}), "/find": {"happened": False}}
    await desk.open(charge(site, reconcile="find", timeout=600), finder(site))
    run = await desk.call("charge")
    assert (run["status"], len(keys_sent(site))) == ("waiting", 1)
    desk.rig.clock.advance(610)
    assert (await desk.rig.settle(run))["output"]["output"] == {"id": 8}
    first, second = keys_sent(site)
    assert first == second


@pytest.mark.parametrize("verdict", [{"happened": "no"}, {}, [], 404])
async def test_a_reconcile_that_gives_no_verdict_leaves_it_to_a_person(desk, site, verdict):
    site.routes = {"/charge": 500, "/find": verdict}
    await desk.open(charge(site, reconcile="find"), finder(site))
    run = await desk.call("charge")
    assert "reconcile failed" in run["waits"][0]["message"]
    assert len(keys_sent(site)) == 1


async def test_an_idempotent_effect_is_sent_again_with_the_same_key(desk, site):
    site.routes["/charge"] = site.in_turn(site.drop, 500, {"id": 1})
    await desk.open(charge(site, effect="idempotent"))
    assert await desk.output("charge") == {"id": 1}
    await desk.output("charge")
    *first_call, second_call = keys_sent(site)
    assert len(first_call) == 3
    assert len(set(first_call)) == 1
    assert second_call not in first_call


async def test_a_4xx_does_not_clear_earlier_doubt(desk, site):
    site.routes["/charge"] = site.in_turn(500, 400)
    await desk.open(charge(site, effect="idempotent"))
    assert (await desk.call("charge"))["waits"][0]["kind"] == "in_doubt"


async def test_a_4xx_or_a_refused_connection_means_that_nothing_happened(desk, site, closed_port):
    site.routes["/charge"] = 402
    await desk.open(charge(site), charge(site, name="off", endpoint=f"http://127.0.0.1:{closed_port}", retries=1))
    assert await desk.output("charge") == "stand-in"
    assert await desk.output("off") == "stand-in"


@pytest.mark.parametrize(
    ("keys", "reply", "code"),
    [
        ({"schema": {"output": {"required": ["id"]}}}, {}, "bad_output"),
        ({"ok_when": "{{ output.paid }}"}, {"paid": False}, "not_ok"),
        ({}, lambda _: web.Response(text="{", content_type="application/json"), "bad_output"),
    ],
)
async def test_an_unusable_reply_still_counts_as_done(desk, site, keys, reply, code):
    site.routes["/charge"] = reply
    await desk.open(charge(site, **keys))
    run = await desk.call("charge")
    assert run["error"]["code"] == code
    assert (await desk.rig.retry(run))["status"] == "failed"
    assert len(site.received) == 1


async def test_a_key_makes_an_effect_happen_once_across_runs(desk, site):
    site.routes = {"/charge": lambda _: {"id": len(site.received)}, "/refund": {}}
    key = "{{ args.order }}"
    await desk.open(charge(site, key=key), charge(site, name="refund", endpoint=f"{site.url}/refund", key=key))
    runs = await asyncio.gather(*(desk.call("charge", {"order": 17}) for _ in range(4)))
    assert [run["output"]["output"] for run in runs] == [{"id": 1}] * 4

    await desk.output("charge", {"order": 18})
    await desk.output("charge", {"order": 17}, caller=Caller(permissions=()))
    await desk.output("refund", {"order": 17})
    assert (len(site.at("/charge")), len(site.at("/refund"))) == (2, 1)


async def test_a_key_does_not_hand_its_result_to_a_caller_without_permission(desk, site):
    site.routes["/charge"] = {"id": 1}
    await desk.open(charge(site, key="{{ args.order }}", permission="pay"))
    await desk.output("charge", {"order": 17})
    assert (await desk.error("charge", {"order": 17}, caller=Caller(permissions=())))["code"] == "forbidden"


async def test_an_effect_that_a_fallback_did_is_not_done_again_by_the_first_tool(desk, site):
    site.routes = {"/charge": site.in_turn(404, {"by": "first"}), "/backup": {"by": "backup"}}
    backup = {"name": "backup", "endpoint": f"{site.url}/backup"}
    await desk.open(charge(site, key="{{ args.order }}", fallback={"tool": "backup"}), backup)
    assert await desk.output("charge", {"order": 17}) == {"by": "backup"}
    assert await desk.output("charge", {"order": 17}) == {"by": "backup"}
    assert len(site.received) == 2


async def test_a_python_effect_that_raises_is_in_doubt_unless_it_raises_a_tool_error(desk):
    keys = []

    @hames.tools.python.tool
    def pay(sure: bool):
        keys.append(hames.idempotency_key())
        raise ToolError("card declined") if sure else ConnectionResetError()

    await desk.open(pay)
    assert (await desk.error("pay", {"sure": True}))["message"] == "card declined"
    assert (await desk.call("pay", {"sure": False}))["waits"][0]["key"] == keys[1]
    assert len(keys) == 2


async def test_a_file_that_cannot_be_read_puts_nothing_in_doubt(desk, site):
    @hames.tools.python.tool
    def archive(file: File): ...

    await desk.open(archive, charge(site, encoding="multipart"))
    missing = {"file": {"file": "0" * 64, "name": "a", "content_type": "text/plain", "size": 1}}
    assert [(await desk.error(name, missing))["code"] for name in ("archive", "charge")] == ["bad_arguments"] * 2
