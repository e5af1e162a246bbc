"""`hames serve` and `hames worker` as processes of their own, signalled and killed."""

import asyncio
import os
import re
import signal
from pathlib import Path

import pytest

from support.chat_server import ChatServer
from support.ledger import Ledger
from support.server import Client, Served, hames_process

pytestmark = pytest.mark.heavy

SERVE = ("serve", "--port", "0")


async def start_orders(client, count):
    runs = []
    for number in range(count):
        runs.append(await client.start("order", {"safe": number % 2 == 0}, wait=0))
    return runs


async def ended(process):
    return await asyncio.to_thread(process.wait)


async def test_500_runs_in_flight_outlive_sigkill_and_no_effect_doubles(project):
    async with Ledger() as ledger:
        project.write(ledger.files)
        async with hames_process(project, *SERVE) as first, Client(first.url, first.key) as client:
            runs = await start_orders(client, 500)
            await ledger.until(lambda: ledger.held == 500)
            first.kill()
        ledger.let_go.set()
        async with hames_process(project, *SERVE) as second, Client(second.url, first.key) as client:
            assert second.key is None
            assert [(await client.settle(run))["status"] for run in runs] == ["succeeded"] * 500
    assert (len(ledger.effects), set(ledger.effects.values())) == (1500, {1})


async def test_sigterm_lets_steps_in_flight_finish_and_a_worker_goes_on(project):
    async with Ledger() as ledger:
        project.write(ledger.files)
        async with hames_process(project, *SERVE) as server, Client(server.url, server.key) as client:
            runs = await start_orders(client, 4)
            await ledger.until(lambda: ledger.held == 4)
            async with client.events(runs[0]) as events:
                server.terminate()
                while "stopping" not in (project.folder / "process.log").read_text():
                    await asyncio.sleep(0.02)
                ledger.let_go.set()
                assert [event async for event in events][-1]["event"] == "run.parked"
            assert await ended(server) == 0
        assert ledger.requests == 8
        async with hames_process(project, "worker"):
            await ledger.until(lambda: len(ledger.effects) == 12)
    assert ledger.requests == 12  # none was sent again, or had to be looked up


async def test_sigterm_does_not_wait_past_its_bound_for_a_tool_that_never_returns(project):
    project.write(
        {
            "hames.toml": '[server]\nshutdown_grace = "100ms"',
            "workflows/stuck.py": """
                import threading, hames

                @hames.workflow
                async def stuck(ctx):
                    await ctx.step("hang", threading.Event().wait, effect="once")
            """,
        }
    )
    async with hames_process(project, *SERVE) as server, Client(server.url, server.key) as client:
        run = await client.start("stuck", wait=0)
        async with client.events(run) as events:
            while (await anext(events))["event"] != "step.intent":
                pass
        server.terminate()
        assert await ended(server) == 0
    assert project.cli("resume", run["id"], "--json").json["waits"][0]["kind"] == "in_doubt"


async def test_several_workers_share_a_port_fire_a_schedule_once_are_replaced_and_end_with_their_parent(project):
    async with Ledger() as ledger:
        ledger.let_go.set()
        schedule = "{name: order, schedule: {cron: '* * * * * *', overlap: allow, params: {safe: true}}}"
        project.write(ledger.files)
        async with hames_process(project, *SERVE, "--workers", "2") as server, Client(server.url, server.key) as client:
            run = await client.start("order", {"safe": True})
            project.write(
                {"workflows/order.yaml": ledger.files["workflows/order.yaml"].replace("{name: order}", schedule)}
            )
            await ledger.until(lambda: len(ledger.effects) >= 3 * 5)
            children = Path(f"/proc/{server.pid}/task/{server.pid}/children").read_text().split()
            workers = [pid for pid in children if b"spawn_main" in Path(f"/proc/{pid}/cmdline").read_bytes()]
            assert len(workers) == 2
            for pid in workers:
                os.kill(int(pid), signal.SIGKILL)
            async with Client(server.url, server.key) as fresh:
                assert (await fresh.settle(run))["status"] == "succeeded"
            server.kill()
            assert await asyncio.to_thread(server.stdout.read) == b""  # once its children, too, have ended
    assert set(ledger.effects.values()) == {1}
    assert all(re.fullmatch(rf"schedule:order:\d+T\d+Z|{run['id']}", order) for _, order in ledger.effects)


async def test_tokens_reach_a_stream_from_a_run_in_another_process(project):
    async with ChatServer("One two three four.") as model:
        project.write(
            {
                "hames.toml": f'[models.default]\nprovider = "openai"\nmodel = "m"\nbase_url = "{model.url}"',
                "workflows/tell.yaml": """
                    dag: {name: tell}
                    tasks: [{name: go, type: wait}, {name: say, type: llm, prompt_template: "{{ go }}"}]
                """,
            }
        )
        async with hames_process(project, "worker"), Served(project) as server:
            await server.engine.worker.drain(0)
            client = await server.client()
            run = await client.start("tell")
            async with client.events(run) as events:
                await client.ok("POST", f"/v1/runs/{run['id']}/signals/go", "count")
                tokens = [event["data"]["text"] async for event in events if event["event"] == "token"]
    assert "".join(tokens) == "One two three four."
