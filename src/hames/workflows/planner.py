"""The planner: a model writes a workflow for a goal, which is checked like a file, shown for approval, and run.

The names of its steps are part of the stored format: `:tools`, `plan`, `review` and the scope `run`.
"""

import re
from collections.abc import Sequence
from functools import partial

from pydantic import ValidationError

from hames.agents import routing
from hames.agents.toolbox import definition
from hames.definitions.agents import expand
from hames.definitions.base import Known
from hames.definitions.keywords import list_invalid
from hames.definitions.templates.engine import as_text
from hames.definitions.templates.render import is_template
from hames.definitions.workflow.spec import WorkflowSpec
from hames.definitions.workflow.tasks import ToolTask
from hames.errors import StepError
from hames.journal.values import Json, JsonObject
from hames.kernel.scope import Scope
from hames.kernel.steps import Attempt, Step
from hames.models.tokens import estimate
from hames.services import Services
from hames.workflows import drawing
from hames.workflows.program import run_workflow

MAX_TASKS = 50
MAX_TOOLS_SHOWN = 30
TOOLS_SHARE = 0.4  # The share of the model's context window that tool definitions may fill.
# A plan may have effects only through tools, because only tools are covered by permissions.
TASK_TYPES = ["tool", "llm", "value"]
INSTRUCTIONS = """\
Write a plan that reaches the user's goal, as JSON with a list of tasks. Each task has a `name` (one word) \
and a `type`:
- "tool" calls `tool` with `args`.
- "llm" gives `prompt_template` to a language model, and yields its text.
A text may use the result of another task as {{ name }} or {{ name.field }}, and its task then runs after that one. \
All other tasks run at the same time, unless `depends_on` names the tasks to wait for. A task may have a `condition`, \
such as "{{ order.total > 100 }}", or `for_each`, such as "{{ orders }}", with {{ item }} for each element. \
`output` is the plan's result, such as "{{ report }}".
Tools:"""

_TEXT = {"type": "string"}
_TASK = {
    "type": "object",
    "properties": {
        "name": _TEXT,
        "type": {"enum": TASK_TYPES},
        "tool": _TEXT,
        "args": {"type": "object"},
        "prompt_template": _TEXT,
        "value": {},
        "depends_on": {"type": "array", "items": _TEXT},
        "condition": _TEXT,
        "for_each": {"type": ["string", "array"]},
    },
    "required": ["name", "type"],
    "additionalProperties": False,
}
PLAN_SCHEMA = {
    "type": "object",
    "properties": {"tasks": {"type": "array", "items": _TASK, "minItems": 1, "maxItems": MAX_TASKS}, "output": _TEXT},
    "required": ["tasks"],
}


async def run_plan(
    services: Services, scope: Scope, goal: str, *, tools: Sequence[str], model: str | None, review: bool
) -> Json:
    if not goal.strip():
        raise StepError("the goal is empty", code="bad_value")
    gate, budget = services.tools, int(services.models.context_window(model) * TOOLS_SHARE)
    choice = await scope.step(":tools", Step("route", {}, partial(_choose_tools, services, goal, tools, budget)))
    system = "\n".join([INSTRUCTIONS, *(as_text(definition(gate.describe(ref))) for ref in choice["shown"])])
    check = partial(_problems, services, choice["usable"], model)
    plan = await services.models.ask(
        scope, "plan", goal, model=model, system=system, output_schema=PLAN_SCHEMA, check=check
    )
    document = as_workflow(plan, goal=goal, model=model)
    spec = WorkflowSpec.model_validate(document)
    if review:
        answer = await scope.wait_for_approval("review", document, message=f"Run this plan?\n{drawing.as_text(spec)}")
        if not answer["approved"]:
            reason = f"{answer['by']} rejected the plan: {answer.get('comment') or ''}"
            raise StepError(reason.removesuffix(": "), code="rejected")

    async def run(inside: Scope) -> Json:
        finish = await run_workflow(services, inside, spec, {})
        if finish.error:
            raise finish.error
        return finish.output

    return (await scope.child("run", run, type="workflow")).value


def as_workflow(plan: JsonObject, *, name: str = "plan", goal: str = "", model: str | None = None) -> JsonObject:
    """Convert a plan to the content of a workflow file."""
    dag = {"name": name, "description": goal} | ({"output": plan["output"]} if plan.get("output") else {})
    tasks = [task | {"model": model} if model and task["type"] == "llm" else task for task in plan["tasks"]]
    return {"dag": dag, "tasks": tasks}


async def _choose_tools(
    services: Services, goal: str, patterns: Sequence[str], tokens: int, attempt: Attempt
) -> JsonObject:
    """Choose the tools that the plan may use, and the subset that is shown to the model."""
    run, gate = attempt.run, services.tools
    await gate.refresh()
    described = {ref: gate.describe(ref) for ref in expand(patterns, gate.names()).values()}
    usable = {tool.name: ref for ref, tool in described.items() if routing.is_usable(tool, run.may)}
    tools = [described[ref] for ref in usable.values()]
    if len(tools) > MAX_TOOLS_SHOWN or estimate([*map(definition, tools)]) > tokens:
        tools, attempt.detail["search"] = await routing.rank(services.retrieval, tools, goal)
    shown = []
    for tool in tools[:MAX_TOOLS_SHOWN]:
        if (tokens := tokens - estimate(definition(tool))) >= 0:
            shown.append(usable[tool.name])
    return {"usable": list(usable.values()), "shown": shown}


def _problems(services: Services, usable: list[str], model: str | None, plan: JsonObject) -> list[str]:
    try:
        spec = WorkflowSpec.model_validate(as_workflow(plan, model=model))
    except ValidationError as error:
        return list_invalid(error)
    if found := list(spec.problems(Known(usable, (), (), services.models.names()))):
        return [f"{'.'.join(map(str, place))}: {message}" for place, message in found]
    return [
        f"tasks.{index}.args: {violation}"
        for index, task in enumerate(spec.tasks)
        if isinstance(task, ToolTask)
        for violation in services.tools.check_args(task.tool, task.args)
        # An argument that comes from a template can only be checked when the task runs.
        if not is_template(as_text(task.args.get(re.split(r"[.\[]", violation.field)[0], "")))
    ]
