"""What lets a page call the server: CORS, and the keys that its back end mints."""

import asyncio

import httpx2
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

import hames
from hames.definitions.settings import load_settings
from hames.errors import DefinitionError, ModelError
from hames.server import watch
from hames.testing import ScriptedModel
from support.server import Served
from support.stores import eventually

SITE = "https://app.example.com"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,content-type"}
ALLOWED = "access-control-allow-origin"
HELLO = {"id": "t", "messages": [{"role": "user", "parts": [{"type": "text", "text": "hi"}]}]}


@pytest.mark.parametrize("limits", ["", 'cors_origins = ["https://App.example.com:443/"]'])
async def test_only_listed_origins_may_call_and_they_can_read_errors(server, limits):
    page = await server.client_with(None)
    for origin in (SITE, f"{SITE}.example.net"):
        preflight = await page.options("/v1/ai-sdk/helper", headers=PREFLIGHT | {"Origin": origin})
        refused = await page.post("/v1/ai-sdk/helper", headers={"Origin": origin})
        expected = SITE if limits and origin == SITE else None
        assert (preflight.is_success, refused.status_code) == (bool(expected), 401)
        assert [each.headers.get(ALLOWED) for each in (preflight, refused)] == [expected] * 2


@pytest.mark.parametrize("origin", ["app.example.com", f"{SITE}/chat", "https://*.example.com"])
def test_an_origin_that_no_browser_sends_is_an_error(project, origin):
    project.write({"hames.toml": f'[server]\ncors_origins = ["{origin}"]'})
    with pytest.raises(DefinitionError, match="a scheme and a host"):
        load_settings(project.folder)


async def test_a_minted_key_is_its_user_with_the_roles_lent_and_no_more(server):
    app = await server.client("shop", "app", "member")
    async with hames.Client(server.url, app.key) as client:
        ann = await server.client_with(await client.mint_key("安", ["member"]))
    run = await ann.start("helper", message="hi", thread="t")
    [started] = (await app.ok("GET", f"/v1/runs/{run['id']}/journal", limit=1))["items"]
    assert [started["data"][name] for name in ("by", "via", "roles")] == ["安", "shop", ["member"]]
    assert (await ann.get("/v1/me", headers={"Hames-User": "ben"})).status_code == 403
    assert ann.key not in str(await server.engine.store.database.read("SELECT * FROM shared_values"))

    asked, member = {"user": "ben", "roles": ["member"]}, await server.client("mel", "member")
    acting = await server.client_with(app.key, {"Hames-User": "ann"})
    for client, more, status in (
        *((each, {}, 403) for each in (ann, member, acting)),
        (app, {"roles": ["admin"]}, 403),
        (app, {"roles": []}, 400),
        (app, {"expires_in": 86401}, 400),
    ):
        assert (await client.post("/v1/keys", json=asked | more)).status_code == status


@pytest.mark.parametrize("cause", ["read", "once", "model"])
async def test_a_minted_key_sees_nothing_of_what_went_wrong_inside(shop, cause):
    @hames.tool(effect="once" if cause == "once" else "read", retries=0)
    def broken() -> str:
        raise RuntimeError("hunter2")

    def reply(request):
        if cause == "model":
            return ModelError("hunter2")
        return "Sorry." if request.messages[-1]["role"] == "tool" else ScriptedModel.call("broken")

    shop.objects, shop.reply = [hames.Agent("fragile", tools=[broken])], reply
    async with Served(shop) as server:
        admin, asked = await server.client(), '{"user": "ann", "roles": ["member"]}'
        minted = await admin.post("/v1/keys", content=asked, headers={"Content-Type": "text/plain;charset=UTF-8"})
        for client in (await server.client_with(minted.json()["key"]), admin):
            thread = client.key[-8:]
            chat = {"model": "fragile", "messages": [{"role": "user", "content": "hi"}]}
            answers = [
                await client.post("/v1/ai-sdk/fragile", json=HELLO | {"id": thread}),
                await client.post("/v1/chat/completions", json=chat),
                await client.post("/v1/runs?wait=60", json={"name": "fragile"}),
                *[await client.get(f"/v1/{path}") for path in ("runs", "waits", f"ai-sdk/fragile/{thread}/messages")],
            ]
            assert {each.status_code for each in answers} <= {200, 424}
            assert any("hunter2" in each.text for each in answers) == (client is admin)


async def test_a_minted_key_does_not_see_the_error_of_an_effect_that_will_be_tried_again(shop):
    @hames.tool(effect="once", reconcile="look")
    def broken() -> str:
        raise RuntimeError("hunter2")

    @hames.tool(effect="read")
    def look(key: str, args: dict) -> dict:
        return {"happened": False}

    shop.objects = [hames.Agent("fragile", tools=[broken]), look]
    shop.reply = lambda request: ScriptedModel.call("broken")
    async with Served(shop) as server:
        admin = await server.client()
        minted = await admin.post("/v1/keys", json={"user": "ann", "roles": ["member"]})
        ann = await server.client_with(minted.json()["key"])
        path = f"/v1/runs/{(await ann.post('/v1/runs', json={'name': 'fragile'})).json()['id']}"

        async def shows_the_error(client):
            return "hunter2" in (await client.get(path)).text

        await eventually(lambda: shows_the_error(admin))
        assert ((await ann.get(path)).json()["waits"][0]["kind"], await shows_the_error(ann)) == ("timer", False)


@pytest.mark.parametrize("ending", ["expires", "is revoked"])
async def test_a_stream_outlives_its_minted_key_but_not_the_key_that_minted_it(shop, server, monkeypatch, ending):
    monkeypatch.setattr(watch, "QUIET_S", 0)
    app, let_go = await server.client("shop", "app", "member"), asyncio.Event()
    page = await server.client_with(
        (await app.ok("POST", "/v1/keys", {"user": "ann", "roles": ["member"], "expires_in": 60}))["key"]
    )

    async def slowly(_):
        await let_go.wait()
        return "At last."

    shop.reply = slowly
    async with page.stream("POST", "/v1/ai-sdk/helper", json=HELLO) as stream:
        if ending == "expires":
            shop.clock.advance(61)
        else:
            await server.engine.store.keys.revoke(app.key.split("_")[1])
        assert (await page.get("/v1/me")).status_code == 401
        let_go.set()
        assert (b"At last." in await stream.aread()) == (ending == "expires")


async def test_an_application_that_mounts_the_server_mints_keys_with_none_of_its_own(shop):
    shop.write({"hames.toml": f'[roles.member]\npermissions = ["run:*"]\n[server]\ncors_origins = "{SITE}"'})
    agent = hames.Agent("echo", model=shop.models["default"])
    async with hames.Runtime(shop.folder, include=[agent]) as runtime:
        transport = httpx2.ASGITransport(Starlette(routes=[Mount("/hames", runtime.asgi())]))
        headers = {"Authorization": f"Bearer {await runtime.mint_key('ann', ['member'], 'acme')}", "Origin": SITE}
        async with httpx2.AsyncClient(transport=transport, base_url="http://app/hames", headers=headers) as page:
            reply = await page.post("/v1/ai-sdk/echo", json=HELLO)
            assert ("You said: hi" in reply.text, reply.headers[ALLOWED]) == (True, SITE)
        assert len(await runtime.acting_as("ann", ["member"], "acme").thread("t").messages()) == 2
        with pytest.raises(hames.UsageError, match="no role that grants"):
            await runtime.mint_key("ann", ["membr"])
