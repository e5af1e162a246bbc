import asyncio
import io
import json
import math
import os
import socket
import zipfile

import pytest

from hames.definitions.settings import SyncSettings
from hames.errors import Conflict, HamesError
from hames.journal.values import File
from hames.runs.caller import Caller
from hames.runs.following import follow_until
from hames.runs.recordings import recording_of, replay_today
from hames.runs.service import RunService
from hames.server.background import running_background_tasks
from hames.server.state import ServerState
from hames.store.archive.mover import archive_runs
from hames.store.maintenance.erasure import erase_run, erase_user
from hames.sync.bundles import pack
from hames.sync.sending import keep_sending, send_finished_runs
from hames.testing import MovableClock, ScriptedModel
from support.project import TestProject
from support.server import Served
from support.stores import eventually

FILES = {
    "workflows/inspect.yaml": """
        dag: {name: inspect, output: {note: "{{ note }}", params: "{{ params }}"}}
        tasks:
          - {name: note, type: tool, tool: note, args: {text: "{{ run.tenant }} {{ run.user }} {{ run.id }}"}}
    """,
    "agents/helper.yaml": "agent: {name: helper, instructions: Help.}",
    "tools/note.py": """
        import pathlib
        import hames

        @hames.tool(effect="idempotent")
        def note(text: str) -> str:
            if pathlib.Path(__file__).with_name("jammed").exists():
                raise hames.ToolError("jammed")
            return text
    """,
}
ROLES = """
[roles.device]
permissions = ["runs:sync"]
[roles.gateway]
permissions = ["runs:sync", "users:act"]
[roles.manager]
permissions = ["runs:manage", "run:*"]
[archive]
url = "archive"
[server]
max_sync_bytes = 200000
"""
PHOTO = File(bytes(range(256)) * 20, "板.jpg", "image/jpeg")


@pytest.fixture
def device(project):
    project.write(FILES | {"hames.toml": '[archive]\nurl = "archive"'})
    return project


@pytest.fixture
async def central(tmp_path, store_url):
    project = TestProject(tmp_path / "central")
    project.write(FILES | {"hames.toml": f'store = "{store_url}"{ROLES}'})
    async with Served(project) as server:
        server.admin = await server.client(tenant="acme")
        server.van = await server.client("van-1", "device", tenant="acme")
        yield server
    await project.restart()


async def sync(device, central, client=None, **options):
    settings = SyncSettings(url=central.url, key=(client or central.van).key)
    return await send_finished_runs((await device.engine()).store, settings, **options)


async def listed(central):
    return (await central.admin.ok("GET", "/v1/runs", limit=500))["items"]


async def replays(central, id):
    recording = await recording_of(central.engine, await central.engine.store.runs.get("acme", id))
    replay = await replay_today(central.engine, recording)
    return (replay.difference, replay.ending) == (None, None) and replay.requests > 0


@pytest.mark.parametrize("archived", [False, True])
async def test_a_run_is_shown_listed_and_replayed_centrally_with_its_files(device, central, archived):
    run = await device.run("inspect", {"photo": PHOTO, "long": "字" * 5000}, id="a/1")
    if archived:
        assert await archive_runs((await device.engine()).store, math.inf) == 1
    assert (await sync(device, central)).sent == 1
    if archived:
        assert await archive_runs(central.engine.store, math.inf) == 1
    assert await central.admin.ok("GET", "/v1/runs/a%2F1") == run | {"user": "van-1"}
    assert [each["id"] for each in await listed(central)] == ["a/1"]
    photo = await central.admin.get(f"/v1/files/{run['output']['params']['photo']['file']}")
    assert (photo.content, photo.headers["content-type"]) == (PHOTO.data, "image/jpeg")
    assert await replays(central, "a/1")
    assert (await (await central.client()).ok("GET", "/v1/runs"))["items"] == []
    await erase_run(central.engine.store, await central.engine.store.runs.get("acme", "a/1"))
    assert not await central.engine.store.database.read("SELECT 1 FROM blobs WHERE tenant = 'acme'")


async def test_a_later_turn_of_a_conversation_replays(device, central):
    device.models["default"] = ScriptedModel("Hello.", "Again.")
    for id in ("one", "two"):
        assert (await device.run("helper", message=id, thread="t", id=id))["status"] == "succeeded"
    await sync(device, central)
    central.project.models["default"] = ScriptedModel()
    await central.project.restart()
    central.engine = await central.project.engine()
    assert await replays(central, "two")
    assert await central.engine.store.owners.of_thread("acme", "t") is None


async def test_a_synced_run_keeps_no_erased_conversation_of_its_thread_s_name(device, central):
    store = central.engine.store
    await device.run("inspect", thread="t")
    await sync(device, central)
    ann = await central.client("ann", "manager", tenant="acme")
    own = await central.engine.store.runs.get("acme", (await ann.start("inspect", thread="t"))["id"])
    async with asyncio.timeout(60):
        await follow_until(central.engine, own, lambda run: run.is_finished)
    assert await erase_user(store, "acme", "ann") == 1
    assert await store.owners.of_thread("acme", "t") is None


async def test_sending_again_adds_nothing(device, central):
    await device.run("inspect")
    assert [(await sync(device, central, again=again)).sent for again in (False, False, True)] == [1, 0, 1]
    assert len(await listed(central)) == 1


async def test_a_server_that_syncs_to_itself_gains_nothing(central):
    await central.project.run("inspect")
    await sync(central.project, central)
    assert await listed(central) == []


async def test_a_taken_id_gets_a_suffix(device, central):
    await central.admin.start("inspect", id="nightly")
    await device.run("inspect", id="nightly")
    await sync(device, central), await sync(device, central, again=True)
    assert sorted(run["id"][:13] for run in await listed(central)) == ["nightly", "sync:nightly:"]


async def test_a_synced_run_is_retried_only_on_its_device(device, central):
    device.write({"tools/jammed": ""})
    assert (await device.run("inspect", id="r"))["status"] == "failed"
    await sync(device, central)
    for action, body in (("retry", None), ("cancel", None), ("signals/go", 1), ("fork", {"at": "note"})):
        refused = await central.admin.post(f"/v1/runs/r/{action}", json=body)
        assert (refused.status_code, refused.json()["code"]) == (409, "synced_run")
    with pytest.raises(Conflict):
        await RunService(central.engine, Caller(tenant="acme")).fork("r", {"at": "note"})
    assert (await central.admin.get("/v1/runs/r/graph")).status_code == 404

    await archive_runs(central.engine.store, math.inf)
    (device.folder / "tools/jammed").unlink()
    await device.retry("r")
    assert (await sync(device, central)).sent == 1
    assert [run["status"] for run in await listed(central)] == ["succeeded"]
    assert await replays(central, "r")


async def test_sync_needs_its_own_permission_and_users_act_keeps_the_owner(device, central):
    run = await device.run("inspect")
    manager = await central.client("boss", "manager", tenant="acme")
    with pytest.raises(HamesError, match="runs:sync"):
        await sync(device, central, manager)
    assert (await manager.post("/v1/sync", content=b"")).status_code == 403
    await sync(device, central, await central.client("hub", "gateway", tenant="acme"))
    assert await listed(central) == [run]


async def test_a_run_over_the_limit_holds_back_no_other(device, central):
    await device.run("inspect", {"photo": File(bytes(300_000), "big.bin")}, id="big")
    await device.run("inspect", id="small")
    report = await sync(device, central)
    assert report.sent == 1 and "max_sync_bytes is 200,000" in report.refused["big"]


DAMAGE = {
    "unfinished": lambda name, data: b"\n".join(data.splitlines()[:-1]) if name == "events.jsonl" else data,
    "gap": lambda name, data: b"\n".join(data.splitlines()[::2]) if name == "events.jsonl" else data,
    "file": lambda name, data: data[:-1] if name.startswith("blobs/") else data,
    "row": lambda name, data: b"{}" if name == "run.json" else data,
    "text": lambda name, data: b"\xff",
    "large": lambda name, data: bytes(300_000),
}


async def test_a_damaged_parcel_is_refused_whole(device, central):
    run = await device.record(await device.run("inspect", {"photo": PHOTO}))
    sound = zipfile.ZipFile(io.BytesIO(await pack((await device.engine()).store, run, 10**6)))
    for kind, damage in DAMAGE.items():
        with zipfile.ZipFile(body := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as damaged:
            for name in sound.namelist():
                damaged.writestr(name, damage(name, sound.read(name)))
        refused = await central.van.post("/v1/sync", content=body.getvalue())
        assert (refused.status_code, refused.json()["code"]) == (400, "too_large" if kind == "large" else "bad_parcel")
    assert (await central.van.post("/v1/sync", content=b"no zip")).json()["code"] == "bad_parcel"
    assert await listed(central) == []


async def test_a_worker_syncs_unattended(device, central):
    device.write({"hames.toml": f'[sync]\nurl = "{central.url}"\nkey = "{central.van.key}"\ninterval = 0.05'})
    async with running_background_tasks(ServerState(await device.engine())), asyncio.timeout(60):
        run = await device.run("inspect")
        while not await listed(central):
            await asyncio.sleep(0.02)
    assert [each["id"] for each in await listed(central)] == [run["id"]]


async def test_a_run_whose_archive_was_away_is_offered_again(device, central):
    await device.run("inspect")
    store, clock, refused = (await device.engine()).store, MovableClock(), asyncio.Event()
    await archive_runs(store, math.inf)
    away = (device.folder / "archive").rename(device.folder / "away")
    with store.notifications.listen("alert", lambda _: refused.set()):
        sending = asyncio.create_task(keep_sending(store, SyncSettings(url=central.url, key=central.van.key), clock))
        await asyncio.wait_for(refused.wait(), 60)
    away.rename(device.folder / "archive")
    clock.advance("1h")
    await eventually(lambda: listed(central))
    sending.cancel()
    assert len(await listed(central)) == 1


async def test_runs_made_during_an_outage_arrive_once_though_sync_is_killed(device, central, monkeypatch):
    from hames.server.routes import sync as route

    async def start_sync(url):
        command, env = device.command("sync", url, "--json"), os.environ | {"HAMES_KEY": central.van.key}
        return await asyncio.create_subprocess_exec(*command, cwd=device.folder, env=env, stdout=-1)

    async def finish(process):
        return json.loads((await process.communicate())[0]), process.returncode

    ids = [(await device.run("inspect", {"photo": File(os.urandom(3000), "p.jpg")}))["id"] for _ in range(12)]
    with socket.socket() as down:
        down.bind(("127.0.0.1", 0))
        failure, code = await finish(await start_sync(f"http://127.0.0.1:{down.getsockname()[1]}"))
    assert (failure["error"]["code"], code) == ("server_unavailable", 1)

    receive, stored = route.receive, []

    async def kill_before_the_fifth_receipt(*args, **options):
        stored.append(await receive(*args, **options))
        if len(stored) == 5:
            process.kill()
            await process.wait()
        return stored[-1]

    monkeypatch.setattr(route, "receive", kill_before_the_fifth_receipt)
    process = await start_sync(central.url)
    await process.communicate()
    assert process.returncode == -9 and len(await listed(central)) == 5

    assert await finish(await start_sync(central.url)) == ({"sent": 8, "refused": {}}, 0)
    arrived = await listed(central)
    assert sorted(run["id"] for run in arrived) == sorted(ids)
    for run in arrived:
        assert len((await central.admin.get(f"/v1/files/{run['output']['params']['photo']['file']}")).content) == 3000
        journal = await central.admin.ok("GET", f"/v1/runs/{run['id']}/journal")
        assert len(journal["items"]) == len(await device.events(run))
