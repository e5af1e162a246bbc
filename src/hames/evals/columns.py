"""Turns the rows of a spreadsheet into cases.

- A column is a key of a case, in any letter case, or else a param. `params.NAME` is always a param.
- A cell is text, unless the key holds JSON or the param's schema asks for another type. An empty cell is absent.
"""

import json
import re
import unicodedata
from collections.abc import Collection
from contextlib import suppress
from decimal import Decimal
from typing import NamedTuple

from hames.definitions.schema.checks import field_schema, violations
from hames.definitions.wording import lookalike
from hames.evals.spreadsheets import FORMULA_ERRORS, Row, column_letter
from hames.journal.values import Json, JsonObject

_HOLD_JSON = ("params", "files", "history", "results", "handoff", "answers", "turns")
_HAVE_FIELDS = ("params", "files", "expected", "meta")
_STATUSES = ("succeeded", "failed", "waiting")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}")
_NUMBER = re.compile(r"[+-]?(\d{1,100}(\.\d*)?|\.\d+)(e[+-]?\d{1,2})?", re.ASCII | re.IGNORECASE)


class Column(NamedTuple):
    key: str
    field: str | None = None


class Columns:
    """The column names that mean something to one workflow or agent."""

    def __init__(self, keys: Collection[str], params: Collection[str]) -> None:
        self._keys = {_folded(key): key for key in keys}
        self._params = {_folded(name): name for name in params} | {name: name for name in params}

    def knows(self, name: str) -> bool:
        column = self._column(name)
        return column.key != "params" or column.field in self._params or _folded(name).startswith("params")

    def of(self, header: Row) -> list[Column | None]:
        """A column with no name is None."""
        columns = [self._column(name) if name else None for name in header.cells]
        named = [(name, column) for name, column in zip(header.cells, columns, strict=True) if column]
        for index, (name, column) in enumerate(named):
            for earlier, other in named[:index]:
                if other.key == column.key and (other == column or _is_split(other, column)):
                    raise ValueError(f"the columns {earlier!r} and {name!r} give the same thing; keep one")
        return columns

    def _column(self, name: str) -> Column:
        if _folded(name) in self._keys:
            return Column(self._keys[_folded(name)])
        before, dot, field = (part.strip() for part in name.partition("."))
        if not (dot and field and (key := _folded(before)) in _HAVE_FIELDS):
            key, field = "params", name
        is_param = key in ("params", "files")
        return Column(key, self._params.get(field) or self._params.get(_folded(field), field) if is_param else field)


def _is_split(one: Column, other: Column) -> bool:
    """Whether one column gives a whole value, and the other a field of it."""
    return one.key not in _HOLD_JSON and None in (one.field, other.field)


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name)).casefold()


def fields_of(row: Row, columns: list[Column | None]) -> tuple[JsonObject, dict[str, str]]:
    """The keys of a row's case, and the params that have cells of their own, which are still text."""
    fields: JsonObject = {}
    parts: dict[str, dict[str, str]] = {}
    for index, cell in enumerate(row.cells):
        if not cell:
            continue
        if index >= len(columns) or (column := columns[index]) is None:
            raise ValueError(
                f"column {column_letter(index)} holds {cell[:50]!r}, and has no name in the header. "
                "Name it, put quotes around a cell that holds the separator, or remove a title above the header"
            )
        if cell in FORMULA_ERRORS:
            raise ValueError(f"the formula in column {column_letter(index)} has failed with {cell}")
        if column.field is None:
            fields[column.key] = _value_of(column.key, cell)
        else:
            parts.setdefault(column.key, {})[column.field] = cell
    params = parts.pop("params", {})
    return fields | {key: fields.get(key, {}) | part for key, part in parts.items()}, params


def _value_of(key: str, cell: str) -> Json:
    if key in _HOLD_JSON or (key == "tool_calls" and cell[0] in "[{"):
        try:
            value = parse_json(cell)
        except ValueError as error:
            raise ValueError(f"{key} must be JSON: {error}{lookalike(cell)}") from None
        if key in _HAVE_FIELDS and not isinstance(value, dict):
            raise ValueError(f"{key} must be a JSON object")
        return [value] if key == "tool_calls" and isinstance(value, dict) else value
    if key == "tool_calls":
        return re.findall(r"[^\s,;]+", cell)
    if key in ("expect", "meta") and isinstance(value := _spelled(cell), list | dict):
        return value
    if key == "status" and cell.lower() not in _STATUSES:
        hint = "A column that means something else can be named params.status or meta.status"
        raise ValueError(f"status is how a run must end ({', '.join(_STATUSES)}), not {cell[:50]!r}. {hint}")
    return cell.lower() if key == "status" else cell


def parse_json(text: str) -> Json:
    value = json.loads(text)
    json.dumps(value, allow_nan=False)  # This rejects NaN and Infinity, which json.loads accepts.
    return value


class Cells(NamedTuple):
    """The cells of a row whose types are known only later: from a version's schema, or from a run's output."""

    params: dict[str, str]
    has_decimal_commas: bool

    def as_params(self, schema: JsonObject | None) -> JsonObject:
        return {name: self._fitted(cell, field_schema(schema, name)) for name, cell in self.params.items()}

    def as_expected(self, cell: str | dict[str, str], output: Json) -> Json:
        """A cell is read as the output's type: `7` is text beside text, and a number beside a number."""
        if isinstance(cell, dict):
            fields = output if isinstance(output, dict) else {}
            names = {_folded(name): name for name in fields} | {name: name for name in fields}
            named = {names.get(name) or names.get(_folded(name), name): text for name, text in cell.items()}
            return {name: self.as_expected(text, fields.get(name, "")) for name, text in named.items()}
        return cell if isinstance(output, str) else _spelled(cell, self.has_decimal_commas)

    def hint_for(self, field: str, reason: str, keys: Collection[str]) -> str:
        """A suffix for a message about a bad param, whose cause may lie in how the table is written."""
        if field in keys and field not in self.params:
            return f". A column named {field} belongs to the case; name the param's column params.{field}"
        if reason.startswith("Additional properties"):
            return ". A column that is no param can be kept as meta.NAME"
        return self.number_hint(self.params.get(field, "")) if re.search("number|integer", reason) else ""

    def number_hint(self, cell: str) -> str:
        """A suffix for a message about a cell that was not read as a number, if it looks like one."""
        if not (re.fullmatch(r"-?\d+([\s.,']\d+)+", cell) and _spelled(cell, self.has_decimal_commas) == cell):
            return ""
        mark = "comma" if self.has_decimal_commas else "point"
        return f". In this file, write a number with a decimal {mark} and no thousands separator"

    def _fitted(self, cell: str, schema: Json) -> Json:
        """If nothing fits the schema, the text stays, so that the error quotes what was written."""
        readings = (cell, _spelled(cell, self.has_decimal_commas))
        return next((each for each in readings if not violations(schema, each)), cell)


def _spelled(cell: str, has_decimal_commas: bool = False) -> Json:
    """The number, boolean or other JSON value that a cell spells, or else its text."""
    if has_decimal_commas and _MAYBE_THOUSANDS.fullmatch(cell):
        return cell
    with suppress(ValueError, RecursionError):
        if _NUMBER.fullmatch(digits := cell.replace(",", ".") if has_decimal_commas else cell):
            number = Decimal(digits)
            return int(number) if number == int(number) else float(number)
        return parse_json(cell.lower() if cell.lower() in ("true", "false") else cell)
    return cell
