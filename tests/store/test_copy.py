import asyncio

import pytest

from hames.errors import Conflict, UsageError
from hames.store.drivers.schema import describe_tables
from hames.store.maintenance.backup import back_up, copy_to_postgres
from hames.store.store import open_store
from support.rig import Rig, call


@pytest.fixture
def store_url():
    return "sqlite:///hames.db"


@pytest.mark.heavy
async def test_waiting_runs_go_on_in_postgres(tmp_path, store_url, postgres):
    charges = []

    async def program(scope):
        text = await scope.step("charge", call(lambda: charges.append(1) or "\0\ud800" * 2000, effect="once", key="k"))
        await scope.sleep("nap", 3600)
        return [len(text), await scope.wait_for_signal("go", "go")]

    async with Rig(tmp_path, store_url) as old, Rig(tmp_path, postgres.new_database(), old.clock) as new:
        first = await old.run(program, name="order", thread="chat")
        held = await old.start(program, name="order", thread="chat")
        key = await old.store.keys.create("acme", "ann", ["admin"])
        with pytest.raises(Conflict, match="is using this store"):
            await copy_to_postgres(old.store, new.store, old.clock.now())
        await old.__aexit__()
        source = await open_store(store_url, tmp_path, old.clock)
        counts = await copy_to_postgres(source, new.store, old.clock.now())
        assert (counts["runs"], counts.keys()) == (2, (await describe_tables(source.database)).keys())
        with pytest.raises(Conflict, match="not empty"):
            await copy_to_postgres(source, new.store, old.clock.now())
        await source.close()
        await old.__aenter__()

        new.bodies = old.bodies
        assert await new.settle(first) == first
        for run in (first["id"], held.id):
            await new.settle(run)
            new.clock.advance("1h")
            assert (await new.signal(run, "go", "now"))["output"] == [4000, "now"]
        assert (charges, (await new.store.keys.find(key)).user) == ([1], "ann")


async def test_a_backup_taken_under_writes_is_whole_and_resumes(rig):
    async def busy(scope):
        for _ in range(200):
            await scope.step("tick", call(str, "x" * 3000))

    waiting = await rig.run(lambda scope: scope.wait_for_signal("go", "go"))
    started = await asyncio.gather(*(rig.start(busy, name="busy") for _ in range(3)))
    await back_up(rig.store.database.path, rig.folder / "backups" / "copy.db")
    assert [path.name for path in (rig.folder / "backups").iterdir()] == ["copy.db"]
    async with Rig(rig.folder, "sqlite:///backups/copy.db") as restored:
        restored.bodies = rig.bodies
        assert (await restored.signal(waiting, "go", 7))["output"] == 7
        assert {(await restored.settle(run.id))["status"] for run in started} == {"succeeded"}


async def test_a_backup_overwrites_nothing(rig):
    with pytest.raises(Conflict, match="exists"):
        await back_up(rig.store.database.path, rig.folder / "hames.db")
    with pytest.raises(UsageError, match="cannot write"):
        await back_up(rig.store.database.path, rig.folder / "hames.db" / "copy.db")
