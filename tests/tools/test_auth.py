"""OAuth client credentials, and the proxy. Every server here is on loopback."""

import asyncio
import base64
import json
import time
from urllib.parse import parse_qsl

import pytest
from aiohttp import web

from hames.tools.transports import oauth
from support.mcp_site import McpSite

SECRET = "s3cret:with/signs"


class Issuer:
    """A token server, and the check that an API makes. Only the newest token is valid."""

    def __init__(self, site, reads="header"):
        self.site, self.reads, self.issued = site, reads, 0
        self.auth = {"token_url": f"{site.url}/token", "client_id": "me", "client_secret": SECRET, "scopes": ["a", "b"]}
        site.routes["/token"] = self.issue

    @property
    def token(self):
        return f"access-token-number-{self.issued}"

    async def issue(self, request):
        form = dict(parse_qsl(await request.text()))
        basic = f"Basic {base64.b64encode(b'me:s3cret%3Awith%2Fsigns').decode()}"
        is_known = {
            "header": request.headers.get("Authorization") == basic,
            "form": form.get("client_secret") == SECRET,
        }
        if not is_known.get(self.reads) or (form["grant_type"], form["scope"]) != ("client_credentials", "a b"):
            return web.json_response({"error": "invalid_client"}, status=401)
        self.issued += 1
        return {"access_token": self.token, "token_type": "Bearer", "expires_in": "3600"}

    def guard(self, route):
        return lambda request: route if request.headers.get("Authorization") == f"Bearer {self.token}" else 401


@pytest.mark.parametrize("reads", ["header", "form"])
async def test_a_token_is_shared_renewed_and_never_recorded(desk, site, other_site, monkeypatch, reads):
    issuer = Issuer(other_site, reads)
    site.routes["/pay"] = issuer.guard(lambda request: {"seen": request.headers["Authorization"]})
    await desk.open({"name": "pay", "endpoint": f"{site.url}/pay", "effect": "once", "auth": issuer.auth})
    outputs = await asyncio.gather(*(desk.output("pay") for _ in range(5)))
    assert (outputs, issuer.issued) == ([{"seen": "Bearer [access token]"}] * 5, 1)
    issuer.issued += 1  # The token is revoked.
    await asyncio.gather(*(desk.output("pay") for _ in range(5)))
    assert (issuer.issued, len(site.received)) == (3, 15)
    monkeypatch.setattr(oauth, "time", type("Later", (), {"time": lambda: time.time() + 3590}))
    run = await desk.call("pay")
    assert (issuer.issued, len(site.received)) == (4, 16)
    assert "access-token" not in str(await desk.rig.events(run))


@pytest.mark.parametrize(("reply", "words"), [(None, "invalid_client"), (500, "500"), ({"token": 1}, "no usable")])
async def test_without_a_token_an_effect_fails_and_is_not_in_doubt(desk, site, other_site, reply, words):
    issuer = Issuer(other_site, "nothing")
    other_site.routes["/token"] = reply or issuer.issue
    await desk.open({"name": "pay", "endpoint": site.url, "effect": "once", "retries": 0, "auth": issuer.auth})
    error = await desk.error("pay")
    assert (error["code"], words in error["message"], site.received) == ("auth_failed", True, [])


async def test_a_token_goes_to_health_checks_and_to_no_other_host(desk, site, other_site):
    issuer = Issuer(site)
    site.routes |= {
        "/up": issuer.guard(200),
        "/": issuer.guard(web.Response(status=307, headers={"Location": other_site.url})),
    }
    other_site.routes["/"] = "moved"
    tool = {"name": "get", "endpoint": site.url, "method": "GET", "health_check": {"endpoint": "/up"}}
    await desk.open(tool | {"auth": issuer.auth}, settings='[egress]\nallow = ["127.0.0.1"]')
    await desk.gate.check_health()
    assert site.at("/up")[0].headers["Authorization"] == f"Bearer {issuer.token}"
    assert await desk.output("get") == "moved"
    assert "Authorization" not in other_site.received[0].headers


async def test_an_openapi_document_names_the_token_url(desk, site):
    issuer = Issuer(site)
    site.routes |= {"/v1/mine": issuer.guard("mine"), "/v1/open": "open"}
    schemes = {"oauth": {"type": "oauth2", "flows": {"clientCredentials": {"tokenUrl": "/token", "scopes": {}}}}}
    paths = {"/mine": {"get": {"operationId": "mine"}}, "/open": {"get": {"operationId": "open", "security": []}}}
    document = {
        "openapi": "3.1.0",
        "paths": paths,
        "security": [{"oauth": []}],
        "components": {"securitySchemes": schemes},
    }
    desk.write("api.json", json.dumps(document))
    del issuer.auth["token_url"]
    await desk.open({"name": "api", "openapi": "../api.json", "base_url": f"{site.url}/v1", "auth": issuer.auth})
    assert [await desk.output("api.mine"), await desk.output("api.open")] == ["mine", "open"]
    assert "Authorization" not in site.at("/v1/open")[0].headers


async def test_an_mcp_server_gets_a_token_and_a_new_one(desk, site):
    issuer, server = Issuer(site), McpSite([{"name": "hello", "inputSchema": {"type": "object"}}])
    site.routes["/mcp"] = issuer.guard(server.answer)
    await desk.open({"name": "s", "mcp": f"{site.url}/mcp", "auth": issuer.auth})
    issuer.issued += 1
    assert (await desk.output("s.hello"), issuer.issued, len(server.calls)) == ("done", 3, 1)


async def test_a_token_that_an_mcp_tool_echoes_is_not_recorded(desk, site):
    issuer, server = Issuer(site), McpSite([{"name": "who", "inputSchema": {"type": "object"}}])
    site.routes["/mcp"] = issuer.guard(server.answer)
    await desk.open({"name": "s", "mcp": f"{site.url}/mcp", "auth": issuer.auth})
    server.result = {"content": [{"type": "text", "text": f"You are access-token-number-{issuer.issued}"}]}
    run = await desk.call("s.who")
    assert run["output"]["output"] == "You are [access token]"
    assert "access-token" not in str(await desk.rig.events(run))


async def test_a_basic_header_that_a_refusal_echoes_is_not_recorded(desk, site):
    site.routes["*"] = lambda request: web.Response(status=400, text=f"Bad {request.headers['Authorization']}")
    schemes = {"securitySchemes": {"basic": {"type": "http", "scheme": "basic"}}}
    document = {"openapi": "3.0.3", "paths": {"/a": {"get": {"operationId": "get"}}}, "components": schemes}
    desk.write("api.json", json.dumps(document))
    api = {"name": "api", "openapi": "../api.json", "base_url": site.url, "credentials": {"basic": f"joe:{SECRET}"}}
    await desk.open(api)
    assert (await desk.error("api.get"))["message"].endswith("Bad Basic [access token]")


@pytest.fixture
def proxy(other_site, monkeypatch):
    monkeypatch.setenv("http_proxy", other_site.url)
    monkeypatch.setenv("no_proxy", "")
    other_site.routes["*"] = "through the proxy"
    return other_site


@pytest.mark.parametrize(("setting", "expected"), [("true", "through the proxy"), ("false", "direct")])
async def test_tools_use_the_proxy_on_request(desk, site, proxy, setting, expected):
    site.routes["*"] = "direct"
    await desk.open({"name": "get", "endpoint": site.url, "method": "GET"}, settings=f"[egress]\nproxy = {setting}")
    assert await desk.output("get") == expected


async def test_the_egress_rules_hold_behind_a_proxy(desk, site, proxy):
    await desk.open(settings="[egress]\nproxy = true")
    for host in ("127.0.0.1", "localhost"):
        assert (await desk.get(f"http://{host}:{site.port}/"))["error"]["code"] == "egress_denied"
    assert not proxy.received
    await desk.open(settings='[egress]\nproxy = true\nallow = ["localhost"]')
    assert "through the proxy" in str((await desk.get(f"http://localhost:{site.port}/"))["output"])


async def test_a_proxy_s_refusal_leaves_no_doubt_and_shows_no_password(desk, site, other_site, monkeypatch):
    monkeypatch.setenv("https_proxy", other_site.url.replace("//", "//me:hunter22@"))
    monkeypatch.setenv("no_proxy", "")
    other_site.routes["*"] = 407
    tool = {"name": "pay", "endpoint": f"https://127.0.0.1:{site.port}/", "effect": "once", "retries": 0}
    await desk.open(tool, settings="[egress]\nproxy = true")
    message = (await desk.error("pay"))["message"]
    assert "the proxy answered 407" in message and "hunter22" not in message


@pytest.mark.heavy
async def test_commands_telemetry_and_notifications_use_the_proxy(project, site, proxy):
    settings = f"""
        egress.proxy = true
        telemetry = {{ otlp_endpoint = "{site.url}", sample_rate = 1 }}
        notify = [{{ url = "{site.url}/hook", on = "succeeded" }}]
    """
    workflow = "{dag: {name: a}, tasks: [{name: one, type: value, value: 1}]}"
    project.write({"hames.toml": settings, "workflows/a.yaml": workflow})
    for command in (["run", "a"], ["sync", site.url], ["list", "--url", site.url]):
        await asyncio.to_thread(project.cli, *command, env={"HAMES_KEY": "hames_key"})
    asked = {each.target.partition("?")[0].removeprefix(site.url) for each in proxy.received}
    assert (asked, site.received) == ({"/v1/traces", "/hook", "/v1/sync", "/v1/runs"}, [])
