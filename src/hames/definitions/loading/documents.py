"""Parses TOML, YAML and JSON into plain JSON, and finds the line of each key for error messages."""

import functools
import json
import math
import re
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, time
from decimal import Decimal
from typing import Any

from hames.definitions.loading.locations import MAX_NESTING, Location, Malformed, is_version
from hames.definitions.wording import lookalike
from hames.errors import DefinitionError, Problem
from hames.journal.values import Json

_DOTTED_KEY = re.compile(r"""(?:\.[ \t]*+(?:[A-Za-z0-9_-]++|"[^"\n.]*+"|'[^'\n.]*+')[ \t]*+)++""")
_MAX_KEY_DOTS = 1000
_STRING = r'''"""(?:[^\\]|\\.)*?"{3,5}|\'\'\'.*?\'{3,5}|"(?:[^"\\]|\\.)*+"|'[^']*'|\#[^\n]*'''
_KEY = r"""(?:[\w \t.-]|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*')++"""
_START = re.compile(rf"(?:\s|#[^\n]*)*+(?:(?P<open>\[\[?)(?P<table>{_KEY})\]\]?|(?P<key>{_KEY})=)")
_VALUE_PART = re.compile(rf"{_STRING}|[\[\]{{}}\n]", re.S)


@dataclass
class Document:
    path: str
    content: Json
    find_lines: Callable[[], dict[Location, int]] = dict

    def problem(self, location: Location, message: str) -> Problem:
        starts = (location[:length] for length in range(len(location), 0, -1))
        line = next((f"line {self._lines[start]}" for start in starts if start in self._lines), "")
        return Problem(self.path, ", ".join(filter(None, (line, self._spell(location)))), message)

    @functools.cached_property
    def _lines(self) -> dict[Location, int]:
        return self.find_lines()

    def _spell(self, location: Location) -> str:
        """Format a location. A list entry is shown by its name if it has one, as in `tasks[rate].model`."""
        text = ""
        for length, part in enumerate(location, 1):
            name = value_at(self.content, (*location[:length], "name"))
            text += f"[{name[:100] if isinstance(name, str) else part}]" if isinstance(part, int) else f".{part[:100]}"
        return text.removeprefix(".")


def value_at(content: Json, location: Location, otherwise: Any = None) -> Any:
    for part in location:
        match content, part:
            case dict(), str() if part in content:
                content = content[part]
            case list(), int(index) if index < len(content):
                content = content[index]
            case _:
                return otherwise
    return content


def parse_document(path: str, text: str) -> Document:
    """Parse `text` in the format that the extension of `path` indicates, or raise a `DefinitionError`."""
    try:
        content, find_lines = _parse(path, text)
        return Document(path, _as_json(content, ()), find_lines)
    except Malformed as error:
        line = "".join(text.split("\n")[error.line - 1 : error.line]) if error.line else ""
        raise DefinitionError([Problem(path, error.place, f"{error}{lookalike(line)}")]) from None
    except RecursionError:
        raise DefinitionError([Problem(path, "", f"it is nested more than {MAX_NESTING} deep")]) from None


def _parse(path: str, text: str) -> tuple[Any, Callable[[], dict[Location, int]]]:
    if path.lower().endswith((".yaml", ".yml")):
        from hames.definitions.loading.yaml import parse_yaml  # It is slow to import, and many projects have no YAML.

        return parse_yaml(text)
    try:
        if path.lower().endswith(".toml"):
            if any(key[0].count(".") > _MAX_KEY_DOTS for key in _DOTTED_KEY.finditer(text)):
                raise RecursionError  # tomllib would take minutes to parse such a key.
            return tomllib.loads(text, parse_float=Decimal), lambda: _toml_lines(text)
        return json.loads(text), dict
    except json.JSONDecodeError as error:
        raise Malformed(f"not valid JSON: {error.msg}", error.lineno, error.colno) from None
    except ValueError as error:
        reason, _, place = str(error).partition(" (at ")
        line, column, *_ = [*map(int, re.findall(r"\d+", place)), text.rstrip().count("\n") + 1, None]
        raise Malformed(f"not valid TOML: {reason}", line, column) from None


def _as_json(value: Any, location: Location) -> Json:
    if len(location) > MAX_NESTING:
        raise RecursionError
    if isinstance(value, dict):
        return {key: _as_json(item, (*location, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_json(item, (*location, index)) for index, item in enumerate(value)]
    if isinstance(value, Decimal):
        value = str(value) if is_version(location) else float(value)
    if isinstance(value, float) and not math.isfinite(value):
        raise Malformed(f"{'.'.join(map(str, location))} is {value}, which JSON cannot hold")
    return value.isoformat() if isinstance(value, date | time) else value


def _toml_lines(text: str) -> dict[Location, int]:
    """Find the line of each key in valid TOML, since tomllib does not report positions."""
    lines: dict[Location, int] = {}
    lengths: dict[Location, int] = {}  # The length so far of each array of tables.
    table: Location = ()
    position, line = 0, 1
    while start := _START.match(text, position):
        line += start[0].count("\n")
        if start["key"]:
            location = (*table, *_split_key(start["key"]))
        else:
            location = table = _table_location(_split_key(start["table"]), start["open"] == "[[", lengths)
        for length in range(1, len(location) + 1):
            lines.setdefault(location[:length], line)
        position = _end_of_value(text, start.end()) if start["key"] else start.end()
        line += text.count("\n", start.end(), position)
    return lines


def _split_key(dotted: str) -> list[str]:
    if re.fullmatch(r"[\w \t-]+", dotted):
        return [dotted.strip()]
    keys, table = [], tomllib.loads(f"{dotted} = 0")
    while table:
        [(key, table)] = table.items()
        keys.append(key)
    return keys


def _table_location(keys: list[str], is_array: bool, lengths: dict[Location, int]) -> Location:
    location: Location = ()
    for count, key in enumerate(keys, 1):
        location = (*location, key)
        if is_array and count == len(keys):
            lengths[location] = lengths.get(location, 0) + 1
        if location in lengths:
            location = (*location, lengths[location] - 1)
    return location


def _end_of_value(text: str, position: int) -> int:
    depth = 0
    for part in _VALUE_PART.finditer(text, position):
        depth += (part[0] in ("[", "{")) - (part[0] in ("]", "}"))
        if part[0] == "\n" and depth == 0:
            return part.end()
    return len(text)
