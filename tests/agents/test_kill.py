"""A real process is killed after each commit of a conversation in turn, and a new one takes over."""

import json
import subprocess
import sys

import pytest

AGENT = """
    [agent]
    name = "support"
    tools = ["look", "pay"]
    context = { vectors = false }
"""
TOOLS = """
    from pathlib import Path
    import hames

    LEDGER = Path(__file__).parent.parent / "ledger"

    @hames.tool(effect="read")
    def look(number: int) -> str:
        return f"order {number} " * 30

    @hames.tool(effect="once", reconcile="find_payment")
    def pay(number: int) -> str:
        with LEDGER.open("a") as ledger:
            ledger.write(f"{number}\\n")
        return "paid"

    @hames.tool(effect="read")
    def find_payment(key: str, args: dict) -> dict:
        return {"happened": LEDGER.exists() and str(args["number"]) in LEDGER.read_text().split(), "output": "paid"}
"""
# The parent imports everything once and forks, so that each life starts in milliseconds.
DRIVER = """
    import asyncio, json, os, shutil, signal, sys, time
    from pathlib import Path
    import hames.agents.loop
    from hames.runs.following import settle
    from hames.runs.service import RunService
    from hames.runs.views import view
    from hames.runtime.engine import Engine
    from hames.testing import MovableClock, ScriptedModel

    def reply(request):
        if request.messages[0]["role"] == "system":
            return "A summary."
        if request.messages[-1]["role"] == "tool":
            Path("transcript").write_text(json.dumps([[each["role"], each["content"]] for each in request.messages]))
            return "Paid."
        number = int(request.prompt.split()[1])
        return [ScriptedModel.call("look", number=number), ScriptedModel.call("pay", number=number)]

    async def converse(commits_left, hours_later):
        def on_commit(run, events):
            nonlocal commits_left
            if (commits_left := commits_left - 1) == 0:
                os.kill(os.getpid(), signal.SIGKILL)

        model, clock = ScriptedModel(reply, context_window=1200), MovableClock(time.time() + 3600 * hours_later)
        async with Engine(".", models={"default": model}, clock=clock) as engine:
            engine.host.observers.append(on_commit)
            for turn in range(3):
                run = await RunService(engine).start("support", message=f"Pay {turn}", id=f"turn{turn}", thread="t")
                assert (await view(engine, await settle(engine, run)))["output"] == "Paid."

    def is_killed(commits, hours_later=0):
        if (child := os.fork()) == 0:
            asyncio.run(converse(commits, hours_later))
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return status != 0

    for commits in range(1, 1000):
        shutil.rmtree(".hames", ignore_errors=True)
        for name in ("ledger", "transcript"):
            Path(name).unlink(missing_ok=True)
        if killed := is_killed(commits):
            assert not is_killed(-1, hours_later=1)
        print(json.dumps([Path("ledger").read_text(), Path("transcript").read_text()]), flush=True)
        if not killed:
            break
"""


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_killed_at_every_step_it_resumes_to_the_same_transcript_with_no_repeated_effect(project):
    project.write({"agents/support.toml": AGENT, "tools/shop.py": TOOLS, "driver.py": DRIVER})
    done = subprocess.run([sys.executable, "driver.py"], cwd=project.folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    *killed, (ledger, transcript) = map(json.loads, done.stdout.splitlines())
    assert ledger == "0\n1\n2\n" and "A summary." in transcript
    print(f"killed at {len(killed)} points")
    assert len(killed) > 25 and all(ending == [ledger, transcript] for ending in killed)
