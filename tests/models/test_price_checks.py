import json

import pytest

from hames.definitions.loading.project import load_project
from hames.definitions.settings import load_settings
from hames.models.prices import price_warnings

OWN = 'model = "own"\nbase_url = "http://127.0.0.1:1/v1"\n'
PRICED = f"{OWN}price = {{input = 1, output = 2}}\n"
FILES = {
    "hames.toml": f'[models.default]\n{PRICED}[models.unpriced]\n{OWN}[models.backed]\n{PRICED}fallback = "unpriced"',
    "agents/helper.yaml": "agent: {name: helper, model: unpriced, tools: [helper]}",
    "workflows/inner.yaml": "{dag: {name: inner}, tasks: [{name: t, type: agent, agent: helper}]}",
}


async def warnings(project, path, definition):
    project.write(FILES | {path: json.dumps(definition)})
    found = await price_warnings(load_project(project.folder, load_settings(project.folder)))
    return [(each.file, each.message.partition(" has no price")[0]) for each in found]


@pytest.mark.parametrize(
    "keys", [{"model": "backed"}, {"context": {"summary_model": "unpriced"}}, {"tools": ["helper"]}]
)
async def test_every_model_under_an_agents_budget_needs_a_price(project, keys):
    agent = {"agent": {"name": "a", "budget": {"usd": 1}, **keys}}
    assert await warnings(project, "agents/a.yaml", agent) == [("agents/a.yaml", "model 'unpriced'")]


@pytest.mark.parametrize(
    ("task", "is_warned_of"),
    [
        ({"type": "llm", "prompt_template": "x", "model": "backed"}, True),
        ({"type": "tool", "tool": "embed", "args": {"texts": ["x"], "model": "unpriced"}}, True),
        ({"type": "tool", "tool": "embed", "args": {"texts": ["x"], "model": "backed"}}, False),
        ({"type": "tool", "tool": "embed", "args": "{{ params }}"}, False),
        ({"type": "audio", "audio": "{{ params.a }}", "tone": True, "tone_model": "unpriced"}, True),
        ({"type": "audio", "audio": "{{ params.a }}", "model": "unpriced"}, False),
        ({"type": "workflow", "workflow": "inner"}, True),
    ],
)
async def test_every_model_under_a_workflows_budget_needs_a_price(project, task, is_warned_of):
    workflow = {"dag": {"name": "w", "budget": {"usd": 1}}, "tasks": [{"name": "t", **task}]}
    expected = [("workflows/w.yaml", "model 'unpriced'")] if is_warned_of else []
    assert await warnings(project, "workflows/w.yaml", workflow) == expected
