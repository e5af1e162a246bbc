"""Fairness, draining, and processes that share one SQLite file."""

import asyncio
import os
import socket

import pytest

from hames.dispatch.worker import WorkerSettings
from hames.kernel.steps import Step
from hames.runs.caller import Caller
from hames.runs.starting import NewRun, create_run
from hames.server.http import serving
from hames.server.supervisor import listen
from support.rig import Rig, call

NO_POLLING = WorkerSettings(poll_s=3600)


class Held:
    """A program whose one step reports its tenant and then waits to be let go."""

    def __init__(self):
        self.entered = asyncio.Queue()
        self.let_go = asyncio.Semaphore(0)

    async def __call__(self, scope):
        async def hold():
            self.entered.put_nowait(scope.run.record.tenant)
            await self.let_go.acquire()

        await scope.step("hold", call(hold, effect="once"))
        return await scope.step("after", call(lambda: "done"))


async def flood(rig, held, tenant, count):
    rig.worker.take_all_runs()
    await asyncio.gather(*(rig.start(held, name="held", caller=Caller(tenant=tenant)) for _ in range(count)))


@pytest.mark.parametrize("flooded", [20, 300])
async def test_the_first_free_slot_goes_to_the_tenant_with_least_under_way(tmp_path, flooded):
    held = Held()
    async with Rig(tmp_path, settings=WorkerSettings(max_runs=4)) as rig:
        await flood(rig, held, "loud", flooded)
        assert [await held.entered.get() for _ in range(4)] == ["loud"] * 4
        await flood(rig, held, "quiet", 1)
        held.let_go.release()
        assert await held.entered.get() == "quiet"


async def test_a_tenant_at_its_limit_leaves_room_for_others(tmp_path):
    held = Held()
    async with Rig(tmp_path, settings=WorkerSettings(max_runs=10, max_runs_per_tenant=3)) as rig:
        await flood(rig, held, "loud", 100)
        await flood(rig, held, "quiet", 2)
        assert sorted([await held.entered.get() for _ in range(5)]) == ["loud"] * 3 + ["quiet"] * 2
        assert await rig.store.runs.count("loud", "queued", 1000) == 97
        for _ in range(102):
            held.let_go.release()
        assert [await held.entered.get() for _ in range(97)] == ["loud"] * 97


async def test_draining_finishes_the_step_in_flight_and_starts_no_other(rig):
    held = Held()
    run = await rig.start(held)
    await held.entered.get()
    draining = asyncio.create_task(rig.worker.drain(60))
    held.let_go.release()
    await draining
    assert [event.path for event in await rig.events(run.id, "step.done")] == ["hold"]
    assert (await rig.record(run.id)).status == "queued"
    await rig.restart()
    assert (await rig.settle(run.id))["output"] == "done"


async def test_a_draining_worker_still_hears_a_cancel(rig):
    held = Held()
    run = await rig.start(held)
    await held.entered.get()
    draining = asyncio.create_task(rig.worker.drain(3600))
    await rig.runs.cancel(run.id, force=True)
    await draining
    assert (await rig.record(run.id)).status == "cancelled"


async def test_work_and_tokens_cross_between_processes_with_no_poll(tmp_path):
    async def speak(attempt):
        for word in ("你好", "\ud800\n", "world"):
            attempt.emit("token", text=word)

    async def program(scope):
        await scope.wait_for_signal("go", "go")
        await scope.step("speak", Step("function", {}, speak))

    # Started together, so that each connects to the other.
    working, watching = await asyncio.gather(*(Rig(tmp_path, settings=NO_POLLING).__aenter__() for _ in range(2)))
    working.bodies["program"] = program
    working.worker.take_all_runs()
    run = await create_run(watching, NewRun("program", "python", "", {}), detach=True)
    heard = asyncio.Queue()
    with watching.store.notifications.listen(run.uid, heard.put_nowait):
        await watching.runs.signal(run.id, "go", None)
        hints = []
        while (await watching.record(run.id)).status != "succeeded" or len(list(filter(None, hints))) < 3:
            hints.append(await heard.get())
    assert [hint["text"] for hint in hints if hint] == ["你好", "\ud800\n", "world"]
    for rig in (working, watching):
        await rig.__aexit__()
    assert not list(tmp_path.glob("*-workers/*"))


async def test_a_process_that_does_not_read_slows_nobody_and_a_dead_one_is_cleared_away(tmp_path, tmp_path_factory):
    workers = tmp_path / "hames.db-workers"
    workers.mkdir()
    with socket.socket(socket.AF_UNIX) as frozen:
        address = tmp_path_factory.mktemp("f") / "s"
        frozen.bind(str(address))
        frozen.listen()
        (workers / "frozen.hints").symlink_to(address)
        (workers / "dead.hints").symlink_to(tmp_path / "gone" / "s")
        async with Rig(tmp_path) as rig:
            assert not (workers / "dead.hints").is_symlink()
            for _ in range(50):
                rig.store.notifications.publish("topic", "x" * 2**20)
                await asyncio.sleep(0)
            [peer] = rig.store.channel._peers.values()
            assert peer.transport.get_write_buffer_size() < 3 * 2**20


async def test_a_process_that_starts_to_serve_never_makes_the_shared_listener_block(server):
    listener = listen("127.0.0.1", 0)
    os.set_blocking(listener.fileno(), False)  # as the process that already serves has left it
    async with serving(server.node, listener):
        assert not os.get_blocking(listener.fileno())


async def test_keys_are_stored_hashed_and_the_first_is_made_once(rig, tmp_path):
    async with Rig(tmp_path) as other:
        firsts = await asyncio.gather(*(each.store.keys.create_first("t", "admin", ["admin"]) for each in (rig, other)))
    [text] = filter(None, firsts)
    key = await rig.store.keys.find(text)
    assert (key.tenant, key.user, key.roles) == ("t", "admin", ("admin",))
    assert not any(text[-32:].encode() in file.read_bytes() for file in tmp_path.glob("hames.db*") if file.is_file())
    await rig.store.keys.revoke(key.id)
    assert await rig.store.keys.find(text) is None
    assert await rig.store.keys.create_first("t", "admin", ["admin"]) is None
