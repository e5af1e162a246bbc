"""Replays an exported run as a test."""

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
    include: Iterable[object] = (),
) -> Any:
    """Replay a file from `hames export` against a project's definitions, and return the resulting output.

    Raises an `AssertionError` with the first difference. With `strict`, the run must also end as it did. `include` adds
    workflows, agents and tools from outside the project's folders. Both sync and async tests can call this.
    """
    from hames.runs.recordings import replay_file

    __tracebackhide__ = True
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(asyncio.run, replay_file(Path(file), Path(project), version, include)).result()
    if difference := result.difference or (strict and result.ending):
        raise AssertionError(f"{file} does not replay: {difference}")
    return result.output
