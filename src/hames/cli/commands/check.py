"""Find every error in the definitions, without running anything."""

import dataclasses
import json

from hames.cli.command import Invocation, command
from hames.cli.exit_codes import BAD_USAGE
from hames.cli.terminal import counted
from hames.errors import DefinitionError, Problem
from hames.journal.values import JsonObject


@command
async def main(call: Invocation) -> int:
    problems, warnings, found = await _check_project(call)
    for problem in problems:
        call.terminal.note(f"error: {problem}", "red")
    for warning in warnings:
        call.terminal.note(f"warning: {warning}", "yellow")
    findings = {"problems": problems, "warnings": warnings}
    document = {kind: [dataclasses.asdict(each) for each in listed] for kind, listed in findings.items()}
    lines = [f"{counted(len(problems), 'problem')} found."] if problems else _describe(found)
    call.terminal.result({"ok": not problems, **document, **found}, "\n".join(lines))
    return BAD_USAGE if problems else 0


async def _check_project(call: Invocation) -> tuple[list[Problem], list[Problem], JsonObject]:
    from hames.definitions.settings import read_settings
    from hames.models.prices import price_warnings
    from hames.store.store import IN_MEMORY

    settings, problems = read_settings(call.folder)
    try:
        async with call.engine(store=IN_MEMORY, settings=settings) as engine:
            catalog = await engine.catalog()
    except DefinitionError as error:
        return problems + error.problems, [], {}
    entries, workflows = catalog.entries(), catalog.project.workflows
    found = {
        "workflows": [entry.name for entry in entries if entry.kind != "agent"],
        "agents": [entry.name for entry in entries if entry.kind == "agent"],
        "tools": catalog.services.tools.names(),
        "inferred_schemas": {spec.name: spec.inferred_schemas for spec in workflows if spec.inferred_schemas},
    }
    return problems, [*catalog.warnings, *await price_warnings(catalog.project)], found


def _describe(found: JsonObject) -> list[str]:
    lines = [
        f"{workflow}: task {task} gets the inferred schema {json.dumps(schema, ensure_ascii=False)}"
        for workflow, schemas in found["inferred_schemas"].items()
        for task, schema in schemas.items()
    ]
    counts = [counted(len(found[f"{kind}s"]), kind) for kind in ("workflow", "agent", "tool")]
    return [*lines, f"No problems in {counts[0]}, {counts[1]} and {counts[2]}."]
