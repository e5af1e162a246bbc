"""The command line's entry point. Each module in `commands` is one command or group, imported only when it is used."""

import importlib
import sys
from pathlib import Path
from typing import NoReturn

from hames.cli.exit_codes import BAD_USAGE

USAGE = """\
Usage: hames COMMAND [OPTIONS]

  Durable AI agents and LLM workflows. `hames COMMAND --help` says more.

Commands:
{commands}

Options, before or after the command:
  --project DIR  The project folder; by default the current one.
  --json         Write one JSON document to standard output.
  --version      Show the version."""
# The options that may come before the command, each with the number of words that it takes up.
_LEADING_OPTIONS = {"--json": 1, "--project": 2, "--url": 2, "--key": 2, "--user": 2, "--role": 2, "--tenant": 2}


def main() -> NoReturn:
    try:
        sys.exit(_dispatch(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)


def _dispatch(words: list[str]) -> int:
    leading: list[list[str]] = []
    while words and (length := _LEADING_OPTIONS.get(_flag(words[0]))):
        length = 1 if "=" in words[0] else length
        leading, words = [*leading, words[:length]], words[length:]
    modules = {file.stem: file for file in sorted(Path(__file__).with_name("commands").glob("[a-z]*.py"))}
    if not words or words[0] in ("--help", "-h", "help"):
        listed = "\n".join(f"  {name:<10}{_summary(file)}" for name, file in modules.items())
        print(USAGE.format(commands=listed), file=sys.stdout if words else sys.stderr)
        return 0 if words else BAD_USAGE
    if words[0] == "--version":
        print("hames", importlib.import_module("importlib.metadata").version("hames"))
        return 0
    from hames.cli.command import invoke

    name, *rest = words
    end = rest.index("--") if "--" in rest else len(rest)
    # Leading options move to the end, past any subcommand, where they must not override a value that was typed later.
    overridden = set(map(_flag, rest[:end])) - {"--role"}
    moved = [word for option in leading if _flag(option[0]) not in overridden for word in option]
    return invoke(name, list(modules), rest[:end] + moved + rest[end:])


def _flag(word: str) -> str:
    return word.partition("=")[0]


def _summary(file: Path) -> str:
    """The first line of a command's docstring, read without importing it."""
    with file.open(encoding="utf-8") as lines:
        return lines.readline().strip().strip('"')
