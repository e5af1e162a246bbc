"""An exported run as a test."""

import asyncio
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any


def replay(
    file: str | Path,
    project: str | Path = ".",
    *,
    version: str | None = None,
    strict: bool = False,
    objects: Iterable[object] = (),
) -> Any:
    """Replay a file of `hames export` on a project's definitions, and return the output that they come to.

    Raises an `AssertionError` with the first difference. With `strict`, the run must also end as it did. `objects`
    are workflows, agents and tools from outside the project's folders. It may be called from any test, async or not.
    """
    from hames.evals.recording import read_recording
    from hames.evals.replay import Replay
    from hames.runtime.engine import Engine
    from hames.runtime.recordings import replay_today
    from hames.store.store import IN_MEMORY

    __tracebackhide__ = True

    async def run() -> Replay:
        async with Engine(project, store=IN_MEMORY, objects=objects) as engine:
            return await replay_today(engine, read_recording(Path(file)), version)

    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(lambda: asyncio.run(run())).result()
    if difference := result.difference or (strict and result.ending):
        raise AssertionError(f"{file} does not replay: {difference}")
    return result.output
