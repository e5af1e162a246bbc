import itertools
import runpy
from pathlib import Path
from random import Random

import pytest

import hames
from hames.errors import Conflict, NotFound
from hames.evals.rollouts import Rollout
from hames.runs.caller import local_caller
from hames.runtime import releases
from hames.runtime.engine import Engine

GREET = """
    dag: {name: greet, version: "VERSION", output: "{{ said }}"}
    tasks:
      - {name: pause, type: wait, condition: "{{ params.pause is defined }}"}
      - {name: said, type: value, value: vVERSION, depends_on: [pause, start], join: any,
         assert: "{{ params.breaks | default('') != output }}"}
      - {name: start, type: value, value: 1}
"""
OUTER = """
    dag: {name: outer, output: "{{ inner }} {{ price }}"}
    tasks:
      - {name: inner, type: workflow, workflow: greet}
      - {name: price, type: tool, tool: price, on_error: continue}
"""
canary_runs_until_rollback = runpy.run_path(Path(__file__).parents[2] / "bench/canary.py")["canary_runs_until_rollback"]


def test_a_canary_that_fails_30_percent_against_2_is_rolled_back_within_50_of_its_runs():
    assert all(canary_runs_until_rollback(seed, 0.1, (0.02, 0.3), 50) for seed in range(100))


@pytest.mark.parametrize(("share", "rate"), [(0.1, 0.02), (0.5, 0.02), (0.5, 0.3)])
def test_an_equal_canary_survives_1000_runs_in_95_of_100_seeds(share, rate):
    assert sum(canary_runs_until_rollback(seed, share, (rate, rate), 1000) is None for seed in range(100)) >= 95


def test_a_user_keeps_the_canary_as_its_share_grows():
    def on_canary(share):
        rollout = Rollout("id", "greet", "workflow", "1", 0, "2", "running", share)
        return {
            user for user in range(2000) if rollout.version_for("t", str(user), None, str(Random().random())) == "2"
        }

    assert 160 < len(on_canary(0.1)) < 240 and on_canary(0.1) < on_canary(0.5)


@pytest.fixture
async def engine(project, store_url):
    @hames.tool(effect="read", name="price", version="1")
    def old() -> int:
        return 1

    @hames.tool(effect="read", name="price", version="2")
    def new() -> int:
        raise hames.ToolError("no")

    project.write({f"workflows/greet{number}.yaml": GREET.replace("VERSION", number) for number in "12"})
    project.write({"workflows/outer.yaml": OUTER})
    opened = Engine(project.folder, store=store_url, clock=project.clock, objects=[old, new], random=Random(1))
    project._engine = await opened.__aenter__()
    return opened


async def until_rolled_back(project, engine, name, params):
    alerts = []
    with engine.store.notifications.listen("alert", alerts.append):
        for user in itertools.takewhile(lambda _: not alerts, range(80)):
            await project.run(name, params, caller=local_caller(engine.settings, f"user{user}"))
            await engine.rollouts.close()
    assert [alert["name"] for alert in alerts] == ["canary_rolled_back"]
    [rollout] = await engine.rollouts.report()
    assert (rollout["state"], rollout["stable"]["failed"]) == ("rolled_back", 0)
    assert rollout["canary"]["failed"] == rollout["canary"]["runs"] > 0


async def test_a_failing_canary_rolls_back_with_an_alert_and_runs_in_flight_stay(project, engine):
    await releases.hold(engine, "greet", "2")
    in_flight = await project.run("greet", {"pause": True})
    await releases.start(engine, "greet", "2", 0.3)
    with pytest.raises(Conflict):
        await releases.start(engine, "greet", "2", 0.5)
    await until_rolled_back(project, engine, "greet", {"breaks": "v2"})
    assert (await project.signal(in_flight, "pause"))["output"] == "v2"
    assert [(await project.run(name))["output"][:2] for name in ("greet", "outer", "greet@2")] == ["v1", "v1", "v2"]
    await releases.conclude(engine, "greet", "rolled_back")
    [rollout] = await releases.report(engine)
    assert (rollout["share"], rollout["serving"]) == (0, {"1": 1}) and "fails significantly" in rollout["reason"]
    await releases.conclude(engine, "greet", "promoted")
    assert (await project.run("greet"))["version"] == "2"
    [promoted] = await releases.report(engine)
    changes = [(change["state"], change["share"], change["reason"]) for change in promoted["history"]]
    assert changes == [
        ("running", 0.3, None),
        ("rolled_back", 0, rollout["reason"]),
        ("promoted", 1, "decided by hand"),
    ]


async def test_a_tool_is_rolled_back_although_the_runs_get_over_its_failures(project, engine):
    with pytest.raises(NotFound, match="it has 1, 2"):
        await releases.start(engine, "price", "3", 0.3)
    await releases.start(engine, "price", "2", 0.3)
    await until_rolled_back(project, engine, "outer", {})
    assert (await project.run("outer"))["output"] == "v2 1"
    await engine.rollouts.release("price")
    assert (await project.run("outer"))["tasks"]["price"] == "failed"


async def test_a_rollback_to_a_version_that_is_gone_warns(project, engine):
    await releases.start(engine, "greet", "2", 0.3)
    [rollout] = await releases.report(engine)
    assert (rollout["serving"], rollout["warnings"]) == ({"1": 0.7, "2": 0.3}, [])
    (project.folder / "workflows/greet1.yaml").unlink()
    await engine.reload()
    await releases.conclude(engine, "greet", "rolled_back")
    [rollout] = await releases.report(engine)
    assert rollout["warnings"] == ["the project has no version 1 of greet, so its runs get version 2"]
    assert (rollout["serves"], rollout["serving"], (await project.run("greet"))["version"]) == ("2", {"2": 1}, "2")
