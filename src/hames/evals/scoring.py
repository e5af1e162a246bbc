"""The scorers that need no model. Each returns None if the run passes, or the reason why it fails."""

import asyncio
import inspect
import runpy
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from hames.definitions.templates.render import guard
from hames.errors import StepError, UsageError
from hames.evals.datasets import Case
from hames.evals.recording import contains
from hames.journal.secrets import shorten
from hames.journal.values import Json, JsonObject, copy
from hames.models.outputs import json_text

Verdicts: TypeAlias = dict[str, str | None]

BUILT_IN = ("status", "expected", "tool_calls", "expect", "judge")
QUOTED_CHARS = 200


def load_scorers(refs: Sequence[str]) -> dict[str, Callable[..., Any]]:
    """Load each `FILE.py:FUNCTION`. A scorer is named after its function, or its whole ref if that name is taken."""
    names = {ref: ref.rpartition(":")[2] for ref in refs}
    taken = Counter([*BUILT_IN, *names.values()])
    return {name if taken[name] == 1 else ref: _load_scorer(ref) for ref, name in names.items()}


def _load_scorer(ref: str) -> Callable[..., Any]:
    file, _, name = ref.rpartition(":")
    if not Path(file).is_file():
        raise UsageError(f"--scorer takes FILE.py:FUNCTION, and there is no file {file or ref!r}")
    try:
        function: Callable[..., Any] | None = runpy.run_path(file).get(name)
    except Exception as error:
        raise UsageError(f"cannot import {file}: {type(error).__name__}: {error}") from None
    if not callable(function):
        raise UsageError(f"{file} has no function {name!r}")
    return function


async def score(
    case: Case, run: JsonObject, expressions: Sequence[str], functions: dict[str, Callable[..., Any]]
) -> Verdicts:
    """`run` is the run as `hames show` gives it, with its tool `calls`."""
    verdicts: Verdicts = {"status": _check_status(case, run)}
    if "expected" in case.model_fields_set:
        fits = contains(run["output"], case.expected)
        verdicts["expected"] = None if fits else f"expected {_quoted(case.expected)}, got {_quoted(run['output'])}"
    if case.tool_calls is not None:
        verdicts["tool_calls"] = _check_tool_calls(case.tool_calls, run["calls"])
    files = {name: str(path) for name, path in case.files.items()}
    given = case.model_dump(exclude={"answers", "files"}) | {"files": files}
    if all_expressions := [*case.expect, *expressions]:
        names = given | {"output": run["output"], "calls": run["calls"], "run": run}
        verdicts["expect"] = next(filter(None, (_check_expression(each, names) for each in all_expressions)), None)
    for name, function in functions.items():
        verdicts[name] = await _run_scorer(name, function, copy(given), copy(run))
    return verdicts


def _check_status(case: Case, run: JsonObject) -> str | None:
    if run["status"] == case.status:
        return None
    waits = ", ".join(f"{wait['kind']} at {wait['path']}" for wait in run["waits"])
    cause = run["error"]["message"] if run["error"] else waits
    return f"its status is {run['status']}: {cause}".removesuffix(": ")


def _check_tool_calls(expected: list[JsonObject], made: list[JsonObject]) -> str | None:
    """The expected calls must appear in order, with any others between them. An empty list allows no calls."""
    unmatched = iter(made)
    for wanted in expected:
        if not any(contains(call, wanted) for call in unmatched):
            return f"expected the call {_quoted(wanted)}; it called {_quoted([call['tool'] for call in made])}"
    return f"expected no call, and it called {made[0]['tool']}" if made and not expected else None


def _check_expression(expression: str, names: JsonObject) -> str | None:
    try:
        return None if guard(expression, names) else f"not true: {expression}, with {_quoted(names['output'])}"
    except StepError as error:
        return error.message


async def _run_scorer(name: str, function: Callable[..., Any], case: JsonObject, run: JsonObject) -> str | None:
    try:
        verdict = await asyncio.to_thread(function, case, run)
        verdict = await verdict if inspect.isawaitable(verdict) else verdict
    except Exception as error:
        return f"{name} raised {type(error).__name__}: {error}".removesuffix(": ")
    if not isinstance(verdict, bool):
        return f"{name} must return True or False, not {verdict!r:.100}"
    return None if verdict else f"{name} returned False"


def _quoted(value: Json) -> str:
    return shorten(repr(value) if isinstance(value, str) else json_text(value), QUOTED_CHARS)
