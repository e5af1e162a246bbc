"""Picks up changed definitions. Broken ones are reported, and the last good ones stay."""

import asyncio
import logging
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from hames.definitions.loading.project import DEFINITION_SUFFIXES, KINDS
from hames.errors import HamesError
from hames.runtime.engine import Engine

Stamps: TypeAlias = dict[Path, tuple[int, int, int]]

POLL_S = 0.5
RETRY_BROKEN_S = 5  # the cure may be a file that nothing has read yet
_SUFFIXES = (*DEFINITION_SUFFIXES, ".py")

log = logging.getLogger("hames.server")


class Reloader:
    """Make it before the definitions are first loaded."""

    def __init__(self, engine: Engine) -> None:
        self.problems: list[str] = []  # why the files as they are now are not in use
        self._engine = engine
        self._seen: Stamps | None = None
        self._made_at_ns = time.time_ns()
        self._tried_at = 0.0

    async def watch(self) -> None:
        while True:
            await self.check()
            await self._engine.host.clock.sleep(POLL_S)

    async def check(self) -> None:
        project = (await self._engine.catalog()).project
        # Taken before loading, so that an edit made meanwhile shows as a change next time.
        stamps = await asyncio.to_thread(_stamps, project.folder, list(project.sources))
        if self._seen is None:
            self._seen = {path: stamp for path, stamp in stamps.items() if stamp[0] < self._made_at_ns}
        changed, self._seen, now = stamps != self._seen, stamps, self._engine.host.clock.now()
        if not (changed or (self.problems and now - self._tried_at > RETRY_BROKEN_S)):
            return
        self._tried_at = now
        try:
            await self._engine.reload()
        except HamesError as error:
            self._report(error.message.splitlines())
        else:
            log.info("reloaded the definitions")
            self._report([])

    def _report(self, problems: list[str]) -> None:
        if problems == self.problems:
            return
        self.problems = problems
        message = "the definitions load again"
        if problems:
            message = "the changed definitions are broken, so the last good ones stay:\n" + "\n".join(problems)
            log.warning(message)
        self._engine.store.notifications.alert(
            "definitions_broken", "warning", "project", message, resolved=not problems
        )


def _stamps(folder: Path, sources: Iterable[str]) -> Stamps:
    paths = [folder / source for source in ("hames.toml", ".env", *sources)]
    stamps = {}
    with suppress(OSError):  # a folder went while it was listed, and the next look sees the result
        paths += [path for kind in KINDS for path in (folder / kind).rglob("*") if path.suffix.lower() in _SUFFIXES]
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            stamps[path] = status.st_mtime_ns, status.st_size, status.st_ino
    return stamps
