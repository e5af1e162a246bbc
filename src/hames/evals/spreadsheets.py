"""Reads a table from a CSV, TSV or Excel file, as rows of text under a header.

- The caller says which column names it knows. They tell the header from a title, and the table from a sheet of notes.
- A workbook's cell becomes the text that a CSV file would hold, so that both formats give the same table.
"""

import csv
import datetime
import io
import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from hames.errors import UsageError
from hames.evals.recording import read_text, require_readable
from hames.extras import needs_extra

TEXT_SUFFIXES = (".csv", ".tsv", ".tab")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
SEPARATORS = ",;\t|"
MAX_ROWS_ABOVE_HEADER = 20
EXCEL_DIGITS = 15
FORMULA_ERRORS = frozenset({"#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!", "#SPILL!", "#CALC!"})

_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\n', re.IGNORECASE)

log = logging.getLogger("hames.evals")


class Row(NamedTuple):
    number: int  # As a spreadsheet shows it.
    cells: list[str]

    @property
    def width(self) -> int:
        return sum(map(bool, self.cells))


class Table(NamedTuple):
    header: Row
    rows: list[Row]  # None of them is empty.
    has_decimal_commas: bool  # Spreadsheets separate cells with semicolons where a comma is the decimal mark.


class _Header(NamedTuple):
    row: Row
    known: int  # How many of its names the caller knows.


def read_table(path: Path, is_known: Callable[[str], bool]) -> Table:
    is_workbook = path.suffix.lower() in WORKBOOK_SUFFIXES
    rows, separator = (_read_workbook(path, is_known), None) if is_workbook else _read_separated(path, is_known)
    header = _find_header(rows, is_known).row
    return Table(header, [row for row in rows if row.number > header.number], separator == ";")


def column_letter(index: int) -> str:
    return (column_letter(index // 26 - 1) if index >= 26 else "") + chr(ord("A") + index % 26)


def _find_header(rows: list[Row], is_known: Callable[[str], bool]) -> _Header:
    """The header is the first row, unless a later one that could begin a table has more known names."""
    candidates, widest, previous = [], 0, 0
    for row in rows[: MAX_ROWS_ABOVE_HEADER + 1]:
        if row.width > widest or row.number > previous + 1:
            candidates.append(_Header(row, sum(map(is_known, filter(None, row.cells)))))
        widest, previous = max(widest, row.width), row.number
    return max(candidates, key=lambda header: header.known, default=_Header(Row(0, []), 0))


def _filled(numbered: Iterable[tuple[int, list[str]]]) -> Iterator[Row]:
    rows = (Row(number, [cell.strip() for cell in cells]) for number, cells in numbered)
    return (row for row in rows if row.width)


def _read_separated(path: Path, is_known: Callable[[str], bool]) -> tuple[list[Row], str]:
    """The rows, and the separator that gives the best header."""
    text = read_text(path)

    def fit(separator: str) -> tuple[int, int, int]:
        with suppress(csv.Error):
            rows = list(itertools.islice(_split(text, separator, strict=False), 5 * MAX_ROWS_ABOVE_HEADER))
            header, known = _find_header(rows, is_known)
            widest = max((row.width for row in rows), default=0)
            # Under a single known name, the commas in a row are a part of its text.
            return known, len(header.cells), widest <= header.width if known else widest
        return 0, 0, 0

    if declared := _SEPARATOR_LINE.match(text):
        text, separator = text[declared.end() :], declared[1]
    else:
        separator = max(("," if path.suffix.lower() == ".csv" else "\t") + SEPARATORS, key=fit)
    rows: list[Row] = []
    try:
        rows.extend(_split(text, separator, has_quoting=separator != "\t" or not _has_bare_quotes(text)))
    except csv.Error as error:
        reason = str(error).replace("\t", "\\t")
        hint = "A cell that starts with a quote must end with one, and a quote inside it is written twice"
        raise _bad(f"{path}: row {rows[-1].number + 1 if rows else 1} cannot be read: {reason}. {hint}") from None
    return rows, separator


def _split(text: str, separator: str, *, strict: bool = True, has_quoting: bool = True) -> Iterator[Row]:
    lines = io.StringIO(text)
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict, quoting=quoting)
    return _filled(enumerate(reader, 1))


def _has_bare_quotes(text: str) -> bool:
    """Some programs write TSV with no quoting. All lines then have as many tabs, and quotes break or join them."""
    lines = [line for line in text.split("\n") if line.strip()]
    if len({line.count("\t") for line in lines}) > 1:
        return False
    try:
        return any("\n" in cell and "\t" in cell for row in _split(text, "\t") for cell in row.cells)
    except csv.Error:
        return True


def _read_workbook(path: Path, is_known: Callable[[str], bool]) -> list[Row]:
    sheets = dict(_visible_sheets(path))
    known = {name: _find_header(rows, is_known).known for name, rows in sheets.items() if rows}
    if not known:
        return []
    chosen, *others = (name for name in known if known[name] == max(known.values()))
    if others:
        log.warning("%s: only the sheet %r is read, and not %s", path, chosen, ", ".join(map(repr, others)))
    return sheets[chosen]


def _visible_sheets(path: Path) -> Iterator[tuple[str, list[Row]]]:
    with needs_extra("xlsx", f"Reading {path.name}"):
        import python_calamine as calamine
    require_readable(path)
    try:
        with calamine.load_workbook(path) as workbook:
            for about in workbook.sheets_metadata:
                if (about.typ, about.visible) != (calamine.SheetTypeEnum.WorkSheet, calamine.SheetVisibleEnum.Visible):
                    continue
                has_merges = path.suffix.lower() != ".ods"  # The library cannot read them there.
                sheet = workbook.get_sheet_by_name(about.name, load_merged_cells=has_merges)
                grid: Sequence[Sequence[object]] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
                # One stray cell can give a sheet a million empty rows, so those are dropped first.
                rows = {
                    at: [cell.value if isinstance(cell, calamine.CellError) else _text(cell) for cell in row]
                    for at, row in enumerate(grid)
                    if row.count("") < len(row)
                }
                # A cell that is merged downwards is meant for each of its rows.
                for (top, left), (bottom, _) in sheet.merged_cell_ranges if has_merges else ():
                    for at in range(top + 1, bottom + 1):
                        if at in rows and top in rows:
                            rows[at][left : left + 1] = rows[top][left : left + 1]
                yield about.name, list(_filled((at + 1, cells) for at, cells in rows.items()))
    except calamine.PasswordError:
        raise _bad(f"{path} is protected by a password; save a copy without one") from None
    except (calamine.CalamineError, OSError) as error:
        raise _bad(f"{path} cannot be read as a workbook: {error}") from None


def _text(cell: object) -> str:
    match cell:
        case bool():
            return str(cell).upper()
        case float():
            return str(int(cell)) if cell.is_integer() else f"{cell:.{EXCEL_DIGITS}g}"
        case datetime.date() | datetime.time():
            return cell.isoformat()
    return str(cell)


def _bad(message: str) -> UsageError:
    return UsageError(message, code="bad_dataset")
