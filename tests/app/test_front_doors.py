"""The mounted API, callers that are not async, and the commands for threads and for many runs."""

import asyncio
import json
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from fastapi import FastAPI

import hames
from hames.testing import ScriptedModel
from support.server import Client

HOLD = "{dag: {name: hold, output: '{{ go }}'}, tasks: [{name: go, type: wait}]}"


@pytest.mark.parametrize("prefix", ["/hames", "/a/v1", "/v1"])
async def test_the_mounted_api_needs_a_key_under_any_prefix_and_an_open_runtime(project, new_key, prefix):
    project.write({"workflows/hold.yaml": HOLD})
    app, runtime, key = FastAPI(), hames.Runtime(project.folder), new_key("root", "admin")
    app.mount(prefix, runtime.asgi())
    async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url=f"http://app{prefix}") as http:
        assert (await http.get("/healthz")).status_code == 503
        for id in ("a/1", "a/2"):
            async with runtime:
                assert [
                    (await http.get(path)).status_code for path in ("/", "/console/app.js", "/v1/runs", "/mcp")
                ] == [200, 200, 401, 401]
                signed = {"headers": {"Authorization": f"Bearer {key}"}, "params": {"wait": 30}}
                await http.post("/v1/runs", json={"name": "hold", "id": id}, **signed)
                await http.post(f"/v1/runs/{id.replace('/', '%2F')}/signals/go", json="done", **signed)
                assert (await (await runtime.find(id)).show())["output"] == "done"


async def test_a_client_works_without_async_with_and_from_sync_code(project, new_key, serving):
    project.write({"workflows/one.yaml": "{dag: {name: one, output: 1}, tasks: [{name: a, type: value, value: 1}]}"})
    key = new_key("root", "admin")
    async with hames.Runtime(project.folder) as runtime, serving(runtime) as url:
        client = hames.Client(url, key)
        assert (await client.run("one"), await asyncio.to_thread(client.run_sync, "one")) == (1, 1)
        with pytest.raises(hames.UsageError) as refusal:
            await hames.Client(url, "wrong").run("one")
    assert refusal.value.code == "unauthorized" and key not in repr(client)


@hames.workflow
async def double(ctx: hames.Context, number: int) -> int:
    return await ctx.step("double", lambda: 2 * number, effect="read")


def test_sync_calls_come_from_many_threads(tmp_path):
    runtime, model = hames.Runtime(tmp_path), ScriptedModel(lambda request: request.prompt)
    agent = hames.Agent("echo", model=model)

    def call(number):
        return (
            runtime.run_sync(double.with_args(number)),
            model.ask_sync(str(number)),
            agent.run_sync(str(number)).output,
        )

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(call, range(24))) == [(2 * number, str(number), str(number)) for number in range(24)]
    with pytest.raises(hames.UsageError, match="no role"):
        runtime.acting_as("eve").run_sync(double.with_args(1))


async def test_sync_calls_work_where_a_loop_is_running_as_in_a_notebook(tmp_path):
    runtime = hames.Runtime(tmp_path)
    assert (runtime.run_sync(double.with_args(1)), ScriptedModel("Hi").ask_sync("Hi")) == (2, "Hi")
    async with runtime:
        assert await asyncio.to_thread(runtime.run_sync, double.with_args(2)) == 4
        with pytest.raises(hames.UsageError, match="await"):
            runtime.run_sync(double.with_args(3))


FORKING = """
    import os, sys
    import hames

    @hames.workflow
    async def whoami(ctx: hames.Context) -> int:
        return await ctx.step("pid", os.getpid, effect="once")

    runtime = hames.Runtime(".")
    assert runtime.run_sync(whoami) == os.getpid()
    children = []
    for _ in range(3):
        if (child := os.fork()) == 0:
            sys.exit(any(runtime.run_sync(whoami) != os.getpid() for _ in range(5)))
        children.append(child)
    assert runtime.run_sync(whoami) == os.getpid()
    print([os.waitpid(child, 0)[1] for child in children])
"""


def test_a_preloaded_runtime_survives_a_fork_and_exits_cleanly(project):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(FORKING)], cwd=project.folder, capture_output=True, text=True, timeout=60
    )
    assert (done.stdout, done.stderr) == ("[0, 0, 0]\n", "")
    assert [run["status"] for run in project.cli("list", "--json").json] == ["succeeded"] * 17


def test_cancel_and_retry_take_filters_and_ask_first(project):
    project.write({"workflows/hold.yaml": HOLD})
    for id, batch in (("a", "1"), ("b", "1"), ("c", "2")):
        project.cli("run", "hold", "--id", id, "--tag", f"batch={batch}", "--detach", check=True)

    def statuses(*filters):
        return {run["id"]: run["status"] for run in project.cli("list", "--json", *filters).json}

    unasked = project.cli("cancel", "--tag", "batch=1")
    assert (unasked.returncode, "Cancel 2 runs?" in unasked.stderr) == (2, True)
    assert project.cli("cancel", "--tag", "batch=1", "--yes").stdout == "2 runs fit: 2 cancelled.\n"
    assert statuses() == {"a": "cancelled", "b": "cancelled", "c": "queued"}
    assert project.cli("retry", "--name", "hold").stdout == "No run fits.\n"
    project.cli("retry", "--status", "cancelled", "-y", check=True)
    assert statuses("--tag", "batch=1") == {"a": "waiting", "b": "waiting"}
    assert [project.cli("cancel", *words).returncode for words in ((), ("a", "--name", "hold"))] == [2, 2]
    assert "twice" in project.cli("cancel", "--tag", "batch=1", "--tag", "batch=2", "--yes").stderr


def test_a_thread_is_imported_from_a_file_as_users_save_it_and_erased_with_its_user(project):
    messages = [{"role": "user", "content": "我的猫叫咪咪"}, {"role": "assistant", "content": "好的"}]
    saved = json.dumps(messages, ensure_ascii=False, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    project.write({"history.json": saved})
    for thread in ("one", "two"):
        project.cli("threads", "import", thread, "history.json", "--user", "ana", check=True)
    assert project.cli("threads", "show", "one", "--json").json == [
        each | {"index": n} for n, each in enumerate(messages)
    ]
    assert project.cli("threads", "search", "one", "咪咪").stdout == "0. user: 我的猫叫咪咪\n"
    assert project.cli("threads", "delete", "one").returncode == 2
    project.cli("threads", "delete", "one", "--yes", check=True)
    assert project.cli("threads", "list", "--json").json == [{"id": "two", "user": "ana"}]
    project.cli("erase", "--all-of", "ana", check=True)
    assert project.cli("threads", "list", "--json").json == []


async def test_a_stream_that_is_resumed_in_mid_reply_voids_its_text_and_gets_it_again(project, new_key, serving):
    has_spoken = asyncio.Event()

    class Stalling:
        async def complete(self, request):
            request.on_text("Hello")
            has_spoken.set()
            await asyncio.Event().wait()

    key, agent = new_key("root", "admin"), hames.Agent("support", model=hames.Model(provider=Stalling()))
    async with hames.Runtime(project.folder) as runtime, serving(runtime) as url, Client(url, key) as http:
        run = await runtime.start(agent.with_args("Hi"))
        await has_spoken.wait()
        for after, expected in ((None, ["token"]), (0, ["restart", "token"])):
            live = []
            async with http.events({"id": run.id}, after) as events:
                while "token" not in live:
                    live += [event["event"]] if (event := await anext(events))["id"] is None else []
            assert (live, event["data"]["text"]) == (expected, "Hello")
        await run.cancel()
