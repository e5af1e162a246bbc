import pytest

import hames
from hames.runs.recordings import recording_of, replay_today
from hames.testing import ScriptedModel


@hames.workflow
async def tally(ctx, seen: list[int] = []):  # noqa: B006
    if (number := await ctx.wait("add")) is not None:
        await ctx.tool("charge")
        await ctx.llm("Count.")
        await ctx.continue_as_new({"seen": [*seen, number]})
    return seen


@pytest.fixture(autouse=True)
def workflows(project, shop):
    project.objects.append(tally)
    project.models["default"] = ScriptedModel(lambda request: "fine")


async def test_generations_keep_the_id_the_signals_and_the_spending(project, shop):
    id, runs = await project.start("tally", detach=True), await project.runs()
    for number in range(4):
        await runs.signal(id, "add", number)
    assert (await project.settle(id))["generation"] == 5
    await project.restart()
    run = await project.signal(id, "add")
    assert (run["id"], run["output"], len(set(shop.keys))) == (id, [0, 1, 2, 3], 4)
    events = await project.events(run)
    assert [event.seq for event in events] == list(range(len(events)))
    calls = [event.data["usage"]["input_tokens"] for event in events if event.data.get("type") == "model"]
    assert (len(calls), sum(calls)) == (4, run["usage"]["input_tokens"])
    assert len(await (await project.engine()).store.journals.current(await project.record(run))) < 10


async def test_the_limits_on_events_and_signals_start_again(project, monkeypatch):
    monkeypatch.setattr("hames.kernel.scope.MAX_EVENTS", 20)
    monkeypatch.setattr("hames.store.tables.inbox.MAX_SIGNALS", 2)
    run = await project.run("tally")
    for number in range(6):
        await project.signal(run, "add", number)
    assert (await project.signal(run, "add"))["output"] == list(range(6))


async def test_a_replay_and_a_fork_take_the_current_generation(project, shop):
    run, runs = await project.run("tally"), await project.runs()
    await runs.signal(run["id"], "add", 7)
    run, engine = await project.signal(run, "add"), await project.engine()
    replay = await replay_today(engine, await recording_of(engine, await project.record(run)))
    fork = await project.settle((await runs.fork(run["id"], {"at": "add", "output": None})).id)
    assert (replay.difference, replay.output, fork["output"], shop.ledger) == (None, [7], [7], ["charge"])


@pytest.mark.parametrize("where", ["inside a saga", "gather", "is under way", "seen"])
async def test_it_is_refused_where_something_would_be_lost(project, where):
    @hames.workflow
    async def flow(ctx, seen: int = 0):
        if where == "inside a saga":
            async with ctx.saga():
                await ctx.continue_as_new()
        if where == "gather":
            await ctx.gather(ctx.continue_as_new())
        if where == "is under way":
            await ctx.start("tally")
        await ctx.continue_as_new({"seen": "many" if where == "seen" else 1})

    project.objects.append(flow)
    run = await project.run("flow")
    assert (run["status"], where in run["error"]["message"]) == ("failed", True)


async def test_uuid_random_and_progress_are_the_same_on_resume(project):
    drawn = []

    @hames.workflow
    async def flow(ctx):
        drawn.append((ctx.run_id, ctx.uuid(), ctx.uuid(), ctx.random()))
        ctx.progress({"done": 1})
        await ctx.step("work", ctx.progress, {"done": 2}, effect="read")
        await ctx.wait("go")

    project.objects.append(flow)
    run = await project.run("flow")
    assert run["progress"] == (await project.signal(run, "go"))["progress"] == {"done": 2}
    assert len(await project.events(run, "note")) == 2
    (id, first, second, number), again = drawn
    assert (again, id, first != second, 0 <= number < 1) == (drawn[0], run["id"], True, True)
