"""Have a model write a workflow for a goal, show it for approval, and run it."""

import io
import re
from pathlib import Path
from typing import Annotated

import typer

from hames.cli.command import IdOption, Invocation, client_command
from hames.cli.following import conclude, event_time_now, exit_code, follow, interruptible
from hames.errors import UsageError
from hames.journal.events import JournalEvent, Kind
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
    id: IdOption = None,
) -> int:
    if call.url:
        raise UsageError("hames plan works on the local project; on a server, run a workflow with a plan task")
    if not goal.strip():
        raise UsageError("the goal is empty")
    if save and save.suffix not in (".yaml", ".yml"):
        raise UsageError(f"a plan is saved as YAML; name the file {save.stem}.yaml")
    if save and save.exists():
        raise UsageError(f"{save} exists already")
    since = event_time_now()
    with interruptible(call) as followed:
        async with call.local_runs(makes_store=True) as runs:
            record = await runs.start_plan(goal, tools=tools or ["*"], model=model, review=not yes, id=id)
            followed.id = record.id
            call.terminal.note(f"Run {record.id} of a plan", "bold")
            run = await follow(call, runs, record.id, since)
            await conclude(call, runs, run, None)
            if save and (plan := _plan_in(await runs.events(record.id))):
                _save(save, plan, goal, model)
                call.terminal.note(f"Saved {save}")
    return exit_code(run)


def _plan_in(events: list[JournalEvent]) -> JsonObject | None:
    written = (event for event in reversed(events) if (event["kind"], event["path"]) == (Kind.STEP_DONE, "plan"))
    return next((event["data"]["output"]["output"] for event in written), None)


def _save(path: Path, plan: JsonObject, goal: str, model: str | None) -> None:
    from ruamel.yaml import YAML

    from hames.workflows.planner import as_workflow

    name = re.sub(r"\W+", "_", path.stem)
    writer, text = YAML(), io.StringIO()
    writer.width = 2**20  # A wrapped line could hide a ${NAME} from the escaping below.
    writer.dump(as_workflow(plan, name=name, goal=goal, model=model), text)
    path.parent.mkdir(parents=True, exist_ok=True)
    # Escape ${NAME}, so that text written by a model cannot read the environment when it is loaded as a definition.
    path.write_text(re.sub(r"\$(?=\{[A-Za-z_]\w*(:-[^}]*)?\})", "$$", text.getvalue(), flags=re.A), "utf-8")
