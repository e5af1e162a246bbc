"""Budgets in dollars that no price can count, found before a run fails on them."""

from collections.abc import Iterator

from hames.definitions.project import Project
from hames.definitions.workflows_tasks import DecisionTask, PlanTask, PromptedTask
from hames.errors import Problem
from hames.models.prices import find_pricer, how_to_price


async def price_warnings(project: Project) -> list[Problem]:
    """Not problems, which would stop the rest of the project from running."""
    entries = project.settings.models
    return [
        Problem(file, place, f"model {name!r} has no price, so its calls would fail; {how_to_price()}")
        for file, place, names in _under_dollar_budgets(project)
        for name in sorted(names & entries.keys())
        if await find_pricer(entries[name]) is None
    ]


def _under_dollar_budgets(project: Project) -> Iterator[tuple[str, str, set[str]]]:
    """The file and place of each such budget, with the models that its definition names."""
    for agent in project.agents:
        if agent.agent.budget.usd is not None:
            yield project.file_of(agent), "agent.budget.usd", {agent.model}
    for workflow in project.workflows:
        if workflow.dag.budget and workflow.dag.budget.usd is not None:
            names = {
                task.model or "default"
                for task in workflow.tasks
                if isinstance(task, PromptedTask | PlanTask)
                and not (isinstance(task, DecisionTask) and task.next_steps is not None)
            }
            yield project.file_of(workflow), "dag.budget.usd", names
