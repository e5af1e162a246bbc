"""Have a model write a workflow for a goal, show it for approval, and run it."""

import io
import re
import time
from pathlib import Path
from typing import Annotated

import typer

from hames.cli.command import client_command
from hames.cli.following import EXIT_CODES, NEEDS_SOMEONE, conclude, follow
from hames.cli.invocation import Invocation
from hames.errors import UsageError
from hames.journal.events import Kind
from hames.journal.values import JsonObject


@client_command
async def main(
    call: Invocation,
    goal: Annotated[str, typer.Argument(metavar="GOAL", help="What is to be done.")],
    tools: Annotated[
        list[str] | None, typer.Option("--tool", metavar="NAME", help="Use only these; a name or a glob.")
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="ENTRY", help="The model that plans.")] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Run the plan without asking.")] = False,
    save: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the plan as a YAML workflow.")] = None,
    id: Annotated[str | None, typer.Option("--id", metavar="ID", help="If this run exists, follow it.")] = None,
) -> int:
    from hames.cli.local import LocalClient

    if call.url:
        raise UsageError("hames plan works on the local project; on a server, run a workflow with a plan task")
    if not goal.strip():
        raise UsageError("the goal is empty")
    if save:
        _require_free(save)
    since = time.time() - 0.001
    async with call.engine() as engine:
        caller = engine.caller(call.user, call.roles or (), call.tenant)
        client = LocalClient(engine, caller)
        record = await engine.start_plan(goal, tools=tools or ["*"], model=model, review=not yes, id=id, caller=caller)
        call.terminal.note(f"Run {record.id} of a plan", "bold")
        run = await follow(call, client, record.id, since)
        await conclude(call, client, run, None)
        for event in await client.events(record.id) if save else ():
            if save and (event["kind"], event["path"]) == (Kind.STEP_DONE, "plan"):
                _save(save, event["data"]["output"]["output"], goal, model)
                call.terminal.note(f"Saved {save}")
    return EXIT_CODES.get(run["status"], NEEDS_SOMEONE)


def _require_free(path: Path) -> None:
    if path.suffix not in (".yaml", ".yml"):
        raise UsageError(f"a plan is saved as YAML; name the file {path.stem}.yaml")
    if path.exists():
        raise UsageError(f"{path} exists already")


def _save(path: Path, plan: JsonObject, goal: str, model: str | None) -> None:
    from ruamel.yaml import YAML

    from hames.workflows.planner import as_workflow

    name = re.sub(r"\W+", "_", path.stem)
    writer, text = YAML(), io.StringIO()
    writer.width = 2**20  # a folded line could hide a ${NAME} from the escape below
    writer.dump(as_workflow(plan, name=name, goal=goal, model=model), text)
    path.parent.mkdir(parents=True, exist_ok=True)
    # What a model wrote must not read the environment once it is a definition.
    path.write_text(re.sub(r"\$(?=\{[A-Za-z_]\w*(:-[^}]*)?\})", "$$", text.getvalue(), flags=re.A), "utf-8")
