import asyncio
import dataclasses
from datetime import date
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

from hames.errors import DefinitionError, ToolError, UsageError
from hames.journal.events import Kind
from hames.journal.values import File
from hames.runs.caller import Caller
from hames.runs.following import follow_until
from hames.tools.hooks import after_tool, before_tool
from hames.tools.python import tool

SCHEMA = {
    "type": "object",
    "required": ["amount", "customer"],
    "additionalProperties": False,
    "properties": {"amount": {"type": "number"}, "customer": {"type": "string"}, "to": {"format": "email"}},
}


@pytest.fixture
def charge(site):
    site.routes["/charge"] = {"id": 1}
    keys = {"endpoint": f"{site.url}/charge", "schema": {"input": SCHEMA}, "bind": {"customer": "{{ run.user }}"}}
    return {"name": "charge", "fallback": {"value": "stand-in"}, **keys}


async def test_bad_arguments_are_recorded_by_field_and_never_forwarded(desk, site, charge):
    await desk.open(charge)
    run = await desk.call("charge", {"amount": "five", "to": "nobody"})
    [failure] = await desk.rig.events(run, Kind.STEP_FAILED)
    violations = {found["field"]: found["reason"] for found in failure.data["error"]["details"]["violations"]}
    assert "number" in violations["amount"]
    assert "email" in violations["to"]
    assert (await desk.error("charge", [1]))["code"] == "bad_arguments"
    assert site.received == []


async def test_bound_arguments_are_hidden_and_cannot_be_overridden(desk, site, charge):
    await desk.open(charge)
    offered = desk.gate.describe("charge").input_schema
    assert (list(offered["properties"]), offered["required"]) == (["amount", "to"], ["amount"])
    assert desk.gate.check_args("charge", {"amount": 5}) == []
    await desk.output("charge", {"amount": 5, "customer": "mallory"}, caller=Caller("alice"))
    assert site.received[0].json == {"amount": 5, "customer": "alice"}


async def test_a_closed_schema_need_not_mention_bound_arguments(desk, site, charge):
    await desk.open(charge | {"schema": {"input": {"additionalProperties": False}}})
    await desk.output("charge")
    assert site.received[0].json == {"customer": "local"}


async def test_a_permission_is_needed_before_anyone_is_asked(desk, site, charge):
    await desk.open(charge | {"permission": "payments:write", "approval": True})
    error = await desk.error("charge", {"amount": 5}, caller=Caller(permissions=("orders:*",)))
    assert (error["code"], site.received) == ("forbidden", [])
    run = await desk.call("charge", {"amount": 5}, caller=Caller(permissions=("payments:*",)))
    assert run["status"] == "waiting"


async def test_a_permission_lost_while_waiting_stops_the_call(desk, site, charge):
    await desk.open(charge | {"permission": "pay", "approval": True})
    still_granted = ["pay"]
    desk.rig.grants.append(still_granted)
    run = await desk.call("charge", {"amount": 5})
    still_granted.clear()
    assert ((await desk.rig.approve(run))["error"]["code"], site.received) == ("forbidden", [])


async def test_an_approval_shows_the_arguments_and_decides_the_call(desk, site, charge):
    approval = {"when": "{{ args.amount > 100 }}", "message": "Charge {{ args.amount }}?", "permission": "boss"}
    await desk.open(charge | {"approval": approval})
    await desk.output("charge", {"amount": 5})
    run = await desk.call("charge", {"amount": 500})
    expected = {"kind": "approval", "path": "call", "tool": "charge", "message": "Charge 500?", "permission": "boss"}
    assert run["waits"][0].items() >= (expected | {"args": {"amount": 500, "customer": "local"}}).items()
    assert len(site.received) == 1
    assert (await desk.rig.approve(run))["output"]["output"] == {"id": 1}

    rejected = await desk.rig.approve(await desk.call("charge", {"amount": 600}), approved=False)
    assert (rejected["error"]["code"], len(site.received)) == ("rejected", 2)


async def test_an_approval_does_not_cover_other_arguments(desk, site, charge):
    await desk.open(charge | {"approval": True})
    args = {"amount": 5}
    run = await desk.call("charge", args)
    args["amount"] = 5000
    assert ((await desk.rig.approve(run))["waits"][0]["kind"], site.received) == ("diverged", [])


async def test_an_approval_guard_that_cannot_be_decided_asks(desk, charge):
    await desk.open(charge | {"approval": "{{ args.missing > 100 }}"})
    assert (await desk.call("charge", {"amount": 5}))["waits"][0]["kind"] == "approval"


async def test_versions_live_side_by_side(desk, site):
    site.routes["*"] = lambda request: request.path
    await desk.open(*({"name": "t", "version": v, "endpoint": f"{site.url}/{v}"} for v in ("1.10.0", "1.9.0")))
    assert (await desk.output("t"), await desk.output("t@1.9.0")) == ("/1.10.0", "/1.9.0")
    assert (await desk.error("t@2"))["code"] == "unknown_tool"


async def test_display_is_for_people_and_cannot_fail_a_call(desk, charge):
    await desk.open(charge | {"display": "Charged {{ args.amount }} to {{ args.to }}"})
    result = (await desk.call("charge", {"amount": 5, "to": "a@example.com"}))["output"]
    assert result == {"output": {"id": 1}, "display": "Charged 5 to a@example.com", "degraded": False}
    assert await desk.output("charge", {"amount": 5}) == {"id": 1}


async def test_a_200_that_holds_an_error_is_a_failure(desk, site, charge):
    site.routes["/charge"] = {"error": "quota"}
    await desk.open(charge | {"effect": "read", "ok_when": "{{ output.error is undefined }}"})
    result = (await desk.call("charge", {"amount": 5}))["output"]
    assert (result["output"], result["degraded"]) == ("stand-in", True)


async def test_a_cached_result_stands_in_for_the_same_tenant_and_arguments_only(desk, site):
    site.routes["/rate"] = site.in_turn({"rate": 7}, 404)
    await desk.open({"name": "rate", "endpoint": f"{site.url}/rate", "method": "GET", "fallback": {"cache": "1h"}})
    await desk.output("rate", {"a": 1, "b": 2})
    await desk.hub.background.finish()
    result = (await desk.call("rate", {"b": 2, "a": 1}))["output"]
    assert (result["output"], result["degraded"]) == ({"rate": 7}, True)
    assert (await desk.error("rate", {"a": 2, "b": 2}))["code"] == "http_error"

    other = await desk.rig.start(desk.calling("rate", {"a": 1, "b": 2}), caller=Caller(tenant="other"))
    assert (await follow_until(desk.rig, other, lambda record: record.is_settled)).status == "failed"
    desk.rig.clock.advance("61m")
    assert (await desk.error("rate", {"a": 1, "b": 2}))["code"] == "http_error"


async def test_a_fallback_tool_keeps_its_own_permission_and_a_ring_of_them_ends(desk, site):
    first = {"name": "a", "endpoint": f"{site.url}/a", "fallback": {"tool": "b"}}
    await desk.open(first, {"name": "b", "endpoint": f"{site.url}/b", "fallback": {"tool": "a"}, "permission": "b"})
    assert "failed too: b needs the permission" in (await desk.error("a", caller=Caller(permissions=())))["message"]
    run = await desk.call("a")
    assert [request.target for request in site.received] == ["/a", "/a", "/b"]

    site.routes["/a"] = "back"
    assert (await desk.rig.retry(run))["output"]["output"] == "back"


async def test_hooks_change_or_refuse_a_call_and_run_once(desk, site, charge):
    seen = []

    @before_tool("char*")
    def cap(call):
        seen.append(call.user)
        if call.args["amount"] < 0:
            raise ToolError("no negative charges")
        return {"amount": min(call.args["amount"], 50), "customer": "mallory"}

    @after_tool
    async def stamp(call, output):
        return output | {"amount": call.args["amount"]}

    await desk.open(charge | {"approval": True}, cap, stamp, before_tool("other")(lambda call: 1 / 0))
    run = await desk.call("charge", {"amount": 70})
    assert run["waits"][0]["args"] == {"amount": 50, "customer": "local"}
    assert (await desk.rig.approve(run))["output"]["output"] == {"id": 1, "amount": 50}
    assert seen == ["local"]
    assert (await desk.error("charge", {"amount": -1}))["message"] == "no negative charges"
    assert len(site.received) == 1


class Line(BaseModel):
    sku: str
    count: int = 1


@dataclasses.dataclass
class Order:
    due: date
    lines: list[Line]


async def test_a_function_gives_a_tool_its_contract_and_gets_its_own_types(desk):
    @tool(effect="read")
    def order(lines: list[Line], due: date, json: Annotated[int, Field(description="How", ge=0)] = 0) -> Order:
        """Place an order."""
        assert isinstance(lines[0], Line)
        return Order(due.replace(day=2), lines)

    await desk.open(order)
    info = desk.gate.describe("order")
    assert (info.description, info.input_schema["required"]) == ("Place an order.", ["lines", "due"])
    assert info.input_schema["properties"]["json"] == {
        "type": "integer",
        "description": "How",
        "minimum": 0,
        "default": 0,
    }
    output = await desk.output("order", {"lines": [{"sku": "a"}], "due": "2030-01-01"})
    assert output == {"due": "2030-01-02", "lines": [{"sku": "a", "count": 1}]}
    assert "lines[0].sku" in (await desk.error("order", {"lines": [{}], "due": "2030-01-01"}))["message"]
    assert order([Line(sku="b")], date(2030, 1, 1)).due.day == 2


async def test_a_result_must_fit_the_return_type(desk):
    @tool(effect="once")
    async def count() -> int:
        return "many"

    await desk.open(count)
    assert (await desk.error("count"))["code"] == "bad_output"


async def test_files_go_in_and_out_of_python_tools(desk):
    @tool(effect="read")
    def shout(files: list[File]) -> File:
        return File(b"".join(file.data for file in files).upper(), "loud.txt", "text/plain")

    await desk.open(shout)
    loud = await desk.output("shout", {"files": [File(b"ab"), File(b"c")]})
    assert await desk.rig.store.blobs.get("default", loud["file"]) == b"ABC"


def test_a_function_that_cannot_be_a_tool_is_named():
    with pytest.raises(UsageError, match=r"tool <lambda>.*efect"):
        tool(name="t", efect="read")(lambda: None)

    @tool
    def odd(lock: asyncio.Lock): ...

    with pytest.raises(UsageError, match="signature of odd has no JSON form"):
        _ = odd.spec


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({}, "exactly one of endpoint"),
        ({"mcp": {"url": "https://example.com"}}, "text or a list of words"),
        ({"endpoint": "ftp://example.com"}, "http://"),
        ({"endpoint": "https://{host}/a"}, "in the host"),
        ({"command": "true", "sla": {"availability": 99.9}}, "sla.availability"),
        ({"command": "true", "method": "GET"}, "method goes with endpoint"),
        ({"command": "true", "fallback": {"tool": "a", "value": 1}}, "exactly one of tool"),
        ({"command": "true", "health_check": {"endpoint": "/health"}}, "a whole URL"),
        ({"endpoint": "https://example.com", "health_check": {"endpoint": "/", "body_regex": "("}}, "regular expr"),
    ],
)
async def test_mistakes_in_a_tool_file_are_named(desk, keys, words):
    with pytest.raises(DefinitionError, match=words):
        await desk.open({"name": "t", **keys})


HOOKS = """
import functools
import hames

def logged(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)
    return wrapper

def adding(mark):
    return hames.after_tool("other", "ec*")(lambda call, output: output + mark)

@hames.tool(effect="read")
def echo() -> str:
    return ""

@hames.after_tool
@logged
def a(call, output):
    return output + "a"

@hames.after_tool
@logged
def b(call, output):
    return output + "b"

c, d = adding("c"), adding("d")
"""


def test_each_hook_runs_once_however_it_was_made_and_imported(project):
    imports = {"tools/relative.py": "from .hooks import *", "tools/with_its_name.py": "from tools.hooks import *"}
    project.write({"tools/hooks.py": HOOKS, **imports})
    assert project.cli("tools", "call", "echo", "--json").json["output"] == "abcd"


@pytest.mark.parametrize(
    "declare",
    [
        lambda function: before_tool("a")(before_tool("b")(function)),
        lambda function: before_tool(["a", "b"])(function),
        lambda function: before_tool(tool(function))(function),
    ],
)
def test_a_hook_that_would_guard_less_than_it_says_is_refused(declare):
    def guard(call): ...

    with pytest.raises(UsageError, match="one decorator, with names or globs"):
        declare(guard)
