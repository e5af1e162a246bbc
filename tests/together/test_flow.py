import asyncio
from collections import Counter
from datetime import timedelta

import pytest

import hames
from hames.runs.service import RunService
from hames.runtime.engine import Engine
from support.stores import eventually


class Desk:
    """A step that notes who is inside it, and lasts while the door is shut."""

    def __init__(self):
        self.order, self.inside, self.most, self.door = [], Counter(), Counter(), asyncio.Event()

    async def work(self, customer, note):
        self.order.append(note)
        self.inside[customer] += 1
        self.most |= self.inside
        await self.door.wait()
        await asyncio.sleep(0.005)
        self.inside[customer] -= 1
        return note

    def workflow(self, **limits):
        @hames.workflow(**limits)
        async def job(ctx, customer: str = "", note: int = 0, waits: bool = False):
            if waits:
                await ctx.wait("go")
            return await ctx.step("work", self.work, customer, note, effect="read")

        return job


@pytest.fixture
def desk():
    return Desk()


async def outputs(project, ids):
    runs = await project.runs()
    return await asyncio.gather(*[runs.output(await runs.find(id)) for id in ids])


BY_CUSTOMER = "{{ params.customer }}"


async def test_concurrency_holds_across_workers_and_a_busy_key_holds_up_no_other(project, desk, until):
    project.objects.append(desk.workflow(concurrency={"limit": 2, "key": BY_CUSTOMER}))
    (await project.engine()).worker.take_all_runs()
    async with Engine(project.folder, objects=project.objects) as other:
        other.worker.take_all_runs()
        ids = [(await RunService(other).start("job", {"customer": "busy"})).id for _ in range(20)]
        ids.append(await project.start("job", {"customer": "calm"}))
        await until(lambda: desk.inside == {"busy": 2, "calm": 1})
        queued = await (await project.runs()).show(ids[5])
        [wait] = queued["waits"]
        assert (queued["status"], wait["id"], "'busy'" in wait["message"]) == ("queued", "concurrency", True)
        assert (await project.cancel(ids.pop(5)))["status"] == "cancelled"
        desk.door.set()
        await outputs(project, ids)
    assert (desk.most, len(desk.order)) == ({"busy": 2, "calm": 1}, 20)


@pytest.mark.parametrize("limit", ["a slot", "a worker"])
async def test_higher_priority_goes_first(project, desk, until, limit):
    if limit == "a worker":
        project.write({"hames.toml": (project.folder / "hames.toml").read_text() + "[server]\nmax_runs = 1"})
    project.objects.append(desk.workflow(**({"concurrency": 1} if limit == "a slot" else {})))
    (await project.engine()).worker.take_all_runs()
    ids = [await project.start("job")]
    await until(lambda: desk.order)
    priorities = [0] * 70 + [-1, 5, 2, 9]
    ids += [await project.start("job", {"note": each}, priority=each) for each in priorities]
    desk.door.set()
    await outputs(project, ids)
    assert desk.order[1:] == sorted(priorities, reverse=True)


async def test_a_parked_run_holds_no_slot_and_lines_up_when_it_wakes(project, desk, until):
    project.objects.append(desk.workflow(concurrency=1))
    parked, runs = await project.run("job", {"waits": True}), await project.runs()
    busy = await project.start("job")
    await runs.signal(parked["id"], "go")
    both = asyncio.ensure_future(outputs(project, [parked["id"], busy]))

    async def is_in_line():
        return [wait["id"] for wait in (await runs.show(parked["id"]))["waits"]][-1:] == ["concurrency"]

    await eventually(is_in_line)
    desk.door.set()
    await both
    assert desk.most == {"": 1}


async def test_a_parent_cannot_deadlock_its_child(project):
    @hames.workflow(concurrency=1)
    async def nested(ctx, depth: int):
        return depth and 1 + await (await ctx.start("nested", {"depth": depth - 1})).result()

    project.objects.append(nested)
    assert await outputs(project, [await project.start("nested", {"depth": 3})]) == [3]


@pytest.mark.parametrize("concurrency", [None, 1])
async def test_a_rate_holds_across_a_restart(project, desk, until, concurrency):
    project.objects.append(desk.workflow(rate={"limit": 2, "per": "1h", "key": BY_CUSTOMER}, concurrency=concurrency))
    desk.door.set()
    ids = [await project.start("job", {"note": note}) for note in range(5)]
    for started in (2, 4):
        await outputs(project, ids[:started])
        await project.restart()
        (await project.engine()).worker.take_all_runs()
        await outputs(project, [await project.start("job", {"customer": f"other{started}", "note": 9})])
        assert sorted(note for note in desk.order if note < 9) == list(range(started))
        assert (await (await project.runs()).show(ids[-1]))["waits"][0]["id"] == "rate"
        project.clock.advance("61m")
    assert await outputs(project, ids) == list(range(5))


async def test_a_debounce_gives_one_run_with_the_last_params(project, desk):
    project.objects.append(desk.workflow(debounce={"period": "1m", "key": BY_CUSTOMER}))
    desk.door.set()
    ids = await asyncio.gather(*(project.start("job", {"note": note}) for note in range(3)))
    project.clock.advance("50s")
    await project.restart()
    ids.append(await project.start("job", {"note": 7}, id="named"))
    others = [await project.start("job", {"customer": "b"}), await project.start("job", {}, await project.caller("bo"))]
    project.clock.advance("50s")
    runs = await project.runs()
    await runs.signal(ids[0], "early")
    assert (len({*ids}), len({*ids, *others}), (await runs.show("named"))["waits"][0]["id"]) == (1, 3, "debounce")
    project.clock.advance("11s")
    assert (await outputs(project, ids[:1]), desk.order) == ([7], [7])
    assert await project.start("job", {"note": 7}, id="named") == ids[0] != await project.start("job")


async def test_a_run_does_not_begin_before_its_start_time_even_if_signalled(project, desk):
    project.objects.append(desk.workflow())
    desk.door.set()
    id, runs = await project.start("job", start_at=timedelta(days=1)), await project.runs()
    await runs.signal(id, "early")
    (worker := (await project.engine()).worker).take_all_runs()
    await worker.catch_up(5)
    run = await runs.show(id)
    assert (run["status"], run["waits"][0]["id"], desk.order) == ("queued", "start_at", [])
    project.clock.advance("1d")
    assert await outputs(project, [id]) == [0]


async def test_files_take_the_same_keys_and_mistakes_are_named(project):
    flow = """
        [dag]
        name = "flow"
        concurrency = { limit = 1, key = "{{ %s }}" }
        [[tasks]]
        name = "one"
        type = "value"
        value = 1
    """
    project.write({"workflows/flow.toml": flow % "customer"})
    with pytest.raises(hames.UsageError, match=r"dag\.concurrency\.key: a key can read params"):
        await project.start("flow")
    project.write({"workflows/flow.toml": flow % "params.customer"})
    await project.restart()
    with pytest.raises(hames.UsageError, match="the concurrency key of flow cannot be made"):
        await project.start("flow")
    for options, mistake in (({"priority": 1.5}, "priority must be"), ({"start_at": "soon"}, "start_at must be")):
        with pytest.raises(hames.UsageError, match=mistake):
            await project.start("flow", {"customer": 1}, **options)
    assert await outputs(project, [await project.start("flow", {"customer": 1})]) == [{"one": 1}]
    with pytest.raises(hames.UsageError, match=r"workflow job: rate\.per"):
        Desk().workflow(rate={"limit": 1})
