"""What every command is handed: the shared options, the terminal, and the way to an engine or a client."""

import contextlib
import importlib
import shlex
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hames.cli.client import Client
from hames.cli.terminal import Terminal

if TYPE_CHECKING:
    from hames.runtime.engine import Engine


@dataclass(frozen=True, slots=True)
class Invocation:
    terminal: Terminal
    folder: Path
    user: str | None = None
    roles: list[str] | None = None
    tenant: str | None = None
    url: str | None = None
    key: str | None = None

    def engine(self, **options: Any) -> "Engine":
        """The project's engine, for `async with`."""
        from hames.runtime.engine import Engine

        return Engine(self.folder, **options)

    @contextlib.asynccontextmanager
    async def client(self) -> AsyncIterator[Client]:
        """The project's runs: those of its store or, with --url, those of a server."""
        module = importlib.import_module("hames.cli.remote" if self.url else "hames.cli.local")
        async with module.connect(self) as client:
            yield client

    def spell(self, name: str, *arguments: str, options: Sequence[str] = ()) -> str:
        """A command line that reaches the same runs as this one, ready to paste. It never holds the key."""
        shared = {"--url": self.url, "--tenant": self.tenant, "--project": self.folder != Path() and str(self.folder)}
        options = [*options, *(word for flag, value in shared.items() if value for word in (flag, value))]
        if any(argument.startswith("-") for argument in arguments):
            return shlex.join(["hames", name, *options, "--", *arguments])
        return shlex.join(["hames", name, *arguments, *options])
