"""What every command is handed: the shared options, the terminal, and the way to an engine or the runs."""

import shlex
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hames.cli.terminal import Terminal
from hames.errors import UsageError
from hames.runs.interface import Runs

if TYPE_CHECKING:
    from hames.runs.service import RunService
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
        from hames.definitions.settings import load_settings
        from hames.runtime.engine import Engine
        from hames.store.store import IN_MEMORY, sqlite_file

        if not makes_store and self.folder.is_dir():
            settings = options["settings"] = load_settings(self.folder.resolve())
            if (file := sqlite_file(settings.store, self.folder)) and not file.exists():
                options["store"] = IN_MEMORY
        return Engine(self.folder, **options)

    @property
    def has_definitions(self) -> bool:
        """A folder with none has nothing to start, and is most likely the wrong one."""
        from hames.definitions.loading.project import KINDS

        return any((self.folder / kind).is_dir() for kind in KINDS)

    def runs(self, *, starts: bool = False) -> AbstractAsyncContextManager[Runs]:
        """The project's runs: those of its store or, with --url, those of a server. With `starts`, it may add one."""
        if not self.url:
            return self.local_runs(makes_store=starts and self.has_definitions)
        from hames.runs import remote

        if self.tenant or (self.roles and not self.user):
            raise UsageError("with --url the key decides the tenant, and --role goes only with --user")
        return remote.connect(self.url, self.key or "", self.user, self.roles or ())

    @asynccontextmanager
    async def local_runs(self, *, makes_store: bool, streams: bool = False) -> AsyncIterator["RunService"]:
        """This process is the worker of the runs that it follows."""
        from hames.dispatch.worker import WorkerSettings
        from hames.kernel.halts import EFFECT_GRACE_S
        from hames.runs.caller import local_caller
        from hames.runs.service import RunService

        impatient = WorkerSettings(shutdown_grace_s=0)
        async with self.engine(makes_store=makes_store, worker_settings=impatient, streams=streams) as engine:
            try:
                yield RunService(engine, local_caller(engine.settings, self.user, self.roles or None, self.tenant))
            finally:
                # Any other step can simply be taken again, but an effect that is cut off is left in doubt.
                if engine.worker.has_effects_in_flight:
                    self.terminal.note(
                        f"Waiting up to {EFFECT_GRACE_S:.0f} s for effects in flight; Ctrl-C stops at once."
                    )
                    await engine.worker.drain(EFFECT_GRACE_S)

    def spell(self, name: str, *arguments: str, options: Sequence[str] = ()) -> str:
        """A command line that reaches the same runs as this one, ready to paste. It never holds the key."""
        shared = {"--url": self.url, "--tenant": self.tenant, "--project": self.folder != Path() and str(self.folder)}
        options = [*options, *(word for flag, value in shared.items() if value for word in (flag, value))]
        if any(argument.startswith("-") for argument in arguments):
            return shlex.join(["hames", name, *options, "--", *arguments])
        return shlex.join(["hames", name, *arguments, *options])
