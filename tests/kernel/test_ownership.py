import asyncio
import subprocess
import sys
import threading

import pytest

from hames.dispatch.worker import WorkerSettings
from hames.kernel.execution import MAX_CRASHES
from support.rig import Rig, call

BRIEF_LEASE = WorkerSettings(lease_s=1.0, poll_s=0.02)

POISONED_WORKER = """
import asyncio, os, pathlib, sys
from support.rig import Rig, call

async def deny(attempt):
    return {"happened": False}

async def poison(scope):
    fields = {"effect": "once", "reconcile": deny, "timeout_s": 600} if sys.argv[2] == "once" else {}
    await scope.step("die", call(os._exit, 9, **fields))

async def innocent(scope):
    return await scope.step("slow", call(asyncio.sleep, 0.3, "done"))

async def main():
    rig = Rig(pathlib.Path(sys.argv[1]))
    rig.bodies = {"poison": poison, "innocent": innocent}
    async with rig:
        rig.worker.take_all_runs()
        await asyncio.gather(*(rig.start(body, name=name, id=name) for name, body in rig.bodies.items()))
        for name in rig.bodies:
            while (run := await rig.settle(name))["status"] == "waiting":
                rig.clock.advance(700)
            print(run["status"], *(wait["kind"] for wait in run["waits"]))

asyncio.run(main())
"""


async def test_a_tool_that_blocks_past_the_lease_keeps_its_run(tmp_path):
    calls = []

    def block():
        calls.append(1)
        threading.Event().wait(2.5 * BRIEF_LEASE.lease_s)

    async def program(scope):
        await scope.step("block", call(block, effect="once"))

    async with Rig(tmp_path, settings=BRIEF_LEASE) as owner, Rig(tmp_path, settings=BRIEF_LEASE) as rival:
        rival.bodies["job"] = program
        rival.worker.take_all_runs()
        run = await owner.run(program, name="job")
        assert (run["status"], calls, (await owner.record(run)).epoch) == ("succeeded", [1], 1)


async def test_a_worker_that_lost_its_run_starts_no_effect(tmp_path):
    stalled, thaw, charges = asyncio.Event(), asyncio.Event(), []

    async def stall():
        if not stalled.is_set():
            stalled.set()
            await thaw.wait()

    async def program(scope):
        await scope.step("stall", call(stall))
        await scope.step("charge", call(charges.append, 5, effect="once"))

    async with Rig(tmp_path) as first, Rig(tmp_path) as second:
        record = await first.start(program, name="job")
        await stalled.wait()
        second.bodies["job"] = program
        await second.store.runs.take_from(first.worker.id, second.clock.now())
        assert (await second.settle(record.id))["status"] == "succeeded"
        events = len(await second.events(record.id))
        losing = first.worker.advancing(record.uid)
        thaw.set()
        await losing
        assert (charges, len(await second.events(record.id))) == ([5], events)


@pytest.mark.parametrize("effect", ["read", "once"])  # The effect parks between its attempts.
def test_a_run_that_keeps_killing_its_worker_is_blocked_and_its_neighbour_is_not(tmp_path, request, effect):
    command = [sys.executable, "-c", POISONED_WORKER, tmp_path, effect]
    for _ in range(MAX_CRASHES + 2):
        done = subprocess.run(command, cwd=request.config.rootpath / "tests", capture_output=True, text=True)
        if done.returncode != 9:
            break
    assert done.stdout.splitlines() == ["blocked crashing", "succeeded"], done.stderr
