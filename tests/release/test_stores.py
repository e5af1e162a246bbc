"""Today's Hames opens the store of every release, and ends its runs."""

import hashlib
import json
import subprocess
import sys
from collections import Counter
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import apsw
import pytest

from hames.errors import UsageError
from hames.journal.events import Kind
from hames.journal.state import RunState
from hames.store.store import _connect_postgres, _connect_sqlite, open_store
from hames.testing import replay
from release.frozen import EXPORT, STORE_FILE, STORES, figures, finish, ledger, look_at, move_to_postgres, thaw
from release.records import deliver_notices, read_records, read_sent_bodies
from support.server import Served

# Spelled out, so that a fault of the release that froze a store cannot pass as expected.
STILL_NEEDED = {
    "file-doubt-signal-approval-twice": ["signal"],
    "python-doubt-signal-approval-twice": ["signal"],
    "agent-doubt-signal-approval-twice": ["signal"],
    "file-failed-twice": ["signal"],
    "python-doubt-signal-early": ["in_doubt"],
    "python-lost-cancelled": ["retry"],
    "python-signal-unread": [],
    "file-approval-unread": [],
    "fork": ["signal", "approval", "signal"],
}


@pytest.fixture(params=sorted(STORES.iterdir()), ids=lambda folder: folder.name)
def frozen(request):
    return request.param


@pytest.fixture
def expected(frozen):
    return json.loads((frozen / "expected.json").read_text("utf-8"))


@pytest.fixture
async def project(frozen, expected, tmp_path):
    thawed = thaw(frozen, tmp_path / "another 文件夹", expected["frozen_at"])
    yield thawed
    await thawed.restart()


@pytest.fixture
async def on_each_store(project, store_url, monkeypatch):
    if store_url.startswith("postgres"):
        await move_to_postgres(project, store_url)
        monkeypatch.setenv("HAMES_STORE", store_url)
    return project


def shaped_like(old, new):
    """`new` without the fields that later releases added."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: shaped_like(old[key], new[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(shaped_like, old, new))
    return new


def test_this_version_has_a_frozen_store():
    assert (STORES / version("hames") / "store.sql").exists(), "in tests/, run `python -m release.freeze`"


async def test_its_runs_are_whole_and_end_with_nothing_repeated(on_each_store, expected):
    project = on_each_store
    for id, run in expected["runs"].items():
        assert shaped_like(run, await look_at(project, id)) == run
    scan = expected["runs"]["file-finished"]["output"][0]
    data = await (await project.engine()).store.blobs.get("default", scan["file"])
    assert hashlib.sha256(data).hexdigest() == scan["file"]

    endings = {id: await finish(project, id) for id in expected["runs"]}
    assert endings == expected["endings"]
    assert {ending["status"] for ending in endings.values()} == {"succeeded"}
    assert endings["agent-queued"]["output"] == "Done: agent-finished, agent-approval, agent-queued"
    assert len(project.models["default"].requests) == expected["model_calls"]

    # A new run with a frozen run's `key` gets that charge's result, and makes none.
    calls = ledger(project)
    assert (await project.settle((await start_charge(project, "file-finished")).id))["output"] == "charged"
    assert ledger(project) == calls

    # Only the idempotent call that a kill cut off is sent twice, with one key.
    orders = endings.keys() - {"fork"}  # its source has done all its effects
    due = Counter((action, id) for id in orders for action in ("invoice", "reserve", "charge", "ship"))
    due.update([("reserve", "python-resent"), ("remind", "agent-signal")])
    # A mishap is noted by the attempt that it befalls, and by the next.
    due.update([("refuse", "file-failed"), ("refuse", "file-failed-twice"), ("lose", "python-lost-cancelled")] * 2)
    assert Counter(call[:2] for call in calls) == due
    assert len(set(calls)) == len(due)


@pytest.mark.parametrize("frozen", sorted(STORES.iterdir())[:1], ids=lambda folder: folder.name)
async def test_a_migration_that_is_killed_after_any_script_loses_nothing(on_each_store, store_url, expected):
    project, url = on_each_store, store_url if store_url.startswith("postgres") else f"sqlite:///{STORE_FILE}"
    command = [sys.executable, Path(__file__).with_name("dying_migration.py"), url]
    kills = int(subprocess.run(command, cwd=project.folder, capture_output=True, check=True).stdout)
    assert kills > 6
    assert {id: await finish(project, id) for id in expected["runs"]} == expected["endings"]


@pytest.mark.parametrize("frozen", sorted(STORES.iterdir())[:1], ids=lambda folder: folder.name)
async def test_it_is_not_migrated_under_a_live_worker(on_each_store, store_url):
    project, is_postgres = on_each_store, store_url.startswith("postgres")
    # These open the store as its own release does, with no migration.
    old = (
        await _connect_postgres(store_url, project.clock)
        if is_postgres
        else _connect_sqlite(f"sqlite:///{STORE_FILE}", project.folder, project.clock)
    )
    async with old:
        await old.liveness.join("old", lease_s=6)
        with pytest.raises(UsageError, match="an earlier release is still using it"):
            await project.engine()
        assert list(map(tuple, await old.database.read("SELECT version FROM schema_versions"))) == [(1,)]
        await old.liveness.leave("old")
    assert (await finish(project, "file-finished"))["status"] == "succeeded"


def test_a_backup_leaves_it_as_its_release_can_open_it(project):
    def versions(file):
        with closing(apsw.Connection(str(project.folder / file))) as database:
            return database.execute("SELECT version FROM schema_versions").fetchall()

    before = versions(STORE_FILE)
    assert project.cli("backup", "before.db").returncode == 0
    assert versions("before.db") == versions(STORE_FILE) == before


async def test_its_mail_is_used_once_and_nothing_is_asked_again(on_each_store):
    project = on_each_store
    for id in ("python-signal-unread", "file-approval-unread"):
        run = await project.record(id)
        assert (run.mail_posted, run.mail_read) == (1, 0)

    endings = {id: await finish(project, id) for id in STILL_NEEDED}
    assert {id: ending["needed"] for id, ending in endings.items()} == STILL_NEEDED
    assert endings["python-doubt-signal-approval-twice"]["output"][3:5] == ["charged before", ["sent before", "签好了"]]
    assert endings["python-doubt-signal-early"]["output"][4] == "sent before"
    assert endings["python-signal-unread"]["output"][4] == "sent before"
    for id in STILL_NEEDED:
        events = await project.events(id)
        letters = [event.seq for event in events if event.kind in (Kind.SIGNAL, Kind.ANSWER, Kind.CANCEL, Kind.RETRY)]
        assert sorted(event.data["mail"] for event in events if "mail" in event.data) == letters
    [answer] = await project.events("file-approval-unread", Kind.ANSWER)
    assert answer.data["by"] in ("ana", "bo") and answer.data["via"] == "shop"  # Only 0.1.0 let bo answer for ana.


async def test_its_closed_wait_stays_closed(on_each_store):
    """It is a reminder's timer, which no view of the run shows."""
    events = await on_each_store.events("agent-doubt-signal-approval-twice")
    assert [event.path for event in events if event.kind == Kind.WAIT_CLOSED] == ["wait:remind"]
    assert list(RunState(events).waits) == ["wait#2"]


async def test_its_masked_variable_comes_back(on_each_store):
    project, id = on_each_store, "file-failed-twice"
    [van] = [event.data for event in await project.events(id, Kind.SCOPE_DONE) if event.path == "courier"]
    assert van["output"].endswith("from ${DEPOT}")
    assert (await finish(project, id))["output"][-1].endswith("FROM NORTH-YARD")


async def test_its_eval_and_rollout_are_whole_and_a_user_keeps_their_version(on_each_store, expected):
    project = on_each_store
    assert shaped_like(expected["figures"], await figures(project)) == expected["figures"]
    [note] = await project.events("file-failed-twice", Kind.NOTE)
    run = await project.run("courier", caller=await project.caller("ana"))
    assert run["version"] == note.data["version"]


@pytest.mark.parametrize("frozen", sorted(STORES.iterdir())[1:], ids=lambda folder: folder.name)
async def test_what_it_holds_beside_journals_is_whole(on_each_store, expected):
    records = await read_records(on_each_store)
    assert shaped_like(expected["records"], records) == expected["records"]
    assert (records["debounced"], records["parent"]) == (["digest-first", "last"], "签好了")
    assert (records["refund"]["attempts"], records["refund"]["tasks"]["refund"]) == (2, "failed")
    assert [found["heading"] for [found] in records["passages"]] == ["Leave", "报销"]
    assert ([found["heading"] for found in records["by_meaning"]], records["embedded"]) == (["Leave"], ["holiday"])


@pytest.mark.parametrize("frozen", sorted(STORES.iterdir())[1:], ids=lambda folder: folder.name)
async def test_it_shows_what_a_provider_was_sent_and_delivers_its_notice(on_each_store, expected):
    assert await read_sent_bodies(on_each_store) == expected["sent"]
    assert await deliver_notices(on_each_store) == ["run.succeeded"]


async def start_charge(project, order):
    return await (await project.runs()).call_tool("charge", {"order": order})


async def test_its_api_key_still_starts_a_turn_of_its_thread(project, expected):
    async with Served(project) as server:
        ana = await server.client_with(expected["api_key"])
        await finish(project, "agent-approval")
        run = await ana.start("agent", {"order": "new"}, message="Order new", thread="chat")
    assert (run["user"], run["output"]) == ("ana", "Done: agent-finished, agent-approval, agent-queued, new")


def test_its_exported_run_still_replays(project, expected):
    assert replay(project.folder / EXPORT, project.folder, strict=True) == expected["runs"]["file-finished"]["output"]


async def test_its_migrations_have_not_been_edited(project, tmp_path):
    def schema(file):
        with closing(apsw.Connection(str(file))) as database:
            return sorted(sql for (sql,) in database.execute("SELECT sql FROM sqlite_master WHERE sql IS NOT NULL"))

    await project.engine()
    async with await open_store("sqlite:///new.db", tmp_path, project.clock):
        assert schema(project.folder / STORE_FILE) == schema(tmp_path / "new.db")
