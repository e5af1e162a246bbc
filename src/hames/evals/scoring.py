"""The scorers that need no model. Each returns None if the run passes, or the reason why it fails."""

import asyncio
import inspect
import runpy
import traceback
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import TypeAlias

from hames.definitions.templates.render import guard
from hames.errors import StepError, UsageError
from hames.evals.datasets import Case, Turn
from hames.evals.recording import contains
from hames.journal.secrets import shorten
from hames.journal.values import Json, JsonObject, copy, to_json
from hames.models.outputs import json_text

Verdicts: TypeAlias = dict[str, str | None]
Scorer: TypeAlias = Callable[[JsonObject, JsonObject], bool | Awaitable[bool]]

BUILT_IN = ("status", "expected", "tool_calls", "expect", "judge")
QUOTED_CHARS = 200


def load_scorers(scorers: Sequence[str | Scorer]) -> dict[str, Scorer]:
    """Load each `FILE.py:FUNCTION`. A scorer is named after its function, or its whole ref if that name is taken."""
    functions = {}
    for number, scorer in enumerate(scorers, 1):
        if isinstance(scorer, str):
            functions[scorer] = _load_scorer(scorer)
        elif callable(scorer):
            functions[f"{number}:{getattr(scorer, '__name__', 'scorer')}"] = scorer
        else:
            raise UsageError(f"a scorer is a function or FILE.py:FUNCTION, not {scorer!r:.100}")
    names = {ref: ref.rpartition(":")[2] for ref in functions}
    taken = Counter([*BUILT_IN, *names.values()])
    return {name if taken[name] == 1 else ref: functions[ref] for ref, name in names.items()}


def _load_scorer(ref: str) -> Scorer:
    file, _, name = ref.rpartition(":")
    if not Path(file).is_file():
        raise UsageError(f"a scorer is FILE.py:FUNCTION, and there is no file {file or ref!r}")
    try:
        function: Scorer | None = runpy.run_path(file).get(name)
    except Exception as error:
        raise UsageError(f"cannot import {file}: {type(error).__name__}: {error}") from None
    if not callable(function):
        raise UsageError(f"{file} has no function {name!r}")
    return function


async def score(
    case: Case, params: JsonObject, runs: list[JsonObject], expressions: Sequence[str], functions: dict[str, Scorer]
) -> Verdicts:
    """`runs` has each turn that was taken, as `hames show` gives it, with its `calls` and its `refused` calls.

    The case itself is scored on the last turn's output and the calls of all turns.
    """
    run = runs[-1] | {name: [call for each in runs for call in each[name]] for name in ("calls", "refused")}
    run |= {"turns": runs} if case.turns else {}
    expected = case.expected_beside(run["output"])
    given = to_json(case.model_dump(exclude={"answers"}), "case") | {"params": params, "expected": expected}
    verdicts: Verdicts = {}
    for number, (turn, its_run) in enumerate(zip(case.turns, runs, strict=False), 1):
        names = given | given["turns"][number - 1] | {"params": params | turn.params}
        for scorer, reason in _check(turn, turn.expected, its_run, turn.expect, names).items():
            verdicts[scorer] = verdicts.get(scorer) or (reason and f"turn {number}: {reason}")
    for scorer, reason in _check(case, expected, run, [*case.expect, *expressions], given).items():
        verdicts[scorer] = verdicts.get(scorer) or reason
    if reason := verdicts.get("expected"):
        verdicts["expected"] = reason + case.hint_for_expected(run["output"])
    for name, function in functions.items():
        verdicts[name] = await _run_scorer(name, function, copy(given), copy(run))
    return verdicts


def _check(turn: Turn, expected: Json, run: JsonObject, expressions: Sequence[str], names: JsonObject) -> Verdicts:
    verdicts: Verdicts = {"status": _check_status(turn, run)}
    if "expected" in turn.model_fields_set:
        fits = contains(run["output"], expected)
        verdicts["expected"] = None if fits else f"expected {_quoted(expected)}, got {_quoted(run['output'])}"
    if turn.tool_calls is not None:
        verdicts["tool_calls"] = _check_tool_calls(turn.tool_calls, run["calls"], run["refused"])
    if expressions:
        names = names | {"output": run["output"], "calls": run["calls"], "run": run}
        verdicts["expect"] = next(filter(None, (_check_expression(each, names) for each in expressions)), None)
    return verdicts


def _check_status(turn: Turn, run: JsonObject) -> str | None:
    if run["status"] == turn.status:
        return None
    waits = ", ".join(f"{wait['kind']} at {wait['path']}" for wait in run["waits"])
    cause = run["error"]["message"] if run["error"] else waits
    return f"its status is {run['status']}: {cause}".removesuffix(": ")


def _check_tool_calls(expected: list[JsonObject], made: list[JsonObject], refused: list[JsonObject]) -> str | None:
    """The expected calls must appear in order, with any others between them. An empty list allows no calls."""
    unmatched = iter(made)
    for wanted in expected:
        if not any(contains(call, wanted) for call in unmatched):
            if tried := next((call for call in refused if contains(call, wanted)), None):
                return f"expected the call {_quoted(wanted)}, which was refused with {tried['code']}"
            return f"expected the call {_quoted(wanted)}; it called {_quoted([call['tool'] for call in made])}"
    return f"expected no call, and it called {made[0]['tool']}" if made and not expected else None


def _check_expression(expression: str, names: JsonObject) -> str | None:
    try:
        return None if guard(expression, names) else f"not true: {expression}, with {_quoted(names['output'])}"
    except StepError as error:
        return error.message


async def _run_scorer(name: str, function: Scorer, case: JsonObject, run: JsonObject) -> str | None:
    try:
        verdict = await asyncio.to_thread(function, case, run)
        verdict = await verdict if inspect.isawaitable(verdict) else verdict
    except (asyncio.CancelledError, KeyboardInterrupt):
        raise
    except BaseException as error:  # What `sys.exit` and `pytest.fail` raise is no `Exception`.
        file = getattr(getattr(function, "__code__", None), "co_filename", None)
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        place = f" at {Path(file).name}:{lines[-1]}" if file and lines else ""
        return f"{name} raised {type(error).__name__}{place}: {error}".removesuffix(": ")
    if not isinstance(verdict, bool):
        return f"{name} must return True or False, not {verdict!r:.100}"
    return None if verdict else f"{name} returned False"


def _quoted(value: Json) -> str:
    return shorten(repr(value) if isinstance(value, str) else json_text(value), QUOTED_CHARS)
