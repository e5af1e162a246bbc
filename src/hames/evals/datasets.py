"""Cases: reading them from JSON, JSON Lines or a spreadsheet, and making one from a recording."""

import itertools
import json
import mimetypes
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, ValidationError, model_validator

from hames.agents.context.memory import Block
from hames.definitions.base import as_list
from hames.definitions.keywords import explain_invalid
from hames.definitions.templates.render import is_template, mistake
from hames.definitions.wording import nearest, unknown
from hames.errors import DefinitionError, Problem, UsageError
from hames.evals.columns import Cells, Columns, fields_of
from hames.evals.interceptors import CALLS, answers_of, ending_of
from hames.evals.recording import Recording, read_text
from hames.evals.spreadsheets import TEXT_SUFFIXES, WORKBOOK_SUFFIXES, Row, read_table
from hames.journal.events import Event
from hames.journal.values import BadValue, File, Json, JsonObject, to_json

MAX_CASES = 100_000
MAX_TURNS = 100
MAX_PROBLEMS = 20
_AGENT_KEYS = ("message", "history", "stage", "results", "handoff")  # For a workflow, such a column is a param.
_NOT_MADE = ("unknown_tool", "not_in_stage", "forbidden", "bad_arguments", "template", "tool_down", "tool_busy")
_SHORT_FORMS = {"tool": "tool", "url": "http_get", "signal": "signal"}


def expression(text: Json) -> str:
    """Validate an expression, written with or without its braces, and return it as a template."""
    if not isinstance(text, str):
        raise ValueError("an expression is text")
    template = text if is_template(text) else f"{{{{ {text} }}}}"
    if reason := mistake(template):
        raise ValueError(reason)
    return template


def _answer(given: Json) -> JsonObject:
    if not (isinstance(given, dict) and len(given.keys() & {"output", "error"}) == 1):
        raise ValueError("an answer is an object with either an output or an error")
    ending = ending_of(given)
    if isinstance(error := ending.get("error"), str):
        ending["error"] = {"code": "tool_failed", "message": error, "class": "tool"}
    elif "error" in ending and not (isinstance(error, dict) and error.keys() >= {"code", "message"}):
        raise ValueError("an error is text, or an object with a code and a message")
    if isinstance(given.get("type"), str) and isinstance(given.get("request"), dict):
        return given | ending
    if (key := next((key for key in _SHORT_FORMS if key in given), None)) is None:
        raise ValueError("an answer names a tool, a url or a signal")
    request = {name: given[name] for name in (key, "args") if name in given}
    return {"type": _SHORT_FORMS[key], "request": request} | ending


def _call(given: Json) -> JsonObject:
    call = {"tool": given} if isinstance(given, str) else given
    if not (isinstance(call, dict) and "tool" in call and call.keys() <= {"tool", "args"}):
        raise ValueError("a tool call is a tool's name, or {tool, args}")
    return call


def _block(given: Json) -> JsonObject:
    """Accept a plain message, or a block of an agent's memory in the form that an export writes."""
    match given:
        case {"role": "user" | "assistant" as role, "content": str()} if len(given) == 2:
            return {"message": given, "by_user": role == "user"}
        case {"message": {"role": "user" | "assistant", "content": str()}}:
            with suppress(TypeError, AttributeError):
                Block(**given).text()
                return dict(given)
    raise ValueError('an earlier message is {"role": "user" or "assistant", "content": TEXT}')


class Turn(BaseModel):
    """One request, and what must come of it."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    params: dict[str, Any] = {}
    message: str | None = None
    files: dict[str, Path] = Field({}, description="Further params, each the path of a file")
    answers: list[Annotated[dict[str, Any], BeforeValidator(_answer)]] = []
    status: Literal["succeeded", "failed", "waiting"] = "succeeded"
    expected: Any = None
    expect: Annotated[list[Annotated[str, BeforeValidator(expression)]], BeforeValidator(as_list)] = []
    tool_calls: list[Annotated[dict[str, Any], BeforeValidator(_call)]] | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_known_keys(cls, given: Json) -> Json:
        if not isinstance(given, dict):
            return given
        if unknown_keys := given.keys() - cls.model_fields.keys():
            hint = "" if nearest(key := min(unknown_keys), cls.model_fields) else ". A param goes under params"
            hint = ". A dataset is the array itself, with no object around it" if key == "cases" else hint
            raise ValueError(unknown("key", key, cls.model_fields) + hint)
        # Data frames write null for a column that a row lacks.
        return {key: value for key, value in given.items() if value is not None or key == "expected"}


def _turn(given: Json) -> Json:
    return {"message": given} if isinstance(given, str) else given


class Case(Turn):
    """With `turns`, its params, files and answers go to every turn, and its expectations are of the whole."""

    id: str
    user: str | None = None
    history: list[Annotated[dict[str, Any], BeforeValidator(_block)]] = []
    stage: str | None = None
    results: dict[str, Any] = {}
    handoff: dict[Literal["first", "to"], str] | None = Field(None, min_length=2, description="Who has the thread")
    turns: list[Annotated[Turn, BeforeValidator(_turn)]] = Field([], max_length=MAX_TURNS)
    meta: Any = Field(None, description="Free for expressions and scorers")

    _place: str | None = PrivateAttr(None)
    _cells: Cells | None = PrivateAttr(None)  # Set if the case is a row of a spreadsheet.

    @model_validator(mode="after")
    def _with_one_ending(self) -> Self:
        if self.turns and self.message is not None:
            raise ValueError("a case has either a message or turns; make the message its first turn")
        if self.turns and "status" in self.turns[-1].model_fields_set:
            self.status = self.turns[-1].status
        elif self.turns:
            self.turns[-1].status = self.status
        return self

    @property
    def place(self) -> str:
        """Where to find the case in its dataset."""
        return self._place or f"case {self.id}"

    @property
    def columns(self) -> list[str]:
        """The params that have cells of their own, if the case is a row."""
        return list(self._cells.params) if self._cells else []

    @property
    def expects_something(self) -> bool:
        """Whether it could fail for another reason than a run that does not succeed."""
        return any(
            "expected" in each.model_fields_set
            or each.expect
            or each.tool_calls is not None
            or each.status != "succeeded"
            for each in (self, *self.turns)
        )

    def requests(self) -> list[Turn]:
        return self.turns or [Turn(message=self.message, status=self.status)]

    def params_of(self, turn: Turn, schema: JsonObject | None) -> JsonObject:
        """The params of a turn, without its files."""
        return self.params | (self._cells.as_params(schema) if self._cells else {}) | turn.params

    def files_of(self, turn: Turn) -> dict[str, File]:
        return {name: _read_file(path) for name, path in (self.files | turn.files).items()}

    def answers_from(self, number: int) -> list[JsonObject]:
        """For the run that this turn starts. If the turn waits, the next one may go on in the same run."""
        answers = []
        for turn in self.turns[number - 1 :]:
            answers += turn.answers
            if turn.status != "waiting":
                break
        return answers + self.answers

    def expected_beside(self, output: Json) -> Json:
        cells = self._cells
        return cells.as_expected(self.expected, output) if cells and self.expected is not None else self.expected

    def hint_for(self, violations: Iterable[JsonObject]) -> str:
        """A suffix for a message about bad params, if the case is a row."""
        cells, keys = self._cells, Case.model_fields
        hints = (cells.hint_for(each["field"], each["reason"], keys) for each in violations if cells)
        return next(filter(None, hints), "")

    def hint_for_expected(self, output: Json) -> str:
        is_number = isinstance(output, int | float) and isinstance(self.expected, str)
        return self._cells.number_hint(self.expected) if self._cells and is_number else ""

    def identity(self) -> JsonObject:
        return self.model_dump(exclude_unset=True) | ({"cells": self._cells} if self._cells else {})

    def memory(self) -> list[JsonObject]:
        """What an agent remembers when the case begins, as changes to an empty memory."""
        if not (self.history or self.stage or self.results or self.handoff):
            return []
        opening = next((block["message"]["content"] for block in self.history if block.get("by_user")), "")
        head = {"opening": opening, "stage": self.stage, "results": self.results, "handoff": self.handoff}
        return [*({"add": block} for block in self.history), head]


def _read_file(path: Path) -> File:
    try:
        return File(path.read_bytes(), path.name, mimetypes.guess_type(path.name)[0] or "application/octet-stream")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def read_cases(path: Path, params: Collection[str] = (), *, is_agent: bool = True) -> list[Case]:
    """`params` are those that the workflow or agent is known to take, which a spreadsheet's columns may name."""
    if path.suffix.lower() in (*TEXT_SUFFIXES, *WORKBOOK_SUFFIXES):
        keys = Case.model_fields.keys() - (() if is_agent else _AGENT_KEYS)
        return _from_table(path, Columns(keys, params))
    text = read_text(path)
    if not text.lstrip().startswith("["):
        return _from_lines(path, text)
    try:
        items = json.loads(text)
    except (ValueError, RecursionError) as error:
        line = f"line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise DefinitionError([Problem(str(path), line, _reason(error))]) from None
    return given_cases(items, str(path), path.parent)


def given_cases(items: Sequence[Json], dataset: str, folder: Path) -> list[Case]:
    """Cases that are values already. The paths of their files start at `folder`."""
    makers = {f"item {number}": partial(_case, item, number, folder) for number, item in enumerate(items, 1)}
    return _checked(dataset, makers)


def _from_lines(path: Path, text: str) -> list[Case]:
    # `splitlines` would also split at separators that JSON allows inside a string.
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if lines and not any(line.lstrip().startswith("{") and line.rstrip().endswith("}") for _, line in lines[:2]):
        raise UsageError(
            f"{path} is neither a JSON array of cases, nor JSON Lines with one case on each line. "
            "The name of a spreadsheet must end in .csv, .tsv or .xlsx",
            code="bad_dataset",
        )

    if len(lines) > 1 and not lines[0][1].rstrip().endswith("}"):
        with suppress(ValueError, RecursionError):
            json.loads(text)
            raise UsageError(
                f"{path} is one JSON object; give an array of cases, with nothing around it", code="bad_dataset"
            )

    def make(number: int, line: str) -> Case:
        return _case(json.loads(line), number, path.parent)

    return _checked(str(path), {f"line {number}": partial(make, number, line) for number, line in lines})


def _from_table(path: Path, known: Columns) -> list[Case]:
    header, rows, has_decimal_commas = read_table(path, known.knows)
    try:
        columns = known.of(header)
    except ValueError as error:
        raise DefinitionError([Problem(str(path), f"row {header.number}", str(error))]) from None

    def make(position: int, row: Row) -> Case:
        fields, params = fields_of(row, columns)
        case = _case(fields, position, path.parent)
        case._place, case._cells = f"row {row.number}", Cells(params, has_decimal_commas)
        return case

    # A case is named by its position and not by its row, so that a title or an empty row changes no name.
    return _checked(str(path), {f"row {row.number}": partial(make, at, row) for at, row in enumerate(rows, 1)})


def _checked(dataset: str, makers: Mapping[str, Callable[[], Case]]) -> list[Case]:
    """`makers` has a function for each place in the dataset that holds a case."""
    if not 0 < len(makers) <= MAX_CASES:
        raise UsageError(f"{dataset} has {len(makers):,} cases; a dataset has 1 to {MAX_CASES:,}", code="bad_dataset")
    cases, problems = [], []
    for place, make in makers.items():
        try:
            cases.append(make())
        except (ValueError, RecursionError, BadValue) as error:
            problems.append(Problem(dataset, place, _reason(error)))
    repeated = [id for id, count in Counter(case.id for case in cases).items() if count > 1]
    problems += [Problem(dataset, "", f"several cases have the id {id!r}") for id in repeated]
    if problems:
        raise DefinitionError(problems[:MAX_PROBLEMS])
    return cases


def _case(given: Json, number: int, folder: Path) -> Case:
    if not isinstance(given, Mapping):
        raise ValueError("a case is a JSON object")
    fields = to_json(dict(given), "case")
    case = Case.model_validate(fields | ({"id": number} if fields.get("id") is None else {}))
    for each in (case, *case.turns):
        each.files.update({name: folder / path for name, path in each.files.items()})
    return case


def _reason(error: Exception) -> str:
    if isinstance(error, ValidationError):
        return explain_invalid(error)
    return f"not JSON: {error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else str(error)


def calls_of(recording: Recording, after_seq: int = -1) -> list[JsonObject]:
    """The tool calls that were made, even if they failed. A call that Hames refused never reached its tool.

    The calls of one reply are in the model's order, since the order in which they end is a matter of chance.
    """
    began: dict[str, int] = {}
    calls = []
    for type, request, outcome in recording.steps():
        order = []
        for path in itertools.accumulate(outcome.path.split("/"), "{}/{}".format):
            position = re.fullmatch(r"tool#(\d+)", path.rpartition("/")[2])
            order.append(int(position[1]) if position else began.setdefault(path, outcome.seq))
        if type == "tool" and outcome.seq > after_seq and not _refusal(outcome):
            calls.append((order, request))
    return [request for _, request in sorted(calls, key=lambda call: call[0])]


def refusals_of(recording: Recording, after_seq: int = -1) -> list[JsonObject]:
    """The tool calls that were asked for and not made, each with the `code` of its error."""
    steps = (step for step in recording.steps() if step[0] in ("tool", "check") and step[2].seq > after_seq)
    return [request | {"code": code} for _, request, end in steps if (code := _refusal(end))]


def _refusal(outcome: Event) -> str | None:
    error = outcome.data.get("error", {})
    is_refused = error.get("code") in _NOT_MADE and not error.get("happened")
    return error["code"] if is_refused and "answer" not in outcome.data.get("detail", ()) else None


def as_case(recording: Recording) -> JsonObject:
    """A successful run's output becomes `expected`, unless it is an agent's free text. Every case expects success."""
    run, state = recording.run, recording.state
    request = state.started.data["request"]
    case = {"id": run.id, "user": run.username} | {key: request[key] for key in ("params", "message") if key in request}
    if state.ended and state.status == "succeeded":
        output = state.ended.data["output"]
        case |= {} if run.kind == "agent" and isinstance(output, str) else {"expected": output}
        case["tool_calls"] = [call["tool"] for call in calls_of(recording)] if run.kind == "agent" else None
    answers = [
        answer for _, answer in answers_of(recording) if answer["type"] in (*CALLS, "signal", "approval", "question")
    ]
    if memory := recording.memory():
        carried = {"history": recording.blocks} | {
            name: memory["head"].get(name) for name in ("stage", "results", "handoff")
        }
        case |= {name: value for name, value in carried.items() if value}
    case["answers"] = [{name: value for name, value in answer.items() if name != "effect"} for answer in answers]
    return {key: value for key, value in case.items() if value is not None or key == "expected"}
