"""Print the JSON Schema of a kind of definition file, for editors."""

from typing import Annotated, Literal

import typer

from hames.cli.command import Invocation, command


@command
def main(
    call: Invocation, kind: Annotated[Literal["settings", "workflow", "agent", "tool"], typer.Argument(metavar="KIND")]
) -> None:
    from hames.definitions.schema.editors import editor_schema

    call.terminal.result(editor_schema(kind))
