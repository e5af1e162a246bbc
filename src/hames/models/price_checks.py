"""Budgets in dollars that no price can count, found before a run fails on them."""

from collections.abc import Iterator
from typing import TypeAlias

from hames.definitions.agents import AgentSpec
from hames.definitions.models import fallback_chain
from hames.definitions.project import Project
from hames.definitions.workflows import WorkflowSpec
from hames.definitions.workflows_tasks import (
    AgentTask,
    AudioTask,
    DecisionTask,
    PlanTask,
    PromptedTask,
    ToolTask,
    WorkflowTask,
)
from hames.errors import Problem
from hames.models.prices import find_pricer, how_to_price

Program: TypeAlias = AgentSpec | WorkflowSpec


async def price_warnings(project: Project) -> list[Problem]:
    """Not problems, which would stop the rest of the project from running."""
    entries = project.settings.models
    return [
        Problem(project.file_of(spec), place, f"model {name!r} has no price, so its calls would fail; {how_to_price()}")
        for spec, place in _dollar_budgets(project)
        for name in sorted({name for each in _with_called(project, spec) for name in _charged_models(project, each)})
        if await find_pricer(entries[name]) is None
    ]


def _dollar_budgets(project: Project) -> Iterator[tuple[Program, str]]:
    for agent in project.agents:
        if agent.agent.budget.usd is not None:
            yield agent, "agent.budget.usd"
    for workflow in project.workflows:
        if workflow.dag.budget and workflow.dag.budget.usd is not None:
            yield workflow, "dag.budget.usd"


def _with_called(project: Project, first: Program) -> list[Program]:
    """What a program calls spends from its budget too."""
    found = [first]
    for spec in found:
        for called in _called_by(project, spec):
            if called and not any(called is each for each in found):
                found.append(called)
    return found


def _called_by(project: Project, spec: Program) -> Iterator[Program | None]:
    if isinstance(spec, AgentSpec):
        refs = {ref for stage in spec.stages or [spec.stage(None)] for ref in spec.refs(stage, ()).values()}
        yield from (project.agents.get(ref) for ref in refs if not project.tools.get(ref))
    else:
        yield from (project.agents.get(task.agent) for task in spec.tasks if isinstance(task, AgentTask))
        yield from (project.workflows.get(task.workflow) for task in spec.tasks if isinstance(task, WorkflowTask))


def _charged_models(project: Project, spec: Program) -> Iterator[str]:
    entries = project.settings.models
    for name in entries.keys() & _chat_models(spec):
        yield from fallback_chain(entries, name)
    if isinstance(spec, WorkflowSpec) and not project.tools.get("embed"):
        for task in spec.tasks:
            if isinstance(task, ToolTask) and task.tool == "embed" and isinstance(task.args, dict):
                yield from entries.keys() & {str(task.args.get("model", "default"))}  # it asks no fallback


def _chat_models(spec: Program) -> Iterator[str]:
    if isinstance(spec, AgentSpec):
        yield from (spec.model, spec.agent.context.summary_model or spec.model)
        return
    for task in spec.tasks:
        is_computed = isinstance(task, DecisionTask) and task.next_steps is not None
        if isinstance(task, PromptedTask | PlanTask) and not is_computed:
            yield task.model or "default"
        elif isinstance(task, AudioTask) and task.tone:
            yield task.tone_model or "default"
