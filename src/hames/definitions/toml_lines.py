"""The line of each table and key in valid TOML, which tomllib does not tell."""

import re
import tomllib

_STRING = r'''"""(?:[^\\]|\\.)*?"{3,5}|\'\'\'.*?\'{3,5}|"(?:[^"\\]|\\.)*+"|'[^']*'|\#[^\n]*'''
_KEY = r"""(?:[\w \t.-]|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*')++"""
_START = re.compile(rf"(?:\s|#[^\n]*)*+(?:(?P<open>\[\[?)(?P<table>{_KEY})\]\]?|(?P<key>{_KEY})=)")
_VALUE_PART = re.compile(rf"{_STRING}|[\[\]{{}}\n]", re.S)


def toml_lines(text: str) -> dict[tuple[str | int, ...], int]:
    lines: dict[tuple[str | int, ...], int] = {}
    lengths: dict[tuple[str | int, ...], int] = {}  # of each array of tables so far
    table: tuple[str | int, ...] = ()
    position, line = 0, 1
    while start := _START.match(text, position):
        line += start[0].count("\n")
        if start["key"]:
            location = (*table, *_keys(start["key"]))
        else:
            location = table = _enter(_keys(start["table"]), start["open"] == "[[", lengths)
        for length in range(1, len(location) + 1):
            lines.setdefault(location[:length], line)
        position = _end_of_value(text, start.end()) if start["key"] else start.end()
        line += text.count("\n", start.end(), position)
    return lines


def _keys(dotted: str) -> list[str]:
    if re.fullmatch(r"[\w \t-]+", dotted):
        return [dotted.strip()]
    keys, table = [], tomllib.loads(f"{dotted} = 0")
    while table:
        [(key, table)] = table.items()
        keys.append(key)
    return keys


def _enter(keys: list[str], is_array: bool, lengths: dict[tuple[str | int, ...], int]) -> tuple[str | int, ...]:
    location: tuple[str | int, ...] = ()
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
