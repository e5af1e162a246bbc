"""An adapted agent behind the front doors that are not chats, and in a dataset."""

import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from hames.evals.datasets import Case, as_case
from hames.runs.caller import LOCAL
from hames.runs.evaluation import EvalPlan, Evaluation
from hames.runs.recordings import recording_of
from support.adapted import FRAMEWORKS, World, shop
from support.server import Served

pytestmark = pytest.mark.parametrize("framework", FRAMEWORKS)
DONE = ["effect reserve A2", "effect refund A1"]


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


async def test_a_case_from_a_run_with_parallel_calls_passes_with_no_effect(project, world, framework):
    project.objects = [shop(framework, world)]
    run = await project.approve(await project.run("shop", message="A1 broke"))
    case = as_case(await recording_of(engine := await project.engine(), await project.record(run)))
    assert case["tool_calls"] == ["look_up", "reserve", "refund"]
    evaluation = Evaluation(engine, EvalPlan("shop", "cases.jsonl"), [Case.model_validate(case)], LOCAL)
    [result] = (await evaluation.run(1, lambda *_: None, fresh=False))["results"]
    assert (result["reasons"], result["passed"], world.entries("effect")) == ([], True, DONE)


async def test_runs_mcp_and_a2a_each_reach_an_approval_and_an_answer(project, world, framework):
    async def over_mcp():
        async with Client(streamable_http_client(f"{server.url}/mcp", http_client=admin)) as client:
            assert "shop" in [tool.name for tool in (await client.list_tools()).tools]
            return (await client.call_tool("shop", {"message": "A1 broke"})).content[0].text

    async def over_a2a():
        message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "A1 broke"}]}
        request = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}}
        return (await admin.post("/a2a/shop", json=request, headers={"A2A-Version": "1.0"})).text

    async def over_runs():
        return str((await admin.start("shop", message="A1 broke"))["waits"])

    project.objects = [shop(framework, world)]
    async with Served(project) as server:
        admin = await server.client()
        for door in (over_runs, over_mcp, over_a2a):
            assert "refund" in await door()
            [run] = (await admin.ok("GET", "/v1/runs", status="waiting"))["items"]
            path = f"/v1/runs/{run['id']}/waits/{run['waits'][0]['id']}"
            assert (await admin.ok("POST", path, {"approved": True}, wait=60))["output"] == "Billing: refunded A1"
    assert world.entries("effect") == DONE * 3
