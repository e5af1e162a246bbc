import pytest
from hypothesis import given
from hypothesis import strategies as st

from hames.definitions.workflow.spec import WorkflowSpec
from hames.workflows.program import Ended, Scheduling
from support.tasks import WAIT, calling, note


async def test_edges_come_from_templates_whatever_the_order_in_the_file(flows):
    tasks = {"last": note("{{ middle }}!"), "middle": note("{{ .first }}b"), "first": note("{{ params.start }}")}
    run = await flows.run(tasks, {"start": "a"})
    assert (run["output"], flows.ledger) == ({"last": "ab!", "middle": "ab", "first": "a"}, ["a", "ab", "ab!"])


async def test_input_is_the_params_the_task_above_or_the_only_dependency(flows):
    tasks = {
        "fetch-it": {"value": "{{ input.n + 1 }}"},
        "second": {"value": "{{ .input * 10 }}"},
        "third": {"value": ["{{ input }}"], "depends_on": "fetch-it"},
    }
    assert (await flows.run(tasks, {"n": 1}))["output"] == {"fetch-it": 2, "second": 20, "third": [2]}


async def test_a_task_starts_when_its_own_dependencies_end_and_not_with_a_whole_level(flows):
    tasks = {"slow": calling("slow_look", "slow"), "quick": note("a"), "next": calling("slow_look", "{{ quick }}b")}
    id = await flows.start(tasks)
    await flows.entered["slow"].wait()
    await flows.entered["ab"].wait()
    for text in ("slow", "ab"):
        flows.released[text].set()
    assert (await flows.project.settle(id))["status"] == "succeeded"


@pytest.mark.parametrize(
    ("join", "short", "long", "expected"),
    [
        ("all", True, True, "succeeded"),
        ("all", False, True, "skipped"),
        ("all", True, False, "skipped"),
        ("any", True, True, "succeeded"),
        ("any", False, True, "succeeded"),
        ("any", True, False, "succeeded"),
        ("any", False, False, "skipped"),
    ],
)
async def test_where_branches_of_unequal_length_meet_the_join_runs_once_or_is_skipped(
    flows, project, join, short, long, expected
):
    run = await flows.run(
        {
            "short": {"value": 1, "condition": short},
            "long1": {"value": 2, "condition": long},
            "long2": {"duration": "1h", "depends_on": ["long1"]},
            "long3": {"value": "{{ long1 }}", "depends_on": ["long2"]},
            "meet": note("{{ short }} {{ long3 }}", join=join),
        }
    )
    run = await flows.later(run, "1h")
    assert (run["status"], run["tasks"]["meet"]) == ("succeeded", expected)
    assert flows.ledger == [f"{1 if short else 'null'} {2 if long else 'null'}"] * (expected == "succeeded")


async def test_asking_how_a_task_ended_waits_for_it_and_does_not_inherit_its_skip(flows):
    tasks = {"report": {"value": "{{ run.tasks.maybe }}"}, "maybe": {"value": 1, "condition": "{{ 1 > 2 }}"}}
    assert (await flows.run(tasks))["output"] == {"report": {"status": "skipped", "error": None}, "maybe": None}


async def test_templates_see_the_run(flows):
    run = await flows.run({"who": {"value": "{{ run.id }} {{ run.user }} {{ run.previous }}"}}, output="{{ who }}")
    assert run["output"] == f"{run['id']} local null"


async def test_data_is_never_rendered_a_second_time(flows):
    model = flows.model("{{ 2 + 2 }}")
    tasks = {"copy": {"value": "{{ params.text }}"}, "ask": {"prompt_template": "{{ copy }}"}, "out": note("{{ ask }}")}
    run = await flows.run(tasks, {"text": "{{ 1 + 1 }}"})
    assert (model.requests[0].prompt, run["output"]["out"]) == ("{{ 1 + 1 }}", "{{ 2 + 2 }}")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"condition": "{{ params.text }}"}, "true or false"),
        ({"value": "{{ params.txet }}"}, "params.txet is undefined"),
        ({"for_each": "{{ params.text }}"}, "must give a list"),
    ],
)
async def test_a_template_that_goes_wrong_names_its_task_and_cause(flows, keys, cause):
    error = (await flows.run({"bad": {"value": 1} | keys}, {"text": "yes"}))["error"]
    assert (error["code"], error["path"]) == ("template", "bad") and cause in error["message"]


async def test_a_chain_of_thousands_of_tasks_runs_and_resumes(flows, project):
    tasks = {"t0": {"value": 0}} | {f"t{n}": {"value": "{{ input + 1 }}"} for n in range(1, 2000)}
    run = await flows.run(tasks | {"go": WAIT | {"depends_on": "t1999"}}, output="{{ t1999 }}")
    await project.restart()
    assert (await project.signal(run, "go"))["output"] == 1999


@given(st.data())
def test_each_task_becomes_ready_once_and_after_its_dependencies_in_any_order_of_endings(data):
    names = [f"t{number}" for number in range(data.draw(st.integers(1, 8)))]
    earlier = {name: [other for other in names[:at] if data.draw(st.booleans())] for at, name in enumerate(names)}
    tasks = [{"name": name, "type": "value", "value": 1, "depends_on": earlier[name]} for name in reversed(names)]
    progress = Scheduling(WorkflowSpec.model_validate({"dag": {"name": "any"}, "tasks": tasks}).graph, {})
    running, ended = progress.first(), []
    while running:
        node = running.pop(data.draw(st.integers(0, len(running) - 1)))
        assert set(earlier[node.task.name]) <= set(ended)
        ended.append(node.task.name)
        running += progress.record(Ended(node, None, "succeeded"))
    assert sorted(ended) == names
