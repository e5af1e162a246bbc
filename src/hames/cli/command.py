"""What commands are built from: the shared options, the `Invocation`, and the decorators that make a command.

A module in `commands` opens with a one-line docstring, which `hames --help` shows. It holds either one `@command`
function called `main`, or a `typer.Typer` called `app` whose subcommands are such functions. The function's first
parameter is the `Invocation`, and Typer fills the others. The function may be async, and may return an exit code.
"""

import asyncio
import functools
import importlib
import inspect
import os
import shlex
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hames.cli.exit_codes import BAD_USAGE, FAILED
from hames.cli.terminal import Terminal
from hames.clock import Clock
from hames.definitions.wording import unknown
from hames.errors import HamesError, NotFound, UsageError
from hames.runs.interface import Runs

if TYPE_CHECKING:
    from hames.definitions.settings import Settings
    from hames.runs.service import RunService
    from hames.runtime.engine import Engine
    from hames.store.store import Store

RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="The run's id.")]
WaitArgument = Annotated[str | None, typer.Argument(metavar="WAIT", help="Its id or path, if several are open.")]
IdOption = Annotated[str | None, typer.Option("--id", metavar="ID", help="If this run exists, follow it.")]
ParamOption = Annotated[list[str] | None, typer.Option("-p", "--param", metavar="K=V", help="A param, or K=@FILE.")]
TagOption = Annotated[list[str] | None, typer.Option("--tag", metavar="K=V", help="A tag; may be repeated.")]
StatusOption = Annotated[list[str] | None, typer.Option(metavar="S", help="Only this status; may be repeated.")]
NameOption = Annotated[str | None, typer.Option("--name", metavar="NAME", help="Only this workflow or agent.")]
ThreadOption = Annotated[str | None, typer.Option(metavar="T", help="Only this conversation.")]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
TenantOption = Annotated[str, typer.Option("--tenant", metavar="T", help="The tenant of the local store.")]
VersionOption = Annotated[str | None, typer.Option(metavar="V", help="Use this version of the definition.")]
CommentOption = Annotated[str | None, typer.Option(metavar="TEXT", help="Recorded with the answer.")]
OutOption = Annotated[Path | None, typer.Option("--out", metavar="DIR", help="Save the output's files here.")]
AgeOption = Annotated[str | None, typer.Option(metavar="AGE", help='Such as "12h" or "90d"; overrides hames.toml.')]


def _option(name: str, type: Any, default: Any, flag: str, **settings: Any) -> inspect.Parameter:
    annotation = Annotated[type, typer.Option(flag, show_default=False, **settings)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


_COMMON_OPTIONS = [
    _option("folder", Path, Path(), "--project", metavar="DIR", help="The project folder; by default this one."),
    _option("json", bool, False, "--json", help="Write one JSON document to standard output."),
]
_CLIENT_OPTIONS = [
    _option("user", str | None, None, "--user", metavar="U", help="Act as this user."),
    _option("roles", list[str] | None, None, "--role", metavar="R", help="Hold only this role; may be repeated."),
    _option("tenant", str | None, None, "--tenant", metavar="T", help="Act in this tenant of the local store."),
    _option("url", str | None, None, "--url", envvar="HAMES_URL", metavar="URL", help="Use this server."),
    _option("key", str | None, None, "--key", envvar="HAMES_KEY", metavar="KEY", help="The key for --url."),
]


@dataclass(frozen=True, slots=True)
class Invocation:
    """What every command receives: the terminal, the shared options, and ways to open the engine, runs or store."""

    terminal: Terminal
    folder: Path
    user: str | None = None
    roles: list[str] | None = None
    tenant: str | None = None
    url: str | None = None
    key: str | None = None

    def engine(self, *, makes_store: bool = True, **options: Any) -> "Engine":
        """Return the project's engine, for `async with`. Unless `makes_store`, a missing store is read as empty."""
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
        """A folder without definitions has nothing to start, and is probably the wrong folder."""
        from hames.definitions.loading.project import KINDS

        return any((self.folder / kind).is_dir() for kind in KINDS)

    def runs(self, *, starts: bool = False) -> AbstractAsyncContextManager[Runs]:
        """Open the runs of the local store or, with --url, of a server. Set `starts` if the command may add a run."""
        if not self.url:
            return self.local_runs(makes_store=starts and self.has_definitions)
        from hames.runs import remote

        if self.tenant or (self.roles and not self.user):
            raise UsageError("with --url the key decides the tenant, and --role goes only with --user")
        return remote.connect(self.url, self.key or "", self.user, self.roles or (), self._proxy_for(self.url))

    def _proxy_for(self, url: str) -> str | None:
        from hames.definitions.proxies import proxy_for

        if not (proxy := proxy_for(url)):
            return None
        from hames.definitions.settings import read_settings

        # The project's variables need not be set for a command that works on a server.
        return proxy if read_settings(self.folder, for_replay=True)[0].egress.proxy else None

    @asynccontextmanager
    async def local_runs(self, *, makes_store: bool, streams: bool = False) -> AsyncIterator["RunService"]:
        """Open the runs of the local store. This process works on the runs that it follows."""
        from hames.dispatch.worker import WorkerSettings
        from hames.kernel.halts import EFFECT_GRACE_S
        from hames.runs.caller import local_caller
        from hames.runs.service import RunService

        no_grace = WorkerSettings(shutdown_grace_s=0)
        async with self.engine(makes_store=makes_store, worker_settings=no_grace, streams=streams) as engine:
            try:
                yield RunService(engine, local_caller(engine.settings, self.user, self.roles or None, self.tenant))
            finally:
                # Other steps can be repeated, but an interrupted effect would be left in doubt.
                if engine.worker.has_effects_in_flight:
                    self.terminal.note(
                        f"Waiting up to {EFFECT_GRACE_S:.0f} s for effects in flight; Ctrl-C stops at once."
                    )
                    await engine.worker.drain(EFFECT_GRACE_S)

    @asynccontextmanager
    async def existing_store(self) -> AsyncIterator[tuple["Store", "Settings"]]:
        """Open the store for maintenance, without loading definitions or starting a worker."""
        from hames.definitions.settings import load_settings
        from hames.store.store import open_store

        self.store_file(settings := load_settings(self.folder))
        async with await open_store(settings.store, self.folder, Clock(), settings.archive) as store:
            yield store, settings

    def store_file(self, settings: "Settings") -> Path | None:
        """The file of a SQLite store. It must exist, or work in the wrong folder would look like success."""
        from hames.store.store import sqlite_file

        if (file := sqlite_file(settings.store, self.folder)) and not file.exists():
            raise NotFound(f"there is no store at {file}")
        return file

    def spell(self, name: str, *arguments: str, options: Sequence[str] = ()) -> str:
        """Build a command line for the user to paste. It reaches the same runs, and never includes the key."""
        shared = {"--url": self.url, "--tenant": self.tenant, "--project": self.folder != Path() and str(self.folder)}
        options = [*options, *(word for flag, value in shared.items() if value for word in (flag, value))]
        if any(argument.startswith("-") for argument in arguments):
            return shlex.join(["hames", name, *options, "--", *arguments])
        return shlex.join(["hames", name, *arguments, *options])


def time_before(age: str | float, option: str = "--older-than") -> float:
    """Convert the value of an option such as `AgeOption` to the timestamp of that long ago."""
    from hames.definitions.base import seconds

    try:
        return Clock().now() - seconds(age)
    except ValueError as error:
        raise UsageError(f"{option}: {error}") from None


def command(function: Callable[..., Any]) -> Callable[..., int]:
    """Make a function a command, with the options --project and --json."""
    return _with_options(function, _COMMON_OPTIONS)


def client_command(function: Callable[..., Any]) -> Callable[..., int]:
    """Like `command`, but also add the options that `Invocation.runs` reads: --user, --role, --tenant, --url, --key."""
    return _with_options(function, _CLIENT_OPTIONS + _COMMON_OPTIONS)


def invoke(name: str, known: list[str], words: list[str]) -> int:
    """Run a command and return its exit code. No error that a user can cause ends in a traceback."""
    terminal = Terminal(json="--json" in words)
    try:
        if name not in known:
            raise UsageError(unknown("command", name, known))
        code = _load(name).main(words, f"hames {name}", standalone_mode=False, obj=terminal)
        terminal.flush()
        return code if isinstance(code, int) else 0
    except typer.TyperException as error:
        terminal.fail(UsageError(f"{error.format_message()}\nSee `hames {name} --help`."))
        return BAD_USAGE
    except HamesError as error:
        terminal.fail(error)
        return BAD_USAGE if isinstance(error, UsageError) else FAILED
    except BrokenPipeError:  # The reader of the output, such as `head`, has closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), terminal.stdout.fileno())
        return 0
    except OSError as error:
        terminal.fail(HamesError(str(error), code="os_error"))
        return FAILED


def _load(name: str) -> Any:
    module = importlib.import_module(f"hames.cli.commands.{name}")
    if not (app := getattr(module, "app", None)):
        app = typer.Typer()
        app.command(help=module.__doc__)(module.main)
    app.rich_markup_mode = None
    app.info.help = module.__doc__
    app._add_completion = False
    loaded = typer.main.get_command(app)
    loaded.context_settings["help_option_names"] = ["-h", "--help"]
    return loaded


def _with_options(function: Callable[..., Any], options: list[inspect.Parameter]) -> Callable[..., int]:
    @functools.wraps(function)
    def wrapper(context: typer.Context, **given: Any) -> int:
        shared = {option.name: given.pop(f"shared_{option.name}") for option in options}
        terminal: Terminal = context.obj
        terminal.json = shared.pop("json")
        terminal.take_over(stdout=terminal.json or options is not _COMMON_OPTIONS)
        outcome = function(Invocation(terminal, **shared), **given)
        return (asyncio.run(outcome) if inspect.iscoroutine(outcome) else outcome) or 0

    parameters = [
        inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=typer.Context),
        *list(inspect.signature(function).parameters.values())[1:],
        *(option.replace(name=f"shared_{option.name}") for option in options),
    ]
    vars(wrapper)["__signature__"] = inspect.Signature(parameters)
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
