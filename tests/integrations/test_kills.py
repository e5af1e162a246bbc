"""Each framework's shop in real processes, which are killed just after every commit and every effect."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from support.adapted import FRAMEWORKS

# The parent imports everything once and forks, so that each life starts in milliseconds.
DRIVER = """
    import asyncio, gc, json, os, signal, sys
    from support.adapted import World, shop
    from hames.runs.recordings import replay_tree
    from hames.runs.service import RunService
    from hames.runtime.engine import Engine
    from hames.testing import MovableClock

    agent = shop(sys.argv[1], world := World("."), own_pause=True)

    async def live(id, fatal=None, moments_left=0):
        def pass_moment(kind):
            nonlocal moments_left
            if kind == fatal and (moments_left := moments_left - 1) == 0:
                os.kill(os.getpid(), signal.SIGKILL)

        async def transact(work):
            result = await sound(work)
            pass_moment("commit")
            return result

        world.on_entry = lambda entry: entry.startswith("effect") and pass_moment("effect")
        async with Engine(".", clock=MovableClock(), objects=[agent]) as engine:
            sound, engine.store.database.transact = engine.store.database.transact, transact
            runs, doubts = RunService(engine), 0
            run = await runs.start("shop", message="A1 broke", id=id)
            events = await engine.store.journals.read(run.uid)
            recorded = sum(event.kind == "step.done" and event.data["type"] == "model" for event in events)
            earlier = len(world.entries("model"))
            while (shown := await runs.settled(id))["ended_at"] is None:
                wait = shown["waits"][0]
                if wait["kind"] == "approval":
                    await runs.approve(id, wait["id"], True)
                    continue
                assert wait["kind"] == "in_doubt", shown
                doubts += (happened := bool(world.entries(f"effect {wait['tool']}")))
                await runs.resolve(id, wait["id"], *(("done", "refunded A1") if happened else ("retry", None)))
            engine.store.database.transact = sound
            [replay] = await replay_tree(engine, await runs.find(id))
            calls = recorded + len(world.entries("model")) - earlier
            same = replay.to_json()["same"]
            print(json.dumps([shown["output"], world.entries("effect"), same, calls, doubts]), flush=True)

    def is_killed(*args):
        if (child := os.fork()) == 0:
            asyncio.run(live(*args))
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return status != 0

    asyncio.run(live("unharmed"))
    gc.freeze()
    # They are counted apart, since the number of commits before an effect varies from life to life.
    for kind in ("commit", "effect"):
        for moment in range(1, 1000):
            world.file.unlink()
            if not is_killed(f"{kind}{moment}", kind, moment):
                break
            assert not is_killed(f"{kind}{moment}")
"""


@pytest.mark.heavy
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_no_kill_repeats_an_effect_or_a_finished_model_call(tmp_path, framework):
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    }
    command = [sys.executable, "-c", textwrap.dedent(DRIVER), framework]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr
    unharmed, *lives = map(json.loads, done.stdout.splitlines())
    assert unharmed[:3] == ["Billing: refunded A1", ["effect reserve A2", "effect refund A1"], True]
    assert len(lives) > 10
    assert [life[:4] for life in lives] == [unharmed[:4]] * len(lives)
    assert sum(life[4] for life in lives) >= 2  # Each effect was cut off from its record.
