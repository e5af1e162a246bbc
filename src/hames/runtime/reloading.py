"""Reloads the definitions when their files change. If the new ones are broken, the last good ones stay in use."""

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
RETRY_BROKEN_S = 5  # The fix may be a new file that is not watched, because nothing has read it yet.
_SUFFIXES = (*DEFINITION_SUFFIXES, ".py")

log = logging.getLogger("hames.server")


class Reloader:
    """Create the reloader before the definitions are first loaded, so that it misses no edit."""

    def __init__(self, engine: Engine) -> None:
        self.problems: list[str] = []  # Why the files on disk are not in use.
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
        # Take the stamps before loading, so that an edit made during the load is seen as a change next time.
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
    with suppress(OSError):  # A folder was removed while it was listed. The next check sees the result.
        paths += [path for kind in KINDS for path in (folder / kind).rglob("*") if path.suffix.lower() in _SUFFIXES]
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            stamps[path] = status.st_mtime_ns, status.st_size, status.st_ino
    return stamps
