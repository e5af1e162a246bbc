import json

import pytest

from hames.errors import DefinitionError

GATE = {"name": "gate", "type": "value", "value": 1, "condition": "{{ params.go }}"}


def workflow(name, called, *others, version="1", **keys):
    task = {"name": "next", "type": "workflow", "workflow": called, **keys}
    return json.dumps({"dag": {"name": name, "version": version}, "tasks": [*others, task]})


async def problems(project, *workflows):
    project.write({f"workflows/{number}.yaml": text for number, text in enumerate(workflows)})
    try:
        await (await project.engine()).catalog()
    except DefinitionError as error:
        return [(problem.file, problem.message.partition(";")[0]) for problem in error.problems]
    return []


@pytest.mark.parametrize("keys", [{}, {"for_each": [1]}, {"condition": True}, {"approval": False}])
async def test_each_file_of_a_circle_is_named_and_one_that_only_enters_it_is_not(project, keys):
    found = await problems(project, workflow("a", "b"), workflow("b", "a", GATE, **keys), workflow("c", "a"))
    assert found == [
        ("workflows/0.yaml", "the calls never end: a -> b -> a"),
        ("workflows/1.yaml", "the calls never end: b -> a -> b"),
    ]


@pytest.mark.parametrize(
    "keys",
    [
        {"condition": "{{ params.go }}"},
        {"depends_on": "gate"},
        {"params": {"n": "{{ gate }}"}},
        {"for_each": "{{ params.children }}"},
        {"approval": True},
        {"on_error": "continue"},
    ],
)
async def test_a_circle_with_a_way_out_is_allowed(project, keys):
    assert await problems(project, workflow("a", "b"), workflow("b", "a", GATE, **keys)) == []


async def test_a_version_may_call_an_older_one_but_not_itself(project):
    first = json.dumps({"dag": {"name": "a", "version": "1"}, "tasks": [GATE]})
    found = await problems(project, first, workflow("a", "a@1", version="2"), workflow("a", "a", version="3"))
    assert found == [("workflows/2.yaml", "the calls never end: a -> a")]
