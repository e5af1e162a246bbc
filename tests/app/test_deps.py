import asyncio
import contextlib
import json
from dataclasses import dataclass

import pytest

import hames
from hames.testing import MovableClock, ScriptedModel, replay


@dataclass
class Deps:
    token: str
    connection: dict


async def load_deps(run: hames.RunInfo) -> Deps:
    return Deps(f"token-of-{run.user}", {"password": "swordfish", "order": run.tags.get("order")})


@hames.tool(effect="once")
def pay(call: hames.ToolCall[Deps]) -> int:
    return len(call.deps.token)


def look_up(deps, connection):
    return connection["order"]


@hames.workflow
async def order(ctx: hames.Context[Deps]) -> list:
    found = await ctx.step("look", look_up, [{"nested": ctx.deps}], connection=ctx.deps.connection, effect="read")
    await ctx.wait("go")
    return [found, await ctx.run(pay.with_args())]


async def test_they_are_rebuilt_at_each_load_closed_and_never_stored(open_runtime, project):
    log = []

    @contextlib.asynccontextmanager
    async def managed(run):
        log.append(("open", run.id, run.name, run.user, run.tenant, run.thread))
        yield await load_deps(run)
        log.append("close")

    @hames.before_tool("pay")
    def check(call: hames.ToolCall[Deps]):
        log.append(call.deps.token)

    async with open_runtime(include=[order, check], deps=managed) as runtime:
        ana = runtime.acting_as("ana", ["customer"], tenant="acme")
        await (await ana.start(order, id="r", thread="t", tags={"order": "A17"})).settled()
    async with open_runtime(include=[order, check], deps=managed) as runtime:
        run = await runtime.acting_as("ana", ["customer"], tenant="acme").find("r")
        await run.signal("go")
        assert await run.result() == ["A17", len("token-of-ana")]
        journal = json.dumps([event.data async for event in run.events(after=-1)])
    opened = ("open", "r", "order", "ana", "acme", "t")
    assert log == [opened, "close", opened, "token-of-ana", "close"]
    assert "token-of" not in journal and "swordfish" not in journal

    project.cli("export", "r", "--tenant", "acme", "--to", "r.json", check=True)
    replayed = await asyncio.to_thread(replay, project.folder / "r.json", project.folder, include=[order, check])
    assert (replayed, len(log)) == (["A17", 12], 5)


async def test_a_failure_to_build_them_is_shown_and_retried_and_leaves_the_waits_alone(open_runtime):
    clock, is_down = MovableClock(), False

    async def flaky(run):
        if is_down:
            raise ConnectionError("the vault is down")
        return await load_deps(run)

    @hames.workflow
    async def nap(ctx: hames.Context) -> None:
        await ctx.gather(ctx.sleep("1h"), ctx.wait("go"))

    async with open_runtime(deps=flaky, clock=clock) as runtime:
        run = await runtime.start(nap)
        [timer] = [wait for wait in (await run.settled())["waits"] if wait["kind"] == "timer"]
        is_down = True
        await run.signal("go")
        async for event in run.events():
            if event.kind == "wait.opened" and event.path == ":deps":
                break
        while len(waits := (shown := await run.show())["waits"]) < 2 or shown["status"] != "waiting":
            await asyncio.sleep(0.01)
        assert waits[0] == timer and "the vault is down" in waits[-1]["message"]
        is_down = False
        clock.advance("1h")
        assert await run.result() is None


async def test_a_process_without_the_function_leaves_the_run_alone_and_can_cancel_it(open_runtime):
    async with open_runtime(include=[order], deps=load_deps) as runtime:
        for id in ("kept", "cancelled"):
            await (await runtime.start(order, id=id)).settled()
    async with open_runtime(include=[order], worker=True) as runtime:
        for id in ("kept", "cancelled"):
            await (run := await runtime.find(id)).signal("go")
        assert "dependencies" in (await run.settled())["waits"][-1]["message"]
        await run.cancel()
        assert (await run.settled())["status"] == "cancelled"
        assert (await (await runtime.find("kept")).show())["status"] == "queued"
        with pytest.raises(hames.RunError, match="takes dependencies"):
            await runtime.run(pay.with_args())
    async with open_runtime(include=[order], deps=load_deps) as runtime:
        assert await (await runtime.find("kept")).result() == [None, len("token-of-local")]


PROJECT = """
    import hames

    @hames.deps
    async def load(run: hames.RunInfo) -> str:
        return f"hello {run.user} {run.tags['order']}"

    @hames.workflow
    async def greet(ctx: hames.Context[str]) -> str:
        return await ctx.step("say", lambda: ctx.deps.upper(), effect="read")
"""


def test_a_project_marks_one_function_and_a_fork_keeps_the_tags(project):
    project.write({"workflows/greet.py": PROJECT, "workflows/again.py": "from .greet import load"})
    first = project.cli("run", "greet", "--user", "ana", "--tag", "order=A17", "--id", "r", "--json").json
    forked = project.cli("fork", "r", "--at", "say", "--json").json
    assert [(run["output"], run["tags"]) for run in (first, forked)] == [("HELLO ANA A17", {"order": "A17"})] * 2
    project.write({"workflows/again.py": PROJECT.replace("greet", "other")})
    assert "only one function" in project.cli("check").stderr


async def test_an_agent_with_no_project_takes_a_value():
    model = ScriptedModel(ScriptedModel.call("pay"), lambda request: request.prompt)
    assert (await hames.Agent("a", model=model, tools=[pay]).run("Hi", deps=Deps("12345", {}))).output == "5"


def test_a_value_in_place_of_a_function_is_refused(tmp_path):
    with pytest.raises(hames.UsageError, match="RunInfo"):
        hames.Runtime(tmp_path, deps=Deps("token", {}))
    with pytest.raises(hames.UsageError, match="asynccontextmanager"):
        hames.deps(contextlib.contextmanager(lambda run: (yield)))


async def test_a_cancel_does_not_wait_for_a_function_that_hangs(open_runtime):
    has_begun = asyncio.Event()

    async def hanging(run):
        has_begun.set()
        await asyncio.Event().wait()

    async with open_runtime(deps=hanging, clock=MovableClock()) as runtime:
        run = await runtime.start(order)
        await has_begun.wait()
        await run.cancel()
        assert (await run.settled())["status"] == "cancelled"


async def test_a_signal_that_comes_while_they_are_built_is_not_lost(open_runtime):
    loads, may_finish = asyncio.Queue(), asyncio.Semaphore(1)

    async def slow(run):
        loads.put_nowait(run.id)
        await may_finish.acquire()

    @hames.workflow
    async def both(ctx: hames.Context) -> list[int]:
        return await ctx.gather(ctx.wait("a"), ctx.wait("b"))

    async with open_runtime(deps=slow) as runtime:
        await (run := await runtime.start(both)).settled()
        await run.signal("a", 1)
        await loads.get(), await loads.get()
        await run.signal("b", 2)
        async for event in run.events():
            if event.kind == "mail.signal" and event.data["name"] == "b":
                may_finish.release()
        assert await run.result() == [1, 2]


async def test_a_leaked_cancellation_is_a_failure_like_any_other_and_a_hanging_cleanup_is_cut_off(
    open_runtime, monkeypatch
):
    monkeypatch.setattr("hames.kernel.execution.UNWIND_GRACE_S", 0.05)
    clock, loads = MovableClock(), []

    @contextlib.asynccontextmanager
    async def troubled(run):
        loads.append(run.id)
        if len(loads) == 1:
            raise asyncio.CancelledError
        yield Deps("12345", {})
        await asyncio.Event().wait()

    async with open_runtime(deps=troubled, clock=clock) as runtime:
        run = await runtime.start(pay.with_args())
        async for event in run.events():
            if event.kind == "run.parked":
                clock.advance(2)
        assert (await run.result(), len(loads)) == (5, 2)
