"""Give a new version a share of the runs, then promote it or roll it back."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Literal

import typer

from hames.cli.command import Invocation, command
from hames.cli.terminal import mean_cost, percent, seconds, spread, table, tokens
from hames.errors import NotFound
from hames.journal.values import JsonObject
from hames.runtime import releases
from hames.runtime.engine import Engine

app = typer.Typer()

Name = Annotated[str, typer.Argument(metavar="NAME", help="A workflow, an agent or a tool.")]
ToolOption = Annotated[bool, typer.Option("--tool", help="NAME is a tool, although a workflow or agent has it too.")]
_HEADINGS = ("", "VERSION", "RUNS", "FAILED", "95% INTERVAL", "TOKENS", "COST", "TIME")


@app.command()
@command
async def hold(
    call: Invocation,
    name: Name,
    version: Annotated[str | None, typer.Argument(metavar="[VERSION]", help="By default the one in use.")] = None,
    tool: ToolOption = False,
) -> None:
    """Keep new runs on one version, even when higher versions are added."""
    await _steer(call, name, lambda engine: releases.hold(engine, name, version, tool=tool))


@app.command()
@command
async def start(
    call: Invocation,
    name: Name,
    version: Annotated[str, typer.Argument(metavar="VERSION", help="The canary.")],
    share: Annotated[int, typer.Option(min=1, max=99, metavar="PERCENT", help="Of new runs.")] = 10,
    stable: Annotated[str | None, typer.Option(metavar="V", help="The version of the other runs.")] = None,
    sticky: Annotated[Literal["user", "thread", "run"], typer.Option(help="What keeps its version.")] = "user",
    tool: ToolOption = False,
) -> None:
    """Send a share of new runs to a version."""
    await _steer(
        call,
        name,
        lambda engine: releases.start(engine, name, version, share / 100, stable=stable, sticky=sticky, tool=tool),
    )


@app.command()
@command
async def share(
    call: Invocation, name: Name, percentage: Annotated[int, typer.Argument(min=1, max=99, metavar="PERCENT")]
) -> None:
    """Change the canary's share."""
    await _steer(call, name, lambda engine: releases.set_share(engine, name, percentage / 100))


@app.command()
@command
async def promote(call: Invocation, name: Name) -> None:
    """Send all new runs to the canary."""
    await _steer(call, name, lambda engine: releases.conclude(engine, name, "promoted"))


@app.command()
@command
async def rollback(call: Invocation, name: Name) -> None:
    """Send all new runs to the stable version."""
    await _steer(call, name, lambda engine: releases.conclude(engine, name, "rolled_back"))


@app.command()
@command
async def release(call: Invocation, name: Name) -> None:
    """Forget the rollout, so that new runs get the highest version."""
    async with call.engine(makes_store=False) as engine:
        await engine.rollouts.release(name)
    call.terminal.result({"released": name}, f"New runs of {name} get its highest version.")


@app.command()
@command
async def status(call: Invocation) -> None:
    """Show every rollout, with the figures of both versions."""
    async with call.engine(makes_store=False) as engine:
        rollouts = await _report(call, engine)
    call.terminal.result(rollouts, "\n\n".join(map(_describe, rollouts)) or "There are no rollouts.")


async def _steer(call: Invocation, name: str, change: Callable[[Engine], Awaitable[None]]) -> None:
    async with call.engine(makes_store=call.has_definitions) as engine:
        await change(engine)
        found = next((each for each in await _report(call, engine) if each["name"] == name), None)
    if found is None:
        raise NotFound(f"the rollout of {name} was released meanwhile")
    call.terminal.result(found, _describe(found))


async def _report(call: Invocation, engine: Engine) -> list[JsonObject]:
    rollouts = await releases.report(engine)
    for warning in (warning for rollout in rollouts for warning in rollout["warnings"]):
        call.terminal.note(f"warning: {warning}", "yellow")
    return rollouts


def _describe(rollout: JsonObject) -> str:
    name, state = f"{rollout['kind']} {rollout['name']}", rollout["state"].replace("_", " ")
    since = f" since {rollout['changed_at']}" if rollout["changed_at"] else ""
    if len(rollout["serving"]) > 1:
        share = f"{percent(rollout['share'])} of new runs, by {rollout['sticky']},"
        headline = f"{name}: {share} get version {list(rollout['serving'])[-1]}{since}."
    else:
        reason = f" ({rollout['reason']})" if rollout["reason"] else ""
        served = f" All new runs get version {rollout['serves']}." if rollout["serves"] else ""
        headline = f"{name}: {state}{since}{reason}.{served}"
    if rollout["canary"] is None:
        return headline
    return f"{headline}\n{table([_HEADINGS, *(_row(arm, rollout[arm]) for arm in ('stable', 'canary'))])}"


def _row(title: str, arm: JsonObject) -> list[object]:
    failed = f"{arm['failed']} ({percent(arm['failure_rate'])})" if arm["runs"] else ""
    interval = spread(arm["interval"]) if arm["runs"] else ""
    averages = tokens(arm["tokens"]), mean_cost(arm["usd"], arm["unpriced"]), seconds(arm["mean_s"])
    return [title, arm["version"], arm["runs"], failed, interval, *averages]
