"""What every command is handed: the shared options, the terminal, and the way to an engine or a client."""

import shlex
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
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

    def engine(self, *, makes_store: bool = True, **options: Any) -> "Engine":
        """The project's engine, for `async with`. Without `makes_store`, a store that does not exist reads as empty."""
        from hames.runtime.engine import Engine
        from hames.store.store import IN_MEMORY, sqlite_file

        engine = Engine(self.folder, **options)
        if not makes_store and (file := sqlite_file(engine.store_url, engine.folder)) and not file.exists():
            engine.store_url = IN_MEMORY
        return engine

    @property
    def has_definitions(self) -> bool:
        """A folder with none has nothing to start, and is most likely the wrong one."""
        from hames.definitions.project import KINDS

        return any((self.folder / kind).is_dir() for kind in KINDS)

    def client(self, *, starts: bool = False) -> AbstractAsyncContextManager[Client]:
        """The project's runs: those of its store or, with --url, those of a server. With `starts`, it may add one."""
        if self.url:
            from hames.cli import remote

            return remote.connect(self)
        from hames.cli import local

        return local.connect(self, makes_store=starts and self.has_definitions)

    def spell(self, name: str, *arguments: str, options: Sequence[str] = ()) -> str:
        """A command line that reaches the same runs as this one, ready to paste. It never holds the key."""
        shared = {"--url": self.url, "--tenant": self.tenant, "--project": self.folder != Path() and str(self.folder)}
        options = [*options, *(word for flag, value in shared.items() if value for word in (flag, value))]
        if any(argument.startswith("-") for argument in arguments):
            return shlex.join(["hames", name, *options, "--", *arguments])
        return shlex.join(["hames", name, *arguments, *options])
