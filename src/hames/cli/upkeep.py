"""What the commands that look after a store share. They load no definitions and start no worker."""

import contextlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Annotated

import typer

from hames.cli.invocation import Invocation
from hames.clock import Clock
from hames.errors import NotFound, UsageError

if TYPE_CHECKING:
    from hames.definitions.settings import Settings
    from hames.store.store import Store

AgeOption = Annotated[str | None, typer.Option(metavar="AGE", help='Such as "12h" or "90d"; overrides hames.toml.')]


@contextlib.asynccontextmanager
async def existing_store(call: Invocation) -> AsyncIterator[tuple["Store", "Settings"]]:
    from hames.definitions.settings import load_settings
    from hames.store.store import open_store, sqlite_file

    settings = load_settings(call.folder)
    # In the wrong folder, a backup of a new, empty store would look like success.
    if (file := sqlite_file(settings.store, call.folder)) and not file.exists():
        raise NotFound(f"there is no store at {file}")
    async with await open_store(settings.store, call.folder, Clock(), settings.archive) as store:
        yield store, settings


def time_before(age: str | float, option: str = "--older-than") -> float:
    from hames.definitions.base import seconds

    try:
        return Clock().now() - seconds(age)
    except ValueError as error:
        raise UsageError(f"{option}: {error}") from None
