"""Score a workflow or an agent on a dataset, or compare versions and models."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from hames.cli.command import Invocation, TenantOption, command
from hames.cli.exit_codes import FAILED
from hames.cli.terminal import mean_cost, one_line, percent, seconds, spread, table, tokens
from hames.dispatch.worker import WorkerSettings
from hames.evals.results import Comparison, EvalReport, Result, Variant
from hames.runs.caller import Caller
from hames.runs.evaluation import EvalPlan, evaluate

Many = list[str] | None


@command
async def main(
    call: Invocation,
    name: Annotated[str, typer.Argument(metavar="NAME", help="A workflow or an agent.")],
    dataset: Annotated[Path, typer.Argument(metavar="DATASET", help="A CSV, TSV, xlsx, JSON or JSON Lines file.")],
    version: Annotated[Many, typer.Option(metavar="V", help="Repeat it to compare versions.")] = None,
    model: Annotated[Many, typer.Option(metavar="M", help="Use only this model; repeat it to compare.")] = None,
    expect: Annotated[Many, typer.Option(metavar="EXPR", help="Must be true of every case.")] = None,
    scorer: Annotated[Many, typer.Option(metavar="FILE:FUNCTION", help="Python, given the case and its run.")] = None,
    judge: Annotated[str | None, typer.Option(metavar="TEXT", help="A criterion for a model to judge by.")] = None,
    judge_model: Annotated[str | None, typer.Option(metavar="M", help="The model that judges.")] = None,
    repeats: Annotated[int, typer.Option(min=1, max=1000, metavar="N", help="Runs of each case.")] = 1,
    concurrency: Annotated[int, typer.Option(min=1, max=1000, metavar="N", help="Runs at once.")] = 4,
    threshold: Annotated[
        float | None, typer.Option(min=0, max=1, metavar="RATE", help="Exit 1 if the last variant passes fewer.")
    ] = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the results as JUnit XML, for CI.")] = None,
    effects: Annotated[bool, typer.Option("--effects", help="Let effects happen for real.")] = False,
    fresh: Annotated[bool, typer.Option("--fresh", help="Do not resume an unfinished eval.")] = False,
    tenant: TenantOption = "default",
) -> int:
    plan = EvalPlan(
        name,
        str(dataset),
        versions=version or (),
        models=model or (),
        repeats=repeats,
        effects=effects,
        expressions=expect or (),
        scorers=scorer or (),
        judge=judge,
        judge_model=judge_model,
    )

    def show(result: Result, done: int, total: int) -> None:
        verdict = "passed" if result["passed"] else f"failed: {'; '.join(result['reasons'])} (run {result['run']})"
        line = f"[{done}/{total}] {result['variant']}, case {result['case']} {verdict}"
        call.terminal.note(one_line(line, 600), "dim" if result["passed"] else "red")

    worker_settings = WorkerSettings() if effects else WorkerSettings(shutdown_grace_s=0)
    async with call.engine(makes_store=call.has_definitions, worker_settings=worker_settings) as engine:
        report = await evaluate(
            engine, plan, Caller(tenant=tenant), concurrency=concurrency, fresh=fresh, junit=junit, on_result=show
        )
    call.terminal.result(report, table(_rows(report)))
    last = report["variants"][-1]
    if threshold is not None and not (last["pass_rate"] or 0) >= threshold:
        message = f"{last['label']} passes {percent(last['pass_rate'])}; the threshold is {percent(threshold)}."
        call.terminal.note(message, "red")
        return FAILED
    return 0


def _rows(report: EvalReport) -> Iterator[list[str]]:
    variants = report["variants"]
    rows: dict[str, Callable[[Variant], str]] = {
        "": lambda variant: variant["label"],
        "passed": lambda variant: f"{variant['passed']} of {variant['runs']} ({percent(variant['pass_rate'])})",
        "95% interval": lambda variant: spread(variant["interval"]),
        "against the first": lambda variant: _comparison(variant["against_first"]),
        "pass every time": lambda variant: percent(variant["pass_all_rate"]),
        "stable cases": lambda variant: percent(variant["stability"]),
        "tokens a run": lambda variant: tokens(variant["tokens"]),
        "cost a run": lambda variant: mean_cost(variant["usd"], variant["unpriced"]),
        "latency p50": lambda variant: seconds(variant["p50_s"]),
        "latency p95": lambda variant: seconds(variant["p95_s"]),
    }
    for title, cell in rows.items():
        if any(cells := [cell(variant) for variant in variants]):
            yield [title, *cells]
    for scorer in dict.fromkeys(name for variant in variants for name in variant["scores"]):
        title = "judge (model-labelled)" if scorer == "judge" and report["model_labelled"] else scorer
        yield [f"score: {title}", *(percent(variant["scores"].get(scorer)) for variant in variants)]


def _comparison(first: Comparison | None) -> str:
    return f"{first['better']} better, {first['worse']} worse (p = {first['p_value']:.2g})" if first else ""
