"""These count turns and bytes. How long things take is for the benchmarks."""

import asyncio
import hashlib
import os
import threading
import zlib
from contextlib import closing

import apsw
import pytest

import hames
from hames.definitions.templates.sandbox import TemplateProcess
from hames.kernel import host
from hames.store import commits
from support.server import Served


@pytest.fixture
def crowd(project, monkeypatch):
    """The workflow `many` wants far more threads than there are. Each step keeps its thread until it is let go."""
    monkeypatch.setattr(host, "IO_THREADS", 4)
    project.let_go, project.began = threading.Semaphore(0), []

    def slow(number):
        project.began.append(number)
        project.let_go.acquire(timeout=30)

    @hames.workflow
    async def many(ctx):
        await ctx.map(lambda number: ctx.step("slow", slow, number, effect="once"), range(100))

    project.objects = [many]
    yield project
    project.let_go.release(100)


async def test_a_call_that_waits_for_a_thread_has_no_intent_and_no_timeout_and_its_tenant_is_next(crowd, until):
    @hames.tool(effect="once", timeout=3)
    def instant() -> int:
        return len(crowd.began)

    @hames.workflow
    async def one(ctx):
        return await ctx.tool(instant)

    crowd.objects.append(one)
    await crowd.start("many")
    await until(lambda: len(crowd.began) == 4)
    async with Served(crowd) as server:
        other = await server.client(tenant="other")
        run = await other.start("one", wait=0.2)
        crowd.clock.advance("1h")
        assert "step.intent" not in (await other.get(f"/v1/runs/{run['id']}/journal")).text
        crowd.let_go.release()
        assert (await other.ok("GET", f"/v1/runs/{run['id']}", wait=10))["output"] == 4


async def test_a_cancel_leaves_no_doubt_about_steps_that_never_began(crowd, until):
    id = await crowd.start("many")
    await until(lambda: len(crowd.began) == 4)
    assert len((await crowd.cancel(id, force=True))["waits"]) == 4


async def test_tenants_take_turns_at_a_tool(project, until):
    order, turns = [], asyncio.Semaphore(0)

    @hames.tool(effect="read", concurrency=2)
    async def work(call: hames.ToolCall) -> None:
        order.append(call.tenant)
        await turns.acquire()

    @hames.workflow
    async def calls(ctx, count: int):
        await ctx.map(lambda _: ctx.tool("work"), range(count))

    project.objects = [work, calls]
    async with Served(project) as server:
        await (await server.client(tenant="big")).start("calls", {"count": 200}, wait=0.1)
        await (await server.client(tenant="small")).start("calls", {"count": 1}, wait=0.2)
        for _ in range(201):
            turns.release()
        await until(lambda: len(order) == 201)
    assert order.index("small") == 2


async def test_an_answer_stores_as_much_among_many_open_approvals_as_among_few(project):
    async def bytes_of_an_answer(count):
        run = await project.run("ask", {"items": list(range(count))})
        assert len(run["waits"]) == count
        sizes = "SELECT (SELECT SUM(length(data)) FROM events) + (SELECT SUM(length(data)) FROM blobs)"
        [(before,)] = await (await project.engine()).store.database.read(sizes)
        assert len((await project.approve(run, run["waits"][0]["id"]))["waits"]) == count - 1
        [(after,)] = await (await project.engine()).store.database.read(sizes)
        return after - before

    task = "{name: each, type: value, value: 1, approval: true, for_each: '{{ params.items }}', concurrency: 1000}"
    project.write({"workflows/ask.yaml": f"{{dag: {{name: ask}}, tasks: [{task}]}}"})
    assert await bytes_of_an_answer(600) < 1.2 * await bytes_of_an_answer(30)


async def test_a_page_of_runs_is_bounded_in_bytes(project):
    @hames.workflow
    async def large(ctx):
        return "x" * 3_000_000

    project.objects = [large]
    ids = {(await project.run("large"))["id"] for _ in range(5)}
    async with Served(project) as server:
        admin, pages = await server.client(), [{"next": None}]
        while len(pages) == 1 or pages[-1]["next"]:
            cursor = {"cursor": pages[-1]["next"]} if pages[-1]["next"] else {}
            pages.append(await admin.ok("GET", "/v1/runs", limit=500, **cursor))
    assert [len(page["items"]) for page in pages[1:]] == [2, 2, 1]
    assert {run["id"] for page in pages[1:] for run in page["items"]} == ids


async def test_slow_templates_and_large_files_stay_off_the_event_loop(project, monkeypatch):
    on_the_loop, watched = [], set()

    def watch(owner, name, is_heavy):
        function = getattr(owner, name)

        def watching(*args):
            if is_heavy(*args):
                watched.add(name)
                on_the_loop.extend([name] * (threading.current_thread() is threading.main_thread()))
            return function(*args)

        monkeypatch.setattr(owner, name, watching)

    @hames.tool(effect="once", display="{% for n in [1, 2] %}{{ n }}{% endfor %}")
    def render() -> hames.File:
        return hames.File(os.urandom(2_000_000))

    loop = "{% for n in range(3) %}{{ n }}{% endfor %}"
    tasks = f"[{{name: text, type: value, value: '{loop}'}}, {{name: file, type: tool, tool: render}}]"
    project.write({"workflows/a.yaml": f"{{dag: {{name: a, output: ['{{{{ file }}}}', '{loop}']}}, tasks: {tasks}}}"})
    project.objects = [render]
    watch(TemplateProcess, "_exchange", lambda *_: True)
    watch(hashlib, "sha256", lambda data=b"": len(data) > 10**6)
    watch(zlib, "compress", lambda data, *_: len(data) > 10**6)
    file, text = (await project.run("a"))["output"]
    assert (len(await (await project.engine()).store.blobs.get("default", file["file"])), text) == (2_000_000, "012")
    assert (on_the_loop, len(watched)) == ([], 3)


@pytest.mark.parametrize(("outage", "cause"), [("lock", "write lock"), ("disk", "disk is full")])
async def test_a_store_that_cannot_be_written_says_why_and_loses_nothing(project, monkeypatch, outage, cause):
    monkeypatch.setattr(commits, "PATIENCE_S", 0.5, raising=False)
    entered, release = asyncio.Event(), asyncio.Event()

    @hames.workflow
    async def flow(ctx):
        async def work():
            entered.set()
            await release.wait()
            return os.urandom(20_000).hex()

        return len(await ctx.step("work", work, effect="once"))

    project.objects = [flow]
    async with Served(project) as server:
        admin, writer = await server.client(), server.engine.store.database._writer
        run = await admin.start("flow", wait=0)
        await entered.wait()
        with closing(apsw.Connection(str(project.folder / ".hames/hames.db"))) as frozen:
            frozen.set_busy_timeout(5000)
            if outage == "lock":
                frozen.execute("BEGIN IMMEDIATE")
            else:
                await asyncio.sleep(0.1)
                writer.pragma("max_page_count", writer.pragma("page_count"))
            release.set()
            await asyncio.sleep(0.1)
            answers = asyncio.gather(admin.get("/healthz"), admin.post("/v1/runs", json={"name": "flow"}))
            for answer in await asyncio.wait_for(answers, 20):
                assert answer.status_code == 503 and cause in answer.json()["detail"]
            writer.pragma("max_page_count", 10**6)
        assert (await admin.settle(run))["output"] == 40_000
        assert len((await admin.ok("GET", "/v1/runs"))["items"]) == 1
        assert (await admin.get("/healthz")).status_code == 200
