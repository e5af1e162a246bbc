"""Python files that a tool runs as a process. Importing one would run it in the worker, outside its sandbox."""

import shlex
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from hames.definitions.documents import value_at
from hames.definitions.sources import Origin, Sources
from hames.errors import DefinitionError

_COMMAND_KEYS = ("command", "mcp")


def command_scripts(folder: Path, definitions: Iterable[str]) -> set[Path]:
    """What the words of these files' commands name. A file's faults are reported when it is loaded, and not here."""
    sources, named = Sources(folder), set()
    for path in definitions:
        with suppress(DefinitionError, ValueError):
            if path.startswith("tools/") and ".py" in sources.read(path):
                named |= {folder / Origin(path, sources).resolve(word) for word in _words(sources.parse(path).content)}
    return named


def _words(content: object) -> list[str]:
    commands = [value_at(content, (key,)) for key in _COMMAND_KEYS]
    lists = [shlex.split(command) if isinstance(command, str) else command for command in commands]
    return [word for words in lists if isinstance(words, list) for word in words if isinstance(word, str)]
