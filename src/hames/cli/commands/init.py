"""Make a project folder from an example."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from hames.cli.command import Invocation, command
from hames.cli.examples import DEMO, examples, find_example


@command
def main(
    call: Invocation,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Made if need be; no file in it is replaced.")] = Path(),
    name: Annotated[str, typer.Option("--example", metavar="NAME", help=f"One of {', '.join(examples())}.")] = DEMO,
) -> None:
    example, target = find_example(name), call.folder / folder
    files = example.copy_to(target)
    commands = [f"cd {shlex.quote(str(target))}"] * (target != Path()) + example.first_commands
    call.terminal.result(
        {"folder": str(target), "example": example.folder.name, "files": [file.as_posix() for file in files]},
        "\n    ".join([f"Wrote the {example.folder.name} example to {target}. {example.summary}\nTry it:", *commands]),
    )
