import json

import pytest

from hames.runs.caller import LOCAL
from hames.runs.service import RunService
from support.chat_server import ChatServer

FIND = {"name": "order", "type": "tool", "tool": "find_order", "args": {"order_id": "A1"}}
REFUND = {"name": "pay", "type": "tool", "tool": "refund", "args": {"amount": "{{ order.total }}"}}
PLAN = {"tasks": [FIND, REFUND], "output": "{{ pay.refunded }}"}


async def plan(shop, caller=LOCAL, **options):
    engine = await shop.project.engine()
    return await shop.project.settle((await RunService(engine, caller).start_plan("Refund A1", **options)).id)


async def test_a_plan_is_shown_for_approval_and_then_runs_durably(shop):
    shop.define(PLAN)
    run = await plan(shop)
    assert run["waits"][0]["args"]["tasks"] == PLAN["tasks"] and not shop.calls
    await shop.project.restart()
    assert (await shop.project.approve(run))["output"] == 40
    assert (shop.calls, len(shop.model.requests)) == ([("find_order", "A1"), ("refund", 40)], 1)


async def test_a_rejected_plan_does_nothing(shop):
    shop.define(PLAN)
    run = await shop.project.approve(await plan(shop), approved=False)
    assert (run["error"]["code"], shop.calls) == ("rejected", [])


@pytest.mark.parametrize(
    ("tasks", "feedback"),
    [
        ([FIND | {"tool": "find_ordr"}], "did you mean 'find_order'"),
        ([FIND | {"args": {"order_id": 1}}], "order_id"),
        ([FIND | {"depends_on": ["pay"]}, REFUND], "cycle"),
        ([{"name": "page", "type": "http_get", "url": "http://127.0.0.1/"}], "http_get"),
    ],
)
async def test_its_mistakes_are_fed_back(shop, tasks, feedback):
    shop.define({"tasks": tasks}, PLAN)
    assert (await plan(shop, review=False))["output"] == 40
    assert feedback in shop.model.requests[1].prompt


async def test_it_may_use_only_the_callers_tools(shop):
    shop.project.write({"hames.toml": '[roles.guest]\npermissions = ["run:plan"]'})
    shop.define(lambda request: PLAN)
    run = await plan(shop, review=False, caller=await shop.project.caller("guest", ["guest"]))
    assert (run["error"]["code"], shop.calls) == ("invalid_output", [])
    assert "Refund an order" not in shop.text(0) and "Look up an order" in shop.text(0)


async def test_it_is_a_task_of_a_workflow(shop):
    task = '[[tasks]]\nname = "job"\ntype = "plan"\ngoal = "Refund {{ params.id }}"'
    shop.project.write({"workflows/flow.toml": f'[dag]\nname = "flow"\n{task}'})
    shop.define(PLAN, PLAN)
    approved, rejected = [await shop.project.run("flow", {"id": "A1"}) for _ in range(2)]
    assert (await shop.project.approve(approved))["output"] == {"job": 40}
    assert (await shop.project.approve(rejected, approved=False))["tasks"] == {"job": "skipped"}


def test_the_command_saves_a_workflow_that_reads_no_secret(project):
    written = {"tasks": [{"name": "text", "type": "value", "value": "${KEY} 好"}], "output": "{{ text }}"}
    with ChatServer(json.dumps(written)) as server:
        project.write({"hames.toml": f'[models.default]\nmodel = "m"\nbase_url = "{server.url}"'})
        planned = project.cli("plan", "Say it", "--save", "workflows/say.yaml", "--json")
    assert (planned.returncode, planned.json["waits"][0]["kind"]) == (3, "approval")
    assert project.cli("run", "say", "--json", env={"KEY": "a secret value"}).json["output"] == "${KEY} 好"
