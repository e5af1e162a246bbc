import asyncio
import errno
import io
import itertools
import signal
import sys
import tracemalloc
import zipfile
from pathlib import Path

import pytest

from hames.definitions.settings import ArchiveSettings
from hames.errors import ArchiveError, Conflict, NotFound, OutcomeUnknown
from hames.journal.blobs import Blob
from hames.journal.values import File
from hames.runs.caller import Caller
from hames.runs.views import view
from hames.store.archive.buckets import open_bucket
from hames.store.archive.bundles import Bundle, key_of
from hames.store.archive.mover import archive_run, archive_runs
from hames.store.maintenance.archiving import keep_archiving
from hames.store.maintenance.erasure import erase_run, erase_user, prune
from hames.store.tables.blobs import hold_blobs
from hames.store.tables.runs import RunFilter
from hames.testing import ScriptedModel
from support.rig import ME, call
from support.stores import eventually

FOLDER = ArchiveSettings(url="cold")
LARGE = "中\0\ud800\n" * 2000


@pytest.fixture(autouse=True)
def with_archive(rig):
    use_archive(rig, FOLDER)


def use_archive(rig, settings):
    rig.store.archive.bucket = open_bucket(settings, rig.folder)
    rig.store.archive.open_bucket = lambda: rig.store.archive.bucket


async def report(scope):
    text = await scope.step("write", call(lambda: LARGE + scope.run.request["params"].get("about", "")))
    return {"text": text, "file": await scope.step("draw", call(lambda: File(bytes(range(256)))))}


async def archive_all(rig):
    return await archive_runs(rig.store, rig.clock.now() + 1)


async def count(rig, rows):
    return (await rig.store.database.read(f"SELECT COUNT(*) FROM {rows}"))[0][0]


async def everything(rig, run):
    shown = await view(rig, await rig.record(run))
    return shown, await rig.events(run), await rig.store.blobs.get(ME.tenant, shown["output"]["file"]["file"])


def objects(rig):
    return [path for path in (rig.folder / "cold").rglob("*") if path.is_file()]


@pytest.mark.parametrize("where", ["folder", pytest.param("s3", marks=pytest.mark.heavy)])
async def test_an_archived_run_leaves_the_store_reads_the_same_and_can_be_erased(rig, where, s3_if_wanted):
    use_archive(rig, ArchiveSettings(**s3_if_wanted.archive) if s3_if_wanted else FOLDER)
    run = await rig.run(report, name="report", id="r1")
    before, record = await everything(rig, run), await rig.record(run)
    assert (await archive_all(rig), await archive_all(rig)) == (1, 0)
    assert (await count(rig, "events"), await count(rig, "blobs WHERE length(data) > 0")) == (0, 1)  # its output
    assert await everything(rig, run) == before
    assert [event.seq for event in await rig.store.journals.read(record.uid, 1, 2)] == [1, 2]
    assert await rig.store.runs.newest(RunFilter(ME.tenant), 5) == [record]
    assert (await rig.start(report, name="report", id="r1")).uid == record.uid

    await erase_run(rig.store, record)
    assert [await count(rig, table) for table in ("runs", "blobs", "blob_holders", "archive_deletions")] == [0] * 4
    with pytest.raises(ArchiveError):
        await rig.store.archive.bucket.get(key_of(record.uid, record.next_seq))


@pytest.fixture
def s3_if_wanted(request, where):
    return request.getfixturevalue("s3") if where == "s3" else None


@pytest.mark.heavy
async def test_wrong_s3_credentials_move_nothing(rig, s3):
    use_archive(rig, ArchiveSettings(**s3.archive | {"secret_access_key": "wrong-secret"}))
    await rig.run(report)
    with pytest.raises(ArchiveError, match=r"s3://hames/archive.*403") as raised:
        await archive_all(rig)
    assert "wrong-secret" not in str(raised.value)
    assert await count(rig, "runs WHERE archived_seq > 0") == 0


@pytest.mark.heavy
@pytest.mark.parametrize("step", ["writing", "uploaded", "verified", "deleting", "committed"])
async def test_killing_the_archiver_loses_nothing(rig, step):
    run = await rig.run(report)
    before = await everything(rig, run)
    script = Path(__file__).with_name("dying_archiver.py")
    archiver = await asyncio.create_subprocess_exec(sys.executable, script, rig.url, step, cwd=rig.folder)
    assert await archiver.wait() == -signal.SIGKILL
    assert await everything(rig, run) == before
    assert await archive_all(rig) == (step != "committed")
    assert (await everything(rig, run), await count(rig, "events")) == (before, 0)
    await erase_run(rig.store, await rig.record(run))
    assert objects(rig) == []


async def test_only_old_finished_runs_move(rig):
    def lost():
        raise OutcomeUnknown("no reply")

    await rig.run(report)
    await rig.run(lambda scope: scope.wait_for_signal("go", "go"))
    in_doubt = await rig.cancel(await rig.run(lambda scope: scope.step("pay", call(lost, effect="once"))))
    rig.clock.advance("2d")
    await rig.run(report)
    assert await archive_runs(rig.store, rig.clock.now() - 86_400) == 1
    assert await count(rig, "blobs WHERE length(data) = 0") == 0  # the young run holds the same ones
    assert await prune(rig.store, rig.clock.now() - 86_400) == 1
    with pytest.raises(Conflict, match="in doubt"):
        await erase_run(rig.store, await rig.record(in_doubt))


async def test_a_run_retried_during_or_after_its_move_goes_on(rig):
    script, effects = [ValueError("once"), ValueError("twice")], []

    def flaky():
        if script:
            raise script.pop()

    async def program(scope):
        await scope.step("charge", call(effects.append, 1, effect="once"))
        output = await report(scope)
        await scope.step("flaky", call(flaky))
        return output

    run = await rig.run(program)
    stale = await rig.record(run)
    await rig.retry(run)
    assert not await archive_run(rig.store, stale)
    assert await archive_all(rig) == 1
    assert ((await rig.retry(run))["output"]["text"], effects) == (LARGE, [1])
    before = await everything(rig, run)
    assert await archive_all(rig) == 1
    assert (await everything(rig, run), await count(rig, "events")) == (before, 0)


async def test_an_upload_that_reads_back_wrong_deletes_nothing(rig):
    run, bucket = await rig.run(report), rig.store.archive.bucket
    put = bucket.put
    bucket.put = lambda key, data: put(key, data[:-30])
    with pytest.raises(ArchiveError, match="damaged"):
        await archive_all(rig)
    assert await count(rig, "events") == (await rig.record(run)).next_seq


async def test_a_write_that_fails_leaves_no_file(rig, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    await rig.run(report)
    monkeypatch.setattr("hames.store.archive.buckets.os.fsync", full)
    with pytest.raises(ArchiveError, match="No space"):
        await archive_all(rig)
    assert objects(rig) == []


def zipped(data, **claims):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as bundle:
        bundle.writestr("events.jsonl", data)
        for name, value in claims.items():
            setattr(bundle.infolist()[0], name, value)
    return packed.getvalue()


def test_a_bundle_with_any_byte_wrong_reads_the_same_or_is_damaged():
    sound = zipped(data := b"abc" * 50)
    for place, byte in itertools.product(range(len(sound)), (0, 1, 12, 14, 255)):
        try:
            assert Bundle("key", sound[:place] + bytes([byte]) + sound[place + 1 :]).read("events.jsonl") == data
        except ArchiveError as error:
            assert error.code == "archive_damaged"


def test_a_bundle_is_never_unpacked_past_the_size_that_it_claims():
    bundle = Bundle("key", zipped(bytes(20 * 2**20), file_size=10))
    tracemalloc.start()
    try:
        with pytest.raises(ArchiveError, match="damaged"):
            bundle.events()
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("page_size", [1, 2])
async def test_a_run_that_cannot_move_holds_back_no_other(rig, monkeypatch, page_size):
    monkeypatch.setattr("hames.store.archive.mover.RUNS_AT_ONCE", page_size)
    runs, bucket = [await rig.record(await rig.run(report)) for _ in range(5)], rig.store.archive.bucket
    put, first = bucket.put, min(runs, key=lambda run: (run.ended_at, run.uid))
    bucket.put = lambda key, data: put(key, b"" if first.uid in key else data)
    with pytest.raises(ArchiveError, match=first.uid):
        await archive_all(rig)
    assert await count(rig, "runs WHERE archived_seq > 0") == 4


async def test_without_its_archive_a_run_still_shows_and_its_events_say_what_is_missing(rig):
    run = await rig.run(report)
    await archive_all(rig)
    objects(rig)[0].unlink()
    assert await rig.settle(run) == run
    with pytest.raises(ArchiveError, match="cold"):
        await rig.events(run)
    await rig.restart()
    with pytest.raises(ArchiveError, match=r"\[archive\]"):
        await rig.events(run)


async def test_a_blob_outlives_the_archived_run_that_it_came_from(rig):
    run = await rig.run(report)
    digest = run["output"]["file"]["file"]
    await archive_all(rig)
    fork = await rig.record(await rig.run(lambda scope: scope.wait_for_signal("go", "go")))
    await rig.store.commits.write(lambda transaction: hold_blobs(transaction, ME.tenant, fork.uid, [digest]))
    await erase_run(rig.store, await rig.record(run))
    assert (await rig.store.blobs.get(ME.tenant, digest), objects(rig)) == (bytes(range(256)), [])


async def test_erasing_a_user_leaves_no_trace_and_spares_others(rig):
    ann, bob, private = Caller("ann-private"), Caller("bob"), {"about": "ann-private"}
    await rig.run(report, params=private, caller=ann, thread="hers")
    kept = await rig.run(report, caller=bob)
    await archive_all(rig)
    await rig.run(report, params=private, caller=ann, thread="hers")
    waiting = await rig.run(lambda scope: scope.wait_for_signal("go", "go"), caller=ann)
    await rig.store.blobs.put(ME.tenant, "user:ann-private", upload := Blob.of(b"passport"))
    key = await rig.store.keys.create(ME.tenant, ann.user, [])
    with pytest.raises(Conflict, match=waiting["id"]):
        await erase_user(rig.store, ME.tenant, ann.user)
    assert await count(rig, "runs") == 4

    await rig.cancel(waiting)
    assert await erase_user(rig.store, ME.tenant, ann.user) == 3
    assert (await rig.store.keys.find(key), await count(rig, "threads"), len(objects(rig))) == (None, 0, 1)
    with pytest.raises(NotFound):
        await rig.store.blobs.get(ME.tenant, upload.digest)
    assert (await everything(rig, kept))[0] == kept
    assert [
        path for path in rig.folder.glob("hames.db*") if path.is_file() and b"ann-private" in path.read_bytes()
    ] == []


async def test_a_thread_goes_on_from_archived_turns_and_goes_with_its_user(project, rig):
    url = rig.url.replace("sqlite:///", "sqlite:///../")
    settings = f'store = "{url}"\n[archive]\nurl = "../cold"'
    project.write({"hames.toml": settings, "agents/chat.yaml": "agent: {name: chat, instructions: Be brief}"})
    project.models["default"] = model = ScriptedModel("Hi", "Yes", "Bye")
    for message in ("One", "Two", "Three"):
        await project.run("chat", message=message, thread="t")
        assert await archive_all(rig) == 1
    assert [message["content"] for message in model.requests[-1].messages[1:]] == ["One", "Hi", "Two", "Yes", "Three"]
    assert await erase_user(rig.store, ME.tenant, ME.user) == 3
    assert (await count(rig, "thread_blocks"), objects(rig)) == (0, [])


async def test_an_erased_run_s_keyed_effect_is_still_not_repeated(rig):
    charges = []

    async def program(scope):
        return await scope.step("charge", call(lambda: charges.append(1) or "card 4242", effect="once", key="order"))

    await erase_run(rig.store, await rig.record(await rig.run(program)))
    again = await rig.run(program)
    assert (again["status"], again["output"], charges) == ("succeeded", None, [1])


async def test_an_erasure_that_could_not_reach_the_archive_is_finished_later(rig):
    run, bucket = await rig.run(report), rig.store.archive.bucket
    await archive_all(rig)

    async def refuse(prefix):
        raise ArchiveError("down")

    bucket.delete_under = refuse
    with pytest.raises(ArchiveError):
        await erase_run(rig.store, await rig.record(run))
    del bucket.delete_under
    await prune(rig.store, 0.0)
    assert objects(rig) == []


async def test_archiving_goes_on_while_the_bucket_refuses_deletes(rig, monkeypatch):
    async def refuse(prefix):
        raise ArchiveError("access denied")

    await rig.run(report)
    await archive_runs(rig.store, rig.clock.now())
    monkeypatch.setattr(rig.store.archive.bucket, "delete_under", refuse)
    rig.clock.advance("29d")
    await rig.run(report)
    rig.clock.advance("2d")
    duty = asyncio.create_task(keep_archiving(rig.store, ArchiveSettings(url="cold", retention="30d"), rig.clock))

    async def is_archived():
        return not await count(rig, "events")

    await eventually(is_archived)
    duty.cancel()
    assert await count(rig, "runs") == 1


async def test_workers_archive_and_prune_in_the_background(rig):
    await rig.run(report)
    duty = asyncio.create_task(keep_archiving(rig.store, ArchiveSettings(url="cold", retention="30d"), rig.clock))

    async def after(duration, rows):
        async def is_gone():
            rig.clock.advance("10m")
            return not await count(rig, rows)

        rig.clock.advance(duration)
        await eventually(is_gone)
        return await count(rig, "runs")

    assert await after("1d", "events") == 1
    assert await after("30d", "runs") == 0
    duty.cancel()
