"""The `researcher` example: it runs, replays, and ends with the same files wherever it is killed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from hames.cli.examples import find_example
from hames.runs.recordings import recording_of, replay_today
from hames.testing import ScriptedModel
from support import researcher

COSTS = "westhaven,0.068\nnorthfield,0.076\neastmoor,0.097\n"
# The parent imports everything once and forks, so that each life starts in milliseconds.
DRIVER = """
    import asyncio, json, os, shutil, signal
    from pathlib import Path
    import hames.agents.loop, hames.agents.builtins.files, pydantic_monty
    from hames.runs.following import settle
    from hames.runs.recordings import recording_of, replay_today
    from hames.runs.service import RunService
    from hames.runtime.engine import Engine
    from hames.testing import ScriptedModel
    from support import researcher

    async def research(commits_left):
        def on_commit(run, events):
            nonlocal commits_left
            if (commits_left := commits_left - 1) == 0:
                os.kill(os.getpid(), signal.SIGKILL)

        async with Engine(".", models={"default": ScriptedModel(researcher.reply)}) as engine:
            engine.host.observers.append(on_commit)
            runs = RunService(engine)
            run = await settle(engine, await runs.start("researcher", message=researcher.QUESTION, id="r", thread="t"))
            values = await runs.workspaces.of_run("r")
            files = {path: (await runs.download(value)).decode() for path, value in values.items()}
            replayed = await replay_today(engine, await recording_of(engine, run))
            Path("ending").write_text(json.dumps([await runs.output(run), files, str(replayed.difference)]))

    def is_killed(commits):
        if (child := os.fork()) == 0:
            asyncio.run(research(commits))
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return status != 0

    for commits in range(1, 1000):
        shutil.rmtree(".hames", ignore_errors=True)
        if killed := is_killed(commits):
            assert not is_killed(-1)
        print(Path("ending").read_text(), flush=True)
        Path("ending").unlink()
        if not killed:
            break
"""


async def test_it_plans_fans_out_computes_reports_and_replays(project):
    find_example("researcher").copy_to(project.folder)
    project.models["default"] = ScriptedModel(researcher.reply)
    engine, runs = await project.engine(), await project.runs()
    assert (await engine.catalog()).warnings == []
    run = await project.run("researcher", message=researcher.QUESTION)
    files = await runs.workspaces.of_run(run["id"])
    assert run["output"] == "Westhaven was cheapest." and await runs.download(files["costs.csv"]) == COSTS.encode()
    assert len(files) == 5 and b"0.068" in await runs.download(files["report.md"])
    replayed = await replay_today(engine, await recording_of(engine, await project.record(run)))
    assert (replayed.difference, replayed.ending) == (None, None)


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_killed_at_each_commit_it_ends_with_the_same_files_and_replays(project):
    find_example("researcher").copy_to(project.folder)
    project.write({"driver.py": DRIVER})
    search = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    options = {"cwd": project.folder, "env": os.environ | {"PYTHONPATH": search}, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "driver.py"], **options)
    assert done.returncode == 0, done.stderr
    *killed, unharmed = map(json.loads, done.stdout.splitlines())
    assert unharmed[1]["costs.csv"] == COSTS and unharmed[2] == "None"
    print(f"killed at {len(killed)} points")
    assert len(killed) > 20 and all(ending == unharmed for ending in killed)
