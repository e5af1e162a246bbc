"""An adapted agent behind the front doors that are not chats, and in a dataset."""


import pytest

from hames.evals.datasets import Case, as_case
from hames.runs.caller import LOCAL
from hames.runs.evaluation import EvalPlan, Evaluation
from hames.runs.recordings import recording_of
from support.adapted import FRAMEWORKS, World, shop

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
