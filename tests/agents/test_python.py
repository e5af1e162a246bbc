import pytest
from pydantic import BaseModel

import hames
from hames.testing import ScriptedModel

call = ScriptedModel.call


class Order(BaseModel):
    id: str
    total: int


@hames.tool(effect="read")
def find_order(order_id: str) -> Order:
    """Look up an order."""
    return Order(id=order_id, total=40)


async def test_an_agent_needs_no_project():
    model = ScriptedModel(call("find_order", order_id="A17"), "On its way.")
    result = await hames.Agent("support", model=model, tools=[find_order]).run("Where is A17?")
    assert (result.output, result.stop_reason) == ("On its way.", "answered")
    assert result.usage.input_tokens > 0 and "A17" in model.requests[1].prompt


async def test_it_takes_a_type_plain_functions_and_other_agents():
    def double(number: int) -> int:
        return 2 * number

    clerk = hames.Agent(
        "clerk", model=ScriptedModel(call("double", number=20), lambda request: request.prompt), tools=[double]
    )
    model = ScriptedModel(call("clerk", message="Total?"), lambda request: {"id": "A", "total": int(request.prompt)})
    result = await hames.Agent("support", model=model, tools=[clerk], output=Order).run("Go")
    assert result.output == Order(id="A", total=40)


async def test_a_limit_is_a_result_and_a_failure_raises():
    model = ScriptedModel(call("find_order", order_id="A"), hames.ModelError("no", code="bad_key"))
    agent = hames.Agent("support", model=model, tools=[find_order], max_steps=1)
    result = await agent.run("Go")
    assert (result.stop_reason, result.output["results"]) == ("max_steps", {"find_order": {"id": "A", "total": 40}})
    with pytest.raises(hames.ModelError):
        await agent.run("Go")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"max_step": 1}, "did you mean 'max_steps'"),
        ({"max_steps": 0}, "max_steps: "),
        ({"tools": [3]}, "3 is no function"),
        ({"tools": ["nothing"]}, "unknown tool 'nothing'"),
    ],
)
async def test_bad_keys_are_named(keys, message):
    with pytest.raises(hames.UsageError, match=message):
        await hames.Agent("support", model=ScriptedModel(), **keys).run("Go")


async def test_one_in_a_projects_python_file_is_durable_and_has_threads(project):
    project.write({"agents/echo.py": 'import hames\necho = hames.Agent("echo", instructions="Repeat.")'})
    project.models["default"] = ScriptedModel(lambda request: str(len(request.messages)))
    assert [(await project.run("echo", message="Hi", thread="t"))["output"] for _ in range(2)] == ["2", "4"]
