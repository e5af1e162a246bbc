"""Draw a workflow, as text or for Mermaid."""

from typing import Annotated, Literal

import typer

from hames.cli.command import Invocation, command
from hames.errors import UsageError


@command
async def main(
    call: Invocation,
    name: Annotated[str, typer.Argument(metavar="NAME", help="A workflow file's name, or name@version.")],
    format: Annotated[Literal["text", "mermaid"], typer.Option(help="How to draw it.")] = "text",
) -> None:
    from hames.definitions.workflow.spec import WorkflowSpec
    from hames.store.store import IN_MEMORY
    from hames.workflows import drawing

    async with call.engine(store=IN_MEMORY) as engine:
        spec = (await engine.catalog()).find(name).spec
    if not isinstance(spec, WorkflowSpec):
        raise UsageError(f"{name} finds its steps as it runs; only a workflow file has a graph")
    draw = drawing.as_mermaid if format == "mermaid" else drawing.as_text
    call.terminal.result(drawing.as_json(spec), draw(spec))
