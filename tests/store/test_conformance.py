"""What every store must do. The kernel's tests run on every store as well."""

import asyncio
import datetime
import decimal
import shutil
from importlib.resources import files
from pathlib import PurePosixPath

import pytest

from hames.clock import Clock
from hames.errors import Conflict, NotFound, UsageError
from hames.journal import paths
from hames.journal.blobs import Blob
from hames.journal.events import Event, Kind
from hames.runs.caller import Caller
from hames.runs.starting import NewRun, create_run
from hames.store.drivers.schema import migrate
from hames.store.store import open_store
from hames.store.tables.journals import Append, Appended
from hames.store.tables.runs import RunFilter
from support.rig import ME, call
from support.stores import eventually, lose_commit_replies

AWKWARD = ["a\0b", "\ud800 alone", "中文 🙂", "\\u0000 '; DROP TABLE runs; -- $1", "\r\n\u2028", "", "é" * 50_000]


async def queue(rig, name="queued", **fields):
    return await create_run(rig, NewRun(name, "python", "", {"params": {}}, **fields), detach=True)


def note(run, seq):
    append = Append(run)
    append.add(Event(seq, Kind.NOTE, "", 1.0, {}), b"{}")
    return append


async def waiter(scope):
    return await scope.wait_for_signal("go", "go")


async def test_text_that_databases_dislike_is_stored_and_read_back(rig):
    async def program(scope):
        steps = [await scope.step(paths.escape(f"n{text[:20]}"), call(str, text)) for text in AWKWARD]
        return [scope.run.request["params"], steps, await waiter(scope)]

    keyed = dict.fromkeys(AWKWARD, 1)
    run = await rig.run(program, params=keyed)
    await rig.restart()
    assert (await rig.signal(run, "go", AWKWARD))["output"] == [keyed, AWKWARD, AWKWARD]


async def test_such_text_works_as_a_key_and_matches_no_filter(rig):
    await queue(rig)
    for text in AWKWARD:
        await rig.store.shared.put(text, text, 60)
    assert [await rig.store.shared.get(text) for text in AWKWARD] == AWKWARD
    assert await rig.store.runs.newest(RunFilter(ME.tenant, name="a\0b"), 10) == []


async def test_values_read_back_in_their_documented_encoding(rig):
    values = [datetime.date(2026, 1, 2), decimal.Decimal("1.10"), PurePosixPath("a/b"), 2**80, 0.1 + 0.2]

    async def program(scope):
        loaded = await scope.step("load", call(lambda: values))
        await waiter(scope)
        return loaded

    run = await rig.signal(await rig.run(program), "go")
    assert run["output"] == ["2026-01-02", "1.10", "a/b", 2**80, 0.1 + 0.2]


async def test_a_value_with_no_encoding_names_its_field_and_its_effect_is_not_repeated(rig):
    calls = []

    def effect():
        calls.append(1)
        with (rig.folder / "receipt").open("w") as file:
            return {"receipt": file}

    async def program(scope):
        return await scope.step("pay", call(effect, effect="once", retries=3))

    run = await rig.retry(await rig.run(program))
    assert (run["status"], run["error"]["path"], calls) == ("failed", "pay", [1])
    assert "receipt" in run["error"]["message"]


async def test_lost_commit_replies_repeat_nothing(rig):
    lose_commit_replies(rig.store)
    charges = []

    async def program(scope):
        await scope.step("charge", call(lambda: charges.append(1), effect="once", key="order-1"))
        await scope.step("big", call(lambda: "x" * 5000))
        return [await waiter(scope), await waiter(scope)]

    first = await rig.run(program, thread="chat")
    second = await rig.start(program, thread="chat")
    for run in (first["id"], second.id):
        await rig.signal(run, "go", 1)
        assert (await rig.signal(run, "go", 2))["output"] == [1, 2]
    events = await rig.events(first)
    assert [event.seq for event in events] == list(range(len(events)))
    assert (charges, (await rig.record(second.id)).turn) == ([1], 2)


async def test_a_fenced_writer_is_refused(rig, other):
    run = await rig.store.runs.claim(await queue(rig), "first")
    results = asyncio.Queue()
    rig.store.journals.append(note(run, 1), results.put_nowait)
    assert await results.get() is Appended.OK
    await other.store.runs.take_from("first", 0.0)
    rig.store.journals.append(note(run, 2), results.put_nowait)
    assert await results.get() is Appended.FENCED
    assert len(await rig.store.journals.read(run.uid)) == 2


async def test_of_two_processes_one_claims_each_run(rig, other):
    runs = await asyncio.gather(*(queue(rig) for _ in range(50)))
    mine, theirs = await asyncio.gather(
        asyncio.gather(*(rig.store.runs.claim(run, "a") for run in runs)),
        asyncio.gather(*(other.store.runs.claim(run, "b") for run in reversed(runs))),
    )
    assert sorted(run.uid for run in mine + theirs if run) == sorted(run.uid for run in runs)


async def test_two_processes_that_start_one_id_get_one_run(rig, other):
    for number in range(20):
        first, second = await asyncio.gather(queue(rig, id=f"r{number}"), queue(other, id=f"r{number}"))
        assert first.uid == second.uid
    with pytest.raises(Conflict):
        await queue(other, "another", id="r0")


async def test_turns_from_two_processes_are_numbered_and_held_in_order(rig, other):
    turns = await asyncio.gather(*(queue(side, thread="chat") for _ in range(10) for side in (rig, other)))
    assert sorted((run.turn, run.held) for run in turns) == [(turn, turn > 1) for turn in range(1, 21)]


async def test_updates_from_two_processes_are_not_lost(rig, other):
    def add(count):
        return (count or 0) + 1, None

    await asyncio.gather(*(side.store.shared.update("n", add, 60) for _ in range(50) for side in (rig, other)))
    assert await rig.store.shared.get("n") == 100
    rig.clock.advance(61)
    assert await rig.store.shared.get("n") is None


async def test_writes_over_many_commits_are_reported_in_order_and_before_the_store_closes(rig):
    async def echo(transaction, numbers):
        return numbers

    reported = []
    for number in range(1000):
        rig.store.commits.submit(echo, number, reported.append)
    await rig.store.commits.close(grace_s=60)
    assert reported == list(range(1000))


async def test_one_bad_write_fails_alone(rig):
    async def bad(transaction):
        await transaction.execute("INSERT INTO threads VALUES ('t', 'half done', 'u', 1)")
        await transaction.execute("INSERT INTO threads VALUES ('t', NULL, NULL, NULL)")

    results = await asyncio.gather(queue(rig), rig.store.commits.write(bad), queue(rig), return_exceptions=True)
    assert [isinstance(result, Exception) for result in results] == [False, True, False]
    assert await rig.store.owners.of_thread("t", "half done") is None


async def test_no_run_fails_while_another_process_holds_the_lock(rig, other):
    run = await rig.run(waiter)
    locked, release = asyncio.Event(), asyncio.Event()

    async def hold(transaction):
        await transaction.execute("UPDATE runs SET crashes = 0")
        locked.set()
        await release.wait()

    holding = other.store.commits.write(hold)
    await locked.wait()
    signalled = asyncio.ensure_future(rig.signal(run, "go", "late"))
    assert not (await asyncio.wait([signalled], timeout=0.3))[0]
    release.set()
    await holding
    assert (await signalled)["output"] == "late"


async def test_notifications_reach_other_processes_in_order(rig, other):
    heard, here = [], []

    async def is_listening():
        rig.store.notifications.publish("probe", 1)
        return heard

    with other.store.notifications.listen("probe", heard.append):
        await eventually(is_listening)
    tokens, heard, done = ["la", "la", "中\0\ud800" * 100] * 100, [], asyncio.Event()
    with (
        rig.store.notifications.listen("run", here.append),
        other.store.notifications.listen("run", lambda token: heard.append(token) if token else done.set()),
    ):
        for token in [*tokens, None]:
            rig.store.notifications.publish("run", token)
        await done.wait()
    assert (heard, here) == (tokens, [*tokens, None])


async def test_a_worker_is_alive_while_it_renews(rig, other):
    mine, theirs = rig.store.liveness, other.store.liveness
    await mine.join("w", 60)
    await asyncio.to_thread(mine.renew, "w")
    assert await theirs.is_alive("w", 60)
    assert not await theirs.is_alive("w", 0)
    await mine.leave("w")
    assert not await theirs.is_alive("w", 60)


async def test_lists_filter_and_page_within_a_tenant(rig):
    runs = [await queue(rig, name, id=f"id-{name}") for name in "abc"]
    await queue(rig, "a", caller=Caller(tenant="other"))

    async def names(**fields):
        return "".join(run.name for run in await rig.store.runs.newest(RunFilter(ME.tenant, **fields), 2))

    assert await names(statuses=["queued"], since=0.0, user=ME.user) == "cb"
    assert await names(before_uid=runs[1].uid) == await names(name="a") == await names(id_prefix="id-a") == "a"
    assert await rig.store.runs.due_queues(rig.clock.now()) == [("default", 0), ("other", 0)]
    assert await rig.store.runs.count(ME.tenant, "queued", 2) == 2


async def test_files_and_keys_are_scoped_to_their_owners(rig):
    store, blob = rig.store, Blob.of(bytes(range(256)), "image/png")
    await store.blobs.put("acme", "user:ann", blob)
    assert await store.blobs.get("acme", blob.digest) == blob.data
    assert [await store.owners.file_type("acme", blob.digest, user) for user in ("ann", "bob")] == ["image/png", None]
    with pytest.raises(NotFound):
        await store.blobs.get("other", blob.digest)
    text = await store.keys.create("acme", "ann", ["admin"])
    key = await store.keys.find(text)
    assert (await store.keys.all(), await store.keys.roles_of_holder(key.id)) == ([key], {"admin"})
    await store.keys.revoke(key.id)
    assert await store.keys.find(text) is None


async def test_processes_may_migrate_at_once_and_refuse_a_newer_store(tmp_path, store_url):
    stores = await asyncio.gather(*(open_store(store_url, tmp_path, Clock()) for _ in range(5)))
    await stores[0].commits.write(lambda transaction: transaction.execute("INSERT INTO schema_versions VALUES (999)"))
    for store in stores:
        await store.close()
    with pytest.raises(UsageError, match="schema version 999"):
        await open_store(store_url, tmp_path, Clock())


async def test_a_later_migration_is_applied_once_and_whole_or_not_at_all(rig, tmp_path):
    store, run = rig.store, await queue(rig, "a")
    folder = shutil.copytree(files("hames.store") / "migrations", tmp_path / "migrations")
    (folder / "0900_notes.sql").write_text("ALTER TABLE runs ADD COLUMN note TEXT")
    (folder / "0900_notes.sqlite.sql").write_text("UPDATE runs SET note = 'sqlite'")
    (folder / "0900_notes.postgres.sql").write_text("UPDATE runs SET note = 'postgres'")
    (folder / "0901_broken.sql").write_text("UPDATE missing SET note = ''")
    with pytest.raises(Exception, match="missing"):
        await migrate(store.database, store.commits, folder)
    (folder / "0901_broken.sql").unlink()
    for _ in range(2):
        await migrate(store.database, store.commits, folder)
    assert await store.database.read("SELECT uid, note FROM runs") == [(run.uid, store.database.dialect)]
