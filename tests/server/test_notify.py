"""Notifications out. The reference library of Standard Webhooks checks their signatures."""

import asyncio
import contextlib

import pytest
from aiohttp import web
from standardwebhooks import Webhook

import hames
from hames.runtime.engine import Engine
from hames.store.maintenance.erasure import erase_run
from hames.testing import ScriptedModel
from support.server import Served, hames_process
from support.stores import eventually, lose_commit_replies

SECRET = "whsec_c2lnbmluZy1rZXktZm9yLXRlc3Rz"
EVERY = '["approval", "question", "blocked", "failed", "succeeded"]'


@hames.workflow
async def doubtful(ctx: hames.Context) -> None:
    await ctx.tool("pay")


@hames.tool(effect="once")
def pay() -> None:
    raise ConnectionResetError("private")


@hames.workflow
async def broken(ctx: hames.Context) -> None:
    raise hames.StepError("private", code="no_stock")


@pytest.fixture
def notify(shop, site, store_url, monkeypatch):
    monkeypatch.setenv("HAMES_STORE", store_url)
    shop.objects, site.routes["*"] = [doubtful, pay, broken], 204

    def configure(**entries):
        text = '[server]\npublic_url = "https://example.com/hames/"\n'
        for path, keys in entries.items():
            text += f'[[notify]]\nurl = "{site.url}/{path}"\nsecret = "${{SIGNING}}"\n{keys}\n'
        shop.write({"hames.toml": text, ".env": f"SIGNING={SECRET}"})

    return configure


async def queued(project):
    return await (await project.engine()).store.database.read("SELECT attempts, due_at FROM notices")


async def until_sent(project):
    async def is_empty():
        return not await queued(project)

    await eventually(is_empty)


async def until_postponed(project, attempts):
    async def due_at():
        [(made, due_at)] = await queued(project)
        return made == attempts and not 14 < due_at - project.clock.now() <= 15 and due_at  # That would be its claim.

    return await eventually(due_at) - project.clock.now()


async def test_each_occasion_is_signed_and_has_a_link_and_no_data(shop, site, notify):
    notify(all=f"on = {EVERY}", few='on = "failed"')
    lose_commit_replies((await shop.engine()).store)
    waiting = await shop.signal(await shop.run("returns", id="a/b c"), "parcel", "private")
    await shop.approve(waiting)
    await shop.cancel(await shop.run("returns"))
    await shop.run("doubtful")
    await shop.run("broken")
    await shop.run("greet", {"who": "an eval's case"}, id="eval-0123456789abcdef-1")
    await until_sent(shop)
    sent = {each.json["type"]: each.json["data"] for each in site.at("/all")}
    assert sorted(sent) == ["run.approval", "run.blocked", "run.failed", "run.succeeded"]
    assert len({each.headers["webhook-id"] for each in site.at("/all")}) == len(site.at("/all")) == 4
    assert sent["run.approval"] == {
        "id": "a/b c",
        "name": "returns",
        "tenant": "default",
        "url": "https://example.com/hames/#/runs/a%2Fb%20c",
        "wait": {"id": waiting["waits"][0]["id"], "kind": "approval"},
    }
    assert {each.json["data"]["error"]["code"] for each in site.at("/few")} == {"no_stock"}
    assert not [each for each in site.received if b"private" in each.body]


async def test_an_agent_s_question_is_sent(shop, site, notify):
    notify(bare="", data="include_data = true")
    shop.write({"agents/asker.yaml": "agent: {name: asker, instructions: Ask., builtins: [ask_user]}"})
    shop.reply = lambda _: ScriptedModel.call("ask_user", question="Which order?")
    await shop.run("asker", message="Refund it")
    await until_sent(shop)
    [bare], [data] = site.at("/bare"), site.at("/data")
    assert (bare.json["type"], b"Which" in bare.body, b"Which order?" in data.body) == ("run.question", False, True)


async def test_without_a_public_url_a_link_leads_to_where_the_server_listens(shop, site):
    site.routes["*"] = 204
    shop.write({"hames.toml": f'[[notify]]\nurl = "{site.url}"\non = "succeeded"'})
    async with Served(shop) as server:
        await shop.run("greet", {"who": "Ann"}, id="one")
        await until_sent(shop)
    assert site.received[0].json["data"]["url"] == f"{server.url}/#/runs/one"


async def test_data_on_request_and_slack(shop, site, notify):
    asked = f"on = {EVERY}\ninclude_data = true"
    notify(data=asked, slack=f'{asked}\nformat = "slack"', bare=f'on = {EVERY}\nformat = "slack"')
    await shop.run("greet", {"who": f"<!channel> {SECRET} {'订' * 3000}"}, id="<b>")
    await until_sent(shop)
    [data], [slack], [bare] = map(site.at, ["/data", "/slack", "/bare"])
    body = Webhook(SECRET).verify(data.body, dict(data.headers))
    assert body["data"]["output"] == f"Hello <!channel> ${{SIGNING}} {'订' * 3000}"
    assert bare.json == {"text": "greet succeeded: <https://example.com/hames/#/runs/%3Cb%3E|&lt;b&gt;>"}
    assert slack.json["text"].startswith(bare.json["text"] + "\n```Hello &lt;!channel&gt; ${SIGNING}")


async def test_it_backs_off_outlives_its_process_and_keeps_its_id(shop, site, notify):
    notify(hook="")
    site.routes["*"] = site.in_turn(web.Response(status=429, headers={"Retry-After": "600"}), site.drop, 204)
    await shop.run("broken")
    assert 590 < await until_postponed(shop, 1) <= 600
    await shop.restart()
    shop.clock.advance(600)
    (await shop.engine()).worker.take_all_runs()
    await until_sent(shop)
    assert len(site.received) == 3
    assert len({(each.headers["webhook-id"], each.body) for each in site.received}) == 1


async def test_it_gives_up_after_three_days_and_erasing_a_run_drops_its_notices(shop, site, notify, caplog):
    notify(hook="")
    site.routes["*"] = lambda _: web.Response(status=503, headers={"Retry-After": "600"})
    run = await shop.run("broken")
    await until_postponed(shop, 1)
    await erase_run((await shop.engine()).store, await shop.record(run))
    assert not await queued(shop)
    await shop.run("broken")
    await until_postponed(shop, 1)
    shop.clock.advance("3d")
    await until_sent(shop)
    assert "HTTP 503; given up after 2 attempts" in caplog.text
    assert "/hook" not in caplog.text


async def test_many_workers_send_each_once_and_a_hanging_url_holds_up_no_other(shop, site, notify, until):
    notify(hook='on = "succeeded"', stuck='on = "succeeded"')
    release = asyncio.Event()

    async def stuck(_):
        await release.wait()
        return 204

    site.routes["/stuck"] = stuck
    await shop.engine()
    async with contextlib.AsyncExitStack() as others:
        for _ in range(2):
            (await others.enter_async_context(Engine(shop.folder, objects=shop.objects))).worker.take_all_runs()
        await asyncio.gather(*(shop.run("greet", {"who": number}) for number in range(80)))
        await until(lambda: len(site.at("/hook")) == 80)
        release.set()
        await until_sent(shop)
    assert [len({each.json["data"]["id"] for each in site.at(path)}) for path in ("/hook", "/stuck")] == [80, 80]
    assert len(site.received) == 160


@pytest.mark.heavy
async def test_a_command_sends_before_it_exits_and_a_killed_sender_loses_nothing(shop, site, notify, until):
    notify(hook='on = "approval"')
    assert (await asyncio.to_thread(shop.cli, "run", "twice")).returncode == 3
    assert len(site.received) == 1
    site.routes["*"] = site.in_turn(site.hang, 204)
    async with hames_process(shop, "worker"):
        await (await shop.runs()).start("twice", detach=True)
        await until(lambda: len(site.received) == 2)
    shop.clock.advance(16)
    (await shop.engine()).worker.take_all_runs()
    await until_sent(shop)
    assert [each.headers["webhook-id"] for each in site.received[2:]] == [site.received[1].headers["webhook-id"]]


async def test_a_trial_of_a_prompt_notifies_nobody(shop, site, notify):
    notify(all=f"on = {EVERY}")
    shop.objects.append(hames.Agent("greeter", model="default"))
    shop.models["default"] = ScriptedModel("Hello.", "Ahoy.")
    async with Served(shop) as server:
        admin = await server.client("ana", "admin")
        await admin.start("greeter", message="Hi", id="real")
        timeline = (await admin.ok("GET", "/v1/runs/real/timeline"))["items"]
        seq = next(event["seq"] for event in timeline if event.get("type") == "model")
        assert (await admin.ok("POST", "/v1/runs/real/trials", {"seq": seq}, wait=60))["status"] == "succeeded"
        await until_sent(shop)
    assert [each.json["data"]["id"] for each in site.at("/all")] == ["real"]
