"""Reads datasets, which are JSON Lines with one case on each line, and turns a recording into a case."""

import json
import mimetypes
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from hames.agents.context.memory import Block
from hames.definitions.base import as_list
from hames.definitions.keywords import explain_invalid
from hames.definitions.templates.render import is_template, mistake
from hames.definitions.wording import unknown
from hames.errors import DefinitionError, Problem, UsageError
from hames.evals.interceptors import CALLS, answers_of, ending_of
from hames.evals.recording import Recording, read_text
from hames.journal.values import File, Json, JsonObject

MAX_CASES = 100_000
MAX_PROBLEMS = 20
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


class Case(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    id: str
    params: dict[str, Any] = {}
    message: str | None = None
    user: str | None = None
    files: dict[str, Path] = Field({}, description="Further params, each the path of a file")
    history: list[Annotated[dict[str, Any], BeforeValidator(_block)]] = []
    stage: str | None = None
    results: dict[str, Any] = {}
    handoff: dict[Literal["first", "to"], str] | None = Field(None, min_length=2, description="Who has the thread")
    status: Literal["succeeded", "failed", "waiting"] = "succeeded"
    expected: Any = None
    expect: Annotated[list[Annotated[str, BeforeValidator(expression)]], BeforeValidator(as_list)] = []
    tool_calls: list[Annotated[dict[str, Any], BeforeValidator(_call)]] | None = None
    answers: list[Annotated[dict[str, Any], BeforeValidator(_answer)]] = []
    meta: Any = Field(None, description="Free for expressions and scorers")

    def all_params(self) -> dict[str, Any]:
        return self.params | {name: _read_file(path) for name, path in self.files.items()}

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


def read_cases(path: Path) -> list[Case]:
    lines = _lines(path)
    if not 0 < len(lines) <= MAX_CASES:
        raise UsageError(f"{path} has {len(lines):,} cases; a dataset has 1 to {MAX_CASES:,}", code="bad_dataset")
    cases, problems = [], []
    for number, line in lines:
        try:
            cases.append(_case(line, number, path.parent))
        except (ValueError, RecursionError) as error:
            problems.append(Problem(str(path), f"line {number}", _reason(error)))
    repeated = [id for id, count in Counter(case.id for case in cases).items() if count > 1]
    problems += [Problem(str(path), "", f"several cases have the id {id!r}") for id in repeated]
    if problems:
        raise DefinitionError(problems[:MAX_PROBLEMS])
    return cases


def _lines(path: Path) -> list[tuple[int, str]]:
    # `splitlines` would also split at separators that JSON allows inside a string.
    lines = [(number, line) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]
    if lines and not any(line.lstrip().startswith("{") and line.rstrip().endswith("}") for _, line in lines[:2]):
        hint = {"[": "; `jq -c '.[]'` makes that of a JSON list", "{": "; `jq -c .` puts each on a line"}
        message = f"{path} is not JSON Lines: a dataset has one JSON object on each line"
        raise UsageError(message + hint.get(lines[0][1].lstrip()[0], ""), code="bad_dataset")
    return lines


def _case(line: str, number: int, folder: Path) -> Case:
    given = json.loads(line)
    json.dumps(given, allow_nan=False)  # This rejects NaN and Infinity, which json.loads accepts.
    if not isinstance(given, dict):
        raise ValueError("a case is a JSON object on one line")
    if unknown_keys := given.keys() - Case.model_fields.keys():
        raise ValueError(unknown("key", min(unknown_keys), Case.model_fields))
    # Data frames write null for a column that a row lacks.
    given = {key: value for key, value in given.items() if value is not None or key == "expected"}
    case = Case.model_validate({"id": number} | given)
    case.files.update({name: folder / path for name, path in case.files.items()})
    return case


def _reason(error: Exception) -> str:
    if isinstance(error, ValidationError):
        return explain_invalid(error)
    return f"not JSON: {error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else str(error)


def calls_of(recording: Recording) -> list[JsonObject]:
    return [request for type, request, _ in recording.steps() if type == "tool"]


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
