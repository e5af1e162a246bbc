"""How a function becomes a command.

A module in `commands` opens with a one-line docstring, which `hames --help` shows. It holds either one `@command`
function called `main`, or a `typer.Typer` called `app` whose subcommands are such functions. The function's first
parameter is the `Invocation`; the others are Typer's. It may be async, and may return an exit code.
"""

import asyncio
import functools
import importlib
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from hames.cli.exit_codes import BAD_USAGE, FAILED
from hames.cli.invocation import Invocation
from hames.cli.terminal import Terminal
from hames.definitions.wording import unknown
from hames.errors import HamesError, UsageError

RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="The run's id.")]
WaitArgument = Annotated[str | None, typer.Argument(metavar="WAIT", help="Its id or path, if several are open.")]
IdOption = Annotated[str | None, typer.Option("--id", metavar="ID", help="If this run exists, follow it.")]
ParamOption = Annotated[list[str] | None, typer.Option("-p", "--param", metavar="K=V", help="A param, or K=@FILE.")]
TenantOption = Annotated[str, typer.Option("--tenant", metavar="T", help="The tenant of the local store.")]
VersionOption = Annotated[str | None, typer.Option(metavar="V", help="Use this version of the definition.")]
CommentOption = Annotated[str | None, typer.Option(metavar="TEXT", help="Recorded with the answer.")]


def _option(name: str, type: Any, default: Any, flag: str, **settings: Any) -> inspect.Parameter:
    annotation = Annotated[type, typer.Option(flag, show_default=False, **settings)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


_FOR_ALL = [
    _option("folder", Path, Path(), "--project", metavar="DIR", help="The project folder; by default this one."),
    _option("json", bool, False, "--json", help="Write one JSON document to standard output."),
]
_FOR_CLIENTS = [
    _option("user", str | None, None, "--user", metavar="U", help="Act as this user."),
    _option("roles", list[str] | None, None, "--role", metavar="R", help="Hold only this role; may be repeated."),
    _option("tenant", str | None, None, "--tenant", metavar="T", help="Act in this tenant of the local store."),
    _option("url", str | None, None, "--url", envvar="HAMES_URL", metavar="URL", help="Use this server."),
    _option("key", str | None, None, "--key", envvar="HAMES_KEY", metavar="KEY", help="The key for --url."),
]


def command(function: Callable[..., Any]) -> Callable[..., int]:
    """Adds --project and --json."""
    return _with_options(function, _FOR_ALL)


def client_command(function: Callable[..., Any]) -> Callable[..., int]:
    """For a command that uses `Invocation.runs`. Adds --user, --role, --tenant, --url and --key as well."""
    return _with_options(function, _FOR_CLIENTS + _FOR_ALL)


def invoke(name: str, known: list[str], words: list[str]) -> int:
    """Run a command, and give its exit code. No error that a user can cause ends in a traceback."""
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
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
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
    def call(context: typer.Context, **given: Any) -> int:
        shared = {option.name: given.pop(f"shared_{option.name}") for option in options}
        terminal: Terminal = context.obj
        terminal.json = shared.pop("json")
        terminal.take_over(stdout=terminal.json or options is not _FOR_ALL)
        outcome = function(Invocation(terminal, **shared), **given)
        return (asyncio.run(outcome) if inspect.iscoroutine(outcome) else outcome) or 0

    parameters = [
        inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=typer.Context),
        *list(inspect.signature(function).parameters.values())[1:],
        *(option.replace(name=f"shared_{option.name}") for option in options),
    ]
    vars(call)["__signature__"] = inspect.Signature(parameters)
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call
