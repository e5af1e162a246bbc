"""Finds the price of a model's tokens, and warns about dollar budgets that cover a model with no price.

The price comes from the entry's `price`, or else from genai-prices. An unknown model has no price, not a price of 0.
"""

import asyncio
import functools
import importlib.util
import re
from collections.abc import Iterator
from typing import Protocol, TypeAlias
from urllib.parse import urlsplit

from hames.definitions.agents import AgentSpec
from hames.definitions.loading.project import Project
from hames.definitions.models import ModelSpec, Price, fallback_chain
from hames.definitions.workflow import tasks
from hames.definitions.workflow.spec import WorkflowSpec
from hames.errors import Problem

Program: TypeAlias = AgentSpec | WorkflowSpec

CLAUDE_CACHE_WRITE_FACTOR = 1.25
CLAUDE_HOUR_WRITE_FACTOR = 2.0
_PROVIDER_IDS = {"anthropic": "anthropic", "google": "google", "bedrock": "aws"}
_VENDOR_MODEL = re.compile(r"gpt-\d|o\d|chatgpt|claude|gemini|grok|deepseek-(chat|reasoner)", re.IGNORECASE)
_PRIVATE_HOST = re.compile(r"[\d.]+|.*:.*|[^.]+|.*\.(local|internal)")


class Pricer(Protocol):
    def __call__(self, tokens_in: int, tokens_out: int, cached: int, written: int, for_an_hour: int = 0, /) -> float:
        """`cached` and `written` are parts of the input, and `for_an_hour` is a part of `written`."""


async def find_pricer(spec: ModelSpec) -> Pricer | None:
    if spec.price:
        price = spec.price
        if price.cache_write is None and (spec.provider == "anthropic" or "claude" in spec.model.lower()):
            price = price.model_copy(update={"cache_write": price.input * CLAUDE_CACHE_WRITE_FACTOR})
        return functools.partial(_cost_by_entry, price)
    if spec.provider == "local":
        return functools.partial(_cost_by_entry, Price(input=0, output=0))
    if spec.extra_body.get("service_tier") == "priority":  # It costs more, by a factor that the list does not have.
        return None
    # Vendor prices do not apply to a self-hosted open model, and the price list takes a second to load.
    is_own = _PRIVATE_HOST.fullmatch(urlsplit(spec.base_url or "").hostname or "") and not _VENDOR_MODEL.match(
        spec.model
    )
    if (is_own and spec.provider not in _PROVIDER_IDS) or not _has_price_list():
        return None
    return await asyncio.to_thread(_pricer_from_list, spec)


def how_to_price() -> str:
    advice = "set price = {input = ..., output = ...} in its entry, in dollars for a million tokens"
    return advice if _has_price_list() else f"{advice}, or install the 'providers' extra for the prices of known models"


def _has_price_list() -> bool:
    return importlib.util.find_spec("genai_prices") is not None


def _cost_by_entry(
    price: Price, input_tokens: int, output_tokens: int, cached_tokens: int, written_tokens: int, hour_tokens: int = 0
) -> float:
    surcharge = 0.0 if price.cache_write is None else (price.cache_write - price.input) * (written_tokens - hour_tokens)
    surcharge += price.input * (CLAUDE_HOUR_WRITE_FACTOR - 1) * hour_tokens
    discount = 0.0 if price.cached_input is None else (price.input - price.cached_input) * cached_tokens
    return (price.input * input_tokens - discount + surcharge + price.output * output_tokens) / 1e6


def _pricer_from_list(spec: ModelSpec) -> Pricer | None:
    from genai_prices import Usage, data_snapshot

    for provider_id, url in ((_PROVIDER_IDS.get(spec.provider), spec.base_url), (None, None)):
        try:
            provider, model = data_snapshot.get_snapshot().find_provider_model(spec.model, None, provider_id, url)
            break
        except LookupError:
            continue
    else:
        return None

    def price(
        input_tokens: int, output_tokens: int, cached_tokens: int, written_tokens: int, hour_tokens: int = 0
    ) -> float:
        usage = Usage(
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            cache_read_tokens=cached_tokens,
            cache_write_tokens=min(written_tokens, input_tokens - cached_tokens),
            cache_write_1h_tokens=hour_tokens or None,
        )
        return float(model.calc_price(usage, provider).total_price)

    return price


async def price_warnings(project: Project) -> list[Problem]:
    """These are only warnings, because an error would stop the rest of the project from running."""
    entries = project.settings.models
    return [
        Problem(project.file_of(spec), place, f"model {name!r} has no price, so its calls would fail; {how_to_price()}")
        for spec, place in _dollar_budgets(project)
        for name in sorted(
            {name for each in _reachable_programs(project, spec) for name in _charged_models(project, each)}
        )
        if await find_pricer(entries[name]) is None
    ]


def _dollar_budgets(project: Project) -> Iterator[tuple[Program, str]]:
    for agent in project.agents:
        if agent.agent.budget.usd is not None:
            yield agent, "agent.budget.usd"
    for workflow in project.workflows:
        if workflow.dag.budget and workflow.dag.budget.usd is not None:
            yield workflow, "dag.budget.usd"


def _reachable_programs(project: Project, first: Program) -> list[Program]:
    """Return `first` and every program that it calls, since they all spend from its budget."""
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
        yield from (project.agents.get(task.agent) for task in spec.tasks if isinstance(task, tasks.AgentTask))
        yield from (project.workflows.get(task.workflow) for task in spec.tasks if isinstance(task, tasks.WorkflowTask))


def _charged_models(project: Project, spec: Program) -> Iterator[str]:
    entries = project.settings.models
    for name in entries.keys() & _chat_models(spec):
        yield from fallback_chain(entries, name)
    if isinstance(spec, WorkflowSpec) and not project.tools.get("embed"):
        for task in spec.tasks:
            if isinstance(task, tasks.ToolTask) and task.tool == "embed" and isinstance(task.args, dict):
                yield from entries.keys() & {str(task.args.get("model", "default"))}  # Embeddings use no fallback.


def _chat_models(spec: Program) -> Iterator[str]:
    if isinstance(spec, AgentSpec):
        yield from (spec.model, spec.agent.context.summary_model or spec.model)
        return
    for task in spec.tasks:
        is_computed = isinstance(task, tasks.DecisionTask) and task.next_steps is not None
        if isinstance(task, tasks.PromptedTask | tasks.PlanTask) and not is_computed:
            yield task.model or "default"
        elif isinstance(task, tasks.AudioTask) and task.tone:
            yield task.tone_model or "default"
