"""Locations in a definition file, and what the file parsers share."""

from collections.abc import Iterator
from typing import TypeAlias

Location: TypeAlias = tuple[str | int, ...]
Findings: TypeAlias = Iterator[tuple[Location, str]]

MAX_NESTING = 64


class Malformed(Exception):
    def __init__(self, message: str, line: int | None = None, column: int | None = None) -> None:
        super().__init__(message)
        self.line = line
        self.place = ", ".join(f"{word} {number}" for word, number in (("line", line), ("column", column)) if number)


def is_version(location: Location) -> bool:
    """Whether a location holds a version. Versions are read as text, because the number 1.10 would become 1.1."""
    return location in (("version",), ("dag", "version"), ("agent", "version"))
