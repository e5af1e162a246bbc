"""`hames tools`, and the gate under a workflow file."""

import asyncio
import json

import pytest

TOOLS = '''
import hames

@hames.tool(effect="read", permission="math")
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b

@hames.tool(effect="read")
def weather(city: str) -> str:
    """Get the weather forecast for a city."""
    return "rain"
'''


async def test_a_call_from_the_command_line_shows_in_the_list(project, site):
    site.routes["/health"] = 503
    rates = {"name": "rates", "endpoint": site.url, "method": "GET", "health_check": {"endpoint": "/health"}}
    project.write({"tools/math.py": TOOLS, "tools/rates.yaml": json.dumps(rates)})
    done = project.cli("tools", "call", "add", "-p", "a=2", "-p", "b=3", "--json")
    assert (done.returncode, done.json["output"]) == (0, 5)

    add, rates, _ = (await asyncio.to_thread(project.cli, "tools", "list", "--json")).json
    assert (add["name"], add["state"], add["calls"], add["availability"]) == ("add", "healthy", 1, 1)
    assert "answered 503" in rates["reason"]


@pytest.mark.parametrize(("words", "message"), [(["ad"], "did you mean 'add'"), (["add", "-p", "a=x"], "a: ")])
def test_a_bad_call_is_a_usage_error(project, words, message):
    project.write({"tools/math.py": TOOLS})
    done = project.cli("tools", "call", *words)
    assert (done.returncode, message in done.stderr) == (2, True)


@pytest.mark.heavy
def test_search_ranks_tools_as_an_agent_would(project):
    project.write({"tools/math.py": TOOLS})
    found = project.cli("tools", "search", "forecast for Oslo", "--limit", "1", "--json").json
    assert [tool["name"] for tool in found] == ["weather"]


async def test_a_task_whose_tool_fell_back_shows_as_degraded(project, site):
    rates = {"name": "rates", "endpoint": site.url, "method": "GET", "fallback": {"value": {"usd": 1}}}
    workflow = {"dag": {"name": "w"}, "tasks": [{"name": "get", "type": "tool", "tool": "rates"}]}
    project.write({"tools/rates.yaml": json.dumps(rates), "workflows/w.yaml": json.dumps(workflow)})
    run = await project.run("w")
    assert (run["status"], run["tasks"], run["output"]) == ("succeeded", {"get": "degraded"}, {"get": {"usd": 1}})


def test_check_names_wrong_references_and_undeclared_effects(project):
    broken = {"name": "pay", "command": "true", "reconcile": "weathr", "key": "{{ arg.id }}"}
    project.write({"tools/math.py": TOOLS, "tools/pay.yaml": json.dumps(broken)})
    messages = [problem["message"] for problem in project.cli("check", "--json").json["problems"]]
    assert messages == ["unknown tool 'weathr'; did you mean 'weather'?", "unknown name 'arg'; did you mean 'args'?"]

    project.write({"tools/pay.yaml": "{name: pay, command: 'true'}"})
    [warning] = project.cli("check", "--json").json["warnings"]
    assert "no effect is declared" in warning["message"]
