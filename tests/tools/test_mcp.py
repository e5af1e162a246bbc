import asyncio
import os
import signal
import socket
import sys
from pathlib import Path

import pytest

from hames.errors import UsageError
from hames.tools.contract import traceparent

SERVER = str(Path(__file__).parents[1] / "support/mcp_shop.py")


class Shop:
    def __init__(self, ledger, transport, protocol, until):
        self.ledger, self.protocol, self.process, self.until = ledger, protocol, None, until
        self.command = [sys.executable, SERVER, str(ledger), protocol]
        self.port = None
        if transport == "http":
            with socket.socket() as free:
                free.bind(("127.0.0.1", 0))
                self.port = free.getsockname()[1]
        target = f"http://127.0.0.1:{self.port}/mcp" if self.port else self.command
        self.file = {"name": "shop", "mcp": target, "trusted": True, "retries": 0}

    async def start(self):
        """Over stdio, it is the client that starts a server."""
        if self.port:
            await self.stop()
            self.process = await asyncio.create_subprocess_exec(*self.command, str(self.port))
            await self.until(self.is_listening)

    async def stop(self):
        if self.process and self.process.returncode is None:
            self.process.kill()
            await self.process.wait()

    def is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@pytest.fixture
async def shop(tmp_path, request, until):
    shop = Shop(tmp_path / "ledger", *request.param, until)
    await shop.start()
    yield shop
    await shop.stop()


EVERY_KIND = [(transport, protocol) for transport in ("stdio", "http") for protocol in ("current", "legacy")]


@pytest.mark.heavy
@pytest.mark.parametrize("shop", EVERY_KIND, indirect=True, ids="-".join)
async def test_a_server_restarts_and_no_write_is_sent_twice(shop, desk):
    await desk.open(shop.file)
    about = await desk.output("shop.about")
    assert (about["protocol"] >= "2026") == (shop.protocol == "current")
    assert await desk.output("shop.order", {"item": "tea"}) == {"ordered": "tea"}

    if not shop.port:
        os.kill(about["pid"], signal.SIGKILL)
    await shop.start()
    assert await desk.output("shop.order", {"item": "rice"}) == {"ordered": "rice"}

    run = await desk.call("shop.order", {"item": "salt", "crash": True})
    assert run["waits"][0]["kind"] == "in_doubt"
    await shop.start()
    assert (await desk.output("shop.about"))["pid"] != about["pid"]
    assert shop.ledger.read_text().split() == ["tea", "rice", "salt"]


@pytest.mark.parametrize("shop", [("stdio", "current")], indirect=True)
async def test_a_servers_tools_pass_the_gate_like_any_other(shop, desk):
    await desk.open(shop.file | {"overrides": {"ord*": {"approval": "{{ args.item == 'gold' }}"}}})
    assert sorted(desk.gate.names()) == ["shop.about", "shop.logo", "shop.order"]
    assert [desk.gate.describe(name).effect for name in ("shop.about", "shop.order")] == ["read", "once"]

    run = await desk.call("shop.about")
    assert run["output"]["output"]["meta"]["traceparent"] == traceparent((await desk.rig.record(run)).uid, "call")
    assert (await desk.output("shop.logo"))["content_type"] == "image/png"
    assert (await desk.error("shop.order", {"item": 7}))["code"] == "bad_arguments"
    assert "out of unicorns" in (await desk.error("shop.order", {"item": "unicorn"}))["message"]
    assert (await desk.call("shop.order", {"item": "gold"}))["status"] == "waiting"
    assert not shop.ledger.exists()


@pytest.mark.heavy
@pytest.mark.parametrize("shop", [("stdio", "current")], indirect=True)
async def test_only_a_trusted_server_is_believed_about_effects(shop, desk):
    await desk.open(shop.file | {"trusted": False, "only": ["about"]})
    assert [(tool.name, tool.effect) for tool in desk.gate.tools] == [("shop.about", "once")]


@pytest.mark.parametrize("transport", ["http", "stdio"])
async def test_only_an_optional_server_may_be_down_at_the_start(desk, site, closed_port, transport, caplog):
    site.routes["/"] = "fine"
    down = {"name": "shop", "mcp": f"http://127.0.0.1:{closed_port}/mcp" if transport == "http" else "./missing"}
    with pytest.raises(UsageError, match=r"MCP server shop cannot be reached.*optional = true"):
        await desk.open(down)

    await desk.open(down | {"optional": True}, {"name": "other", "endpoint": site.url})
    assert await desk.output("other") == "fine"
    assert "going on without it" in caplog.text
    assert (await desk.gate.report())[-1]["state"] == "down"
    assert (await desk.error("shop.about"))["code"] == "tool_down"


@pytest.mark.parametrize("shop", [("stdio", "current")], indirect=True)
async def test_a_read_that_reconciles_an_effect_is_not_sent_under_its_key(shop, desk, site):
    site.routes["/pay"] = site.drop
    pay = {"name": "pay", "endpoint": f"{site.url}/pay", "effect": "once", "reconcile": "shop.about"}
    overrides = {"about": {"ok_when": "{{ false }}"}}  # the refusal quotes what the server was sent
    await desk.open(shop.file | {"overrides": overrides}, pay)
    [wait] = (await desk.call("pay"))["waits"]
    assert "traceparent" in wait["message"] and "idempotency-key" not in wait["message"]
