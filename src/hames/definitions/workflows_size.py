"""Refuses a workflow file at the first task too many, since parsing all of a large one takes many seconds.

Whatever is in doubt here, such as a syntax error or an inline array in TOML, is left to the parser and the spec.
"""

import itertools
import re
from contextlib import suppress

from hames.definitions.documents import MAX_NESTING, parse_document, value_at
from hames.definitions.workflows import MAX_TASKS, TOO_MANY_TASKS
from hames.errors import DefinitionError, Problem

_TASK_HEADER = re.compile(r"^[ \t]*+\[\[[ \t]*+tasks[ \t]*+\]\]", re.MULTILINE)


def refuse_too_many_tasks(path: str, text: str) -> None:
    if line := _excess_in_toml(path, text) if path.lower().endswith(".toml") else _excess_in_yaml(text):
        raise DefinitionError([Problem(path, f"line {line}, tasks", TOO_MANY_TASKS)])


def _excess_in_toml(path: str, text: str) -> int | None:
    if header := next(itertools.islice(_TASK_HEADER.finditer(text), MAX_TASKS, None), None):
        start = text[: header.end()]
        with suppress(DefinitionError):  # some of the headers may stand inside a string
            if value_at(parse_document(path, start).content, ("tasks", MAX_TASKS)) is not None:
                return start.count("\n") + 1
    return None


def _excess_in_yaml(text: str) -> int | None:
    if text.count("-") + text.count(",") < MAX_TASKS:  # each entry of a list takes one or the other
        return None
    from ruamel.yaml import YAML, events
    from ruamel.yaml.error import YAMLError

    depth, count, previous, in_tasks = 0, 0, None, False
    with suppress(YAMLError, AssertionError, ValueError, OverflowError):
        for event in YAML(typ="safe").parse(text):
            if depth == 1:
                in_tasks = previous == "tasks" and isinstance(event, events.SequenceStartEvent)
                previous = getattr(event, "value", None)
            count += in_tasks and depth == 2 and isinstance(event, events.NodeEvent)
            if count > MAX_TASKS:
                return int(event.start_mark.line) + 1
            depth += isinstance(event, events.CollectionStartEvent) - isinstance(event, events.CollectionEndEvent)
            if depth > MAX_NESTING:
                break
    return None
