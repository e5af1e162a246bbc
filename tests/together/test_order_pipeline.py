"""The shipped example, through a real server, and in real processes that are killed around each commit."""

import asyncio
import json
import os
import subprocess
import sys
import textwrap

import pytest

from hames.cli.examples import find_example
from support.server import Client, hames_process
from support.stores import eventually

SHIPPED, UNDONE = ["reserve", "charge", "ship"], ["reserve", "charge", "refund", "release"]
# The parent imports everything once and forks, so that each life starts in milliseconds.
DRIVER = """
    import asyncio, json, os, signal, sys, time
    from pathlib import Path
    from hames.runs.service import RunService
    from hames.runs.webhooks import receive_webhook
    from hames.runtime.engine import Engine
    from hames.testing import MovableClock
    from send_order import signed

    async def live(order, moments_left, hours_later):
        def pass_moment():
            nonlocal moments_left
            if (moments_left := moments_left - 1) == 0:
                os.kill(os.getpid(), signal.SIGKILL)

        async def transact(work):
            pass_moment()
            result = await sound(work)
            pass_moment()
            return result

        async with Engine(".", clock=(clock := MovableClock())) as engine:
            sound, engine.store.database.transact = engine.store.database.transact, transact
            run = await receive_webhook(engine, "checkout", *signed(order, sys.argv[1]))
            clock.advance(3600 * hours_later)  # By then a call that was cut off can no longer land.
            while (shown := await RunService(engine).settled(run.id))["ended_at"] is None:
                assert shown["status"] != "blocked", shown
            engine.store.database.transact = sound
            print(json.dumps([order, shown["status"], len(shown["children"])]), flush=True)

    def is_killed(*args):
        if (child := os.fork()) == 0:
            asyncio.run(live(*args))
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return status != 0

    for moment in range(1, 1000):
        if not is_killed(f"order{moment}", moment, 0):
            break
        assert not is_killed(f"order{moment}", 0, 1)
"""


@pytest.fixture
def shop(project):
    settings = (project.folder / "hames.toml").read_text()
    (project.folder / "hames.toml").unlink()
    find_example("order_pipeline").copy_to(project.folder)
    project.write({"hames.toml": settings})

    def entries(order):
        ledger = map(json.loads, (project.folder / "ledger.jsonl").read_text().splitlines())
        return [entry["what"] for entry in ledger if entry["order"] == order]

    return entries


@pytest.mark.heavy
@pytest.mark.parametrize("store_url", ["sqlite:///hames.db"])
@pytest.mark.parametrize(("country", "status", "entries"), [("SE", "succeeded", SHIPPED), ("AQ", "failed", UNDONE)])
async def test_a_kill_before_or_after_any_commit_leaves_the_ledger_balanced(project, shop, country, status, entries):
    command = [sys.executable, "-c", textwrap.dedent(DRIVER), country]
    done = subprocess.run(command, cwd=project.folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    orders = list(map(json.loads, done.stdout.splitlines()))
    assert len(orders) > 20
    assert [[*ending, shop(order)] for order, *ending in orders] == [[status, 1, entries]] * len(orders)


async def test_a_signed_webhook_is_shipped_once(project, shop):
    def send(url):
        command, env = [sys.executable, "send_order.py", "A20"], os.environ | {"HAMES_URL": url, "no_proxy": "*"}
        return json.loads(subprocess.check_output(command, cwd=project.folder, env=env))

    async with hames_process(project, "serve", "--port", 0) as server, Client(server.url, server.key) as client:
        first, again = await asyncio.gather(*(asyncio.to_thread(send, server.url) for _ in range(2)))

        async def output():
            return (await client.settle(first))["output"]

        assert (await eventually(output), again, shop("A20")) == ("Order A20 is on its way as SE-A20", first, SHIPPED)


async def test_the_command_line_follows_a_tree_and_cancels_it(project, shop):
    params = [f"-p{pair}" for pair in ("order=A19", "customer=kim", "item=piano", "country=SE")]
    waiting = project.cli("run", "checkout", *params, "--id", "A19", "--priority", 3, "--start-at", "10ms", "--json")
    [child] = waiting.json["children"]
    assert (waiting.returncode, waiting.json["priority"], child["status"]) == (3, 3, "waiting")
    assert f"hames show {child['id']}" in project.cli("show", "A19").stdout
    assert project.cli("cancel", "A19", "--json").json["children"][0]["status"] == "cancelled"
    assert shop("A19") == UNDONE
    replayed = project.cli("replay", "A19", "--json").json
    assert [(each["run"], each["same"]) for each in (replayed, *replayed["children"])] == [
        ("A19", True),
        (child["id"], True),
    ]
    shown = project.cli("show", child["id"]).stdout
    assert "being packed" in shown and "A19" in shown
