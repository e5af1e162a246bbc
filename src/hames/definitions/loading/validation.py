"""Validates a document into a spec, and describes all of its problems in words meant for the file's author."""

import re
import typing
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from hames.definitions.base import written_fields
from hames.definitions.loading.documents import Document, value_at
from hames.definitions.loading.environment import Environment, without_secrets
from hames.definitions.loading.locations import Location
from hames.definitions.loading.sources import Origin
from hames.definitions.wording import nearest, unknown
from hames.definitions.workflow.tasks import Task, task_class
from hames.errors import Problem
from hames.journal.values import Json

Model = TypeVar("Model", bound=BaseModel)

MAX_PROBLEMS = 100
MAX_REPAIRS = 6
_ABSENT = object()
_WORDING = {
    "missing": "this key is required, and missing",
    "model_type": "must be a table of keys and values",
    "dict_type": "must be a table of keys and values",
    "list_type": "must be a list",
    "string_type": "must be text",
    "bool_parsing": "must be true or false",
    "int_parsing": "must be a whole number",
    "float_parsing": "must be a number",
    "too_short": "must not be empty",
}


@dataclass
class ParsedFile(Generic[Model]):
    """If there are `problems`, `spec` lacks the bad keys. Use it only to find more problems, never to run."""

    document: Document
    spec: Model | None = None
    problems: list[Problem] = field(default_factory=list)
    left_out: list[Location] = field(default_factory=list)

    def is_consequence(self, location: Location, message: str) -> bool:
        """Whether a finding about `spec` might be caused only by a key that was left out."""
        return any(
            location[: len(gap)] == gap or (location[: len(gap) - 1] == gap[:-1] and str(gap[-1]) in message)
            for gap in self.left_out
        )


def validate(model: type[Model], document: Document, environment: Environment, origin: Origin) -> ParsedFile[Model]:
    parsed: ParsedFile[Model] = ParsedFile(document)
    unset: dict[Location, str] = {}
    content = _expand({} if document.content is None else document.content, (), environment, unset)
    found = dict(unset)
    for _ in range(MAX_REPAIRS):
        try:
            parsed.spec = model.model_validate(content, context=origin)
            break
        except ValidationError as error:
            details = error.errors(include_url=False)[:MAX_PROBLEMS]
        mistakes = list(_mistakes(model, content, details))
        direct = [each for each in mistakes if not each.is_implied]
        fresh = [each for each in direct if not parsed.is_consequence(each.location, each.message)]
        found = _by_location(fresh) | found
        for mistake in direct:
            parsed.left_out += _repair(content, mistake)
    found = {location: _made_up_at(document, location, environment) or message for location, message in found.items()}
    parsed.problems = by_line(describe(document, found.items(), environment.secrets))
    parsed.left_out += unset
    return parsed


def describe(document: Document, findings: Iterable[tuple[Location, str]], secrets: dict[str, str]) -> list[Problem]:
    return [document.problem(location, without_secrets(message, secrets)) for location, message in findings]


def by_line(problems: list[Problem]) -> list[Problem]:
    return sorted(problems, key=lambda problem: [int(line) for line in re.findall(r"^line (\d+)", problem.place)])


def _made_up_at(document: Document, location: Location, environment: Environment) -> str | None:
    """If the value here uses a made-up variable, return a message that blames the unset variable and not the file."""
    written = str(value_at(document.content, location)) if environment.made_up else ""
    return next((message for name, message in environment.made_up.items() if f"${{{name}}}" in written), None)


def _expand(value: Json, location: Location, environment: Environment, unset: dict[Location, str]) -> Json:
    if isinstance(value, dict):
        return {key: _expand(item, (*location, key), environment, unset) for key, item in value.items()}
    if isinstance(value, list):
        return [_expand(item, (*location, index), environment, unset) for index, item in enumerate(value)]
    try:
        return environment.expand(value) if isinstance(value, str) else value
    except ValueError as error:
        unset[location] = str(error)
        return value


@dataclass(frozen=True, slots=True)
class _Mistake:
    location: Location
    message: str
    meant: str | None = None  # The key that the author probably meant, if this one is misspelt.
    is_implied: bool = False  # True if a key is reported as missing only because it is misspelt.


def _mistakes(model: type[BaseModel], content: Json, details: list[ErrorDetails]) -> Iterator[_Mistake]:
    misspelt = set()
    for detail in sorted(details, key=lambda detail: detail["type"] != "extra_forbidden"):
        location = _location(detail, content)
        if detail["type"] == "extra_forbidden":
            key, keys = str(location[-1]), _keys_at(model, content, location[:-1])
            meant = nearest(key, keys)
            misspelt.add((*location[:-1], meant))
            yield _Mistake(location, unknown("key", key, keys), meant)
        else:
            yield _Mistake(location, _reword(detail), is_implied=detail["type"] == "missing" and location in misspelt)


def _by_location(mistakes: list[_Mistake]) -> dict[Location, str]:
    """Join the messages for each location. A key that accepts several types has one mistake for each type."""
    messages: dict[Location, dict[str, None]] = {}
    for mistake in mistakes:
        messages.setdefault(mistake.location, {})[mistake.message] = None
    return {location: "; ".join(each).replace("; must be ", ", or ") for location, each in messages.items()}


def _location(detail: ErrorDetails, content: Json) -> Location:
    """Pydantic's location, without the parts that are not in the file, such as the name of a union's branch."""
    location: Location = ()
    for part in detail["loc"]:
        if value_at(content, (*location, part), _ABSENT) is not _ABSENT:
            location = (*location, part)
    return (*location, detail["loc"][-1]) if detail["type"] == "missing" else location


def _reword(detail: ErrorDetails) -> str:
    if detail["type"] == "string_pattern_mismatch":
        return f"{str(detail['input'])[:80]!r} does not fit the pattern {detail['ctx']['pattern']}"
    message = _WORDING.get(detail["type"], detail["msg"]).removeprefix("Value error, ").replace("Input should", "must")
    return f"{message}, not {str(detail['input'])[:80]!r}" if detail["type"] == "literal_error" else message


def _keys_at(model: type[BaseModel], content: Json, location: Location) -> list[str]:
    fields = written_fields(model)
    steps = iter(enumerate(location))
    for position, part in steps:
        annotation = fields.get(str(part))
        while annotation and not _is_model(annotation):
            if typing.get_origin(annotation) in (list, dict):
                position, _ = next(steps, (position, None))
            annotation = next((inner for inner in typing.get_args(annotation) if _holds_model(inner)), None)
        if annotation is Task:
            annotation = task_class(value_at(content, location[: position + 1]))
        fields = written_fields(annotation) if annotation else {}
    return list(fields)


def _is_model(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def _holds_model(annotation: Any) -> bool:
    return _is_model(annotation) or any(map(_holds_model, typing.get_args(annotation)))


def _repair(content: Json, mistake: _Mistake) -> list[Location]:
    """Remove a mistake from `content`, so that it hides no others. Return the locations that were left out."""
    location = mistake.location
    while location and (isinstance(location[-1], int) or value_at(content, location, _ABSENT) is _ABSENT):
        if location[:-1] == ("tasks",) and value_at(content, location, _ABSENT) is not _ABSENT:
            # Other tasks may refer to this task, so a placeholder keeps its name and its position.
            name = value_at(content, (*location, "name"), f"task_{location[1]}")
            content["tasks"][location[1]] = {"name": name, "type": "value", "value": None}
            return [location]
        location = location[:-1]
    if not location:
        return [mistake.location] if mistake.location else []
    table = value_at(content, location[:-1])
    value = table.pop(location[-1])
    if mistake.meant and mistake.meant not in table:
        table[mistake.meant] = value
        return [(*location[:-1], mistake.meant)]
    return [location]
