"""Terminal input and output, and text formatting. Results go to standard output, everything else to standard error.

Text from users, tools and models is never read as markup, and no escape sequence in it reaches a terminal.
"""

import asyncio
import dataclasses
import io
import json
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TextIO, cast

from hames.errors import DefinitionError, HamesError
from hames.journal.values import Json

# Control characters (except tab and line feed), marks that change the direction of text, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_STYLES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33}


def harmless(text: str) -> str:
    """Replace unsafe characters with their JSON escapes, so that JSON text keeps its meaning."""
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text.replace("\r\n", "\n"))


def one_line(value: Json, max_chars: int = 200) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = harmless(" ".join(text[: max_chars * 4].split()))
    return text if len(text) <= max_chars else f"{text[: max_chars - 3]}..."


def as_json(value: Json) -> str:
    return harmless(json.dumps(value, ensure_ascii=False, indent=2))


def table(rows: Iterable[Sequence[Json]]) -> str:
    cells = [["" if cell is None else one_line(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    padded = ([cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)] for row in cells)
    return "\n".join("  ".join(row).rstrip() for row in padded)


def _width(text: str) -> int:
    if text.isascii():  # Most tables are ASCII, and this saves them the import of rich.
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def percent(rate: float | None) -> str:
    """A rate that is short of 100% never reads as 100%."""
    if rate is None:
        return ""
    texts = (f"{rate * 100:.{digits}g}%" for digits in range(3, 18))
    return next((text for text in texts if text != "100%"), "100%")


def spread(interval: list[float]) -> str:
    return f"{interval[0]:.0%} to {interval[1]:.0%}"


def tokens(count: float | None) -> str:
    return f"{count:,.0f}" if count else ""


def dollars(usd: float | None) -> str:
    return "" if usd is None else f"${usd:.4f}"


def mean_cost(usd: float | None, unpriced: int) -> str:
    return dollars(usd) + (f" (without {counted(unpriced, 'unpriced run')})" if unpriced and usd is not None else "")


def seconds(duration_s: float | None) -> str:
    return "" if duration_s is None else f"{duration_s:.2f} s"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


class Terminal:
    def __init__(self, *, json: bool = False) -> None:
        self.json = json
        self.stdout: TextIO = sys.stdout
        self.is_live = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self.can_ask = sys.stderr.isatty() and sys.stdin is not None and sys.stdin.isatty()
        self._stderr = sys.stderr
        self._status = ""

    def take_over(self, *, stdout: bool) -> None:
        """Show Hames's log. With `stdout`, also redirect what other code prints, such as a tool, to standard error."""
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        if stdout:
            self.stdout = os.fdopen(os.dup(1), "w", encoding="utf-8" if self.json else None, errors="backslashreplace")
            os.dup2(2, 1)
            if self.is_live:
                sys.stdout = sys.stderr = cast(TextIO, _ClearingStream(self._stderr, lambda text: self._draw(text, "")))
        logging.lastResort = _LogHandler(self)

    def result(self, document: Json, text: str | None = None) -> None:
        """Print the command's result: `document` with --json or when `text` is None, and otherwise `text`."""
        if self.json or text is None:
            print(as_json(document), file=self.stdout)
        elif text:
            print(harmless(text), file=self.stdout)
        self.flush()

    def flush(self) -> None:
        self.stdout.flush()

    def note(self, text: str, style: str | None = None, *, end: str = "\n") -> None:
        """Write a line to standard error, above the status line."""
        text = harmless(text)
        if style and self.is_live and not os.environ.get("NO_COLOR"):
            text = f"\x1b[{_STYLES[style]}m{text}\x1b[0m"
        self._draw(text + end, self._status)

    def status(self, text: str) -> None:
        """Replace the status line, or remove it if `text` is empty. This does nothing unless `is_live` is true."""
        if self.is_live:
            from rich.cells import set_cell_size

            columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            self._draw("", set_cell_size(harmless(text).replace("\n", " "), columns - 1).rstrip())

    def fail(self, error: HamesError) -> None:
        self._draw("", "")
        described = {"code": error.code, "message": error.message, **error.details}
        if isinstance(error, DefinitionError):
            described["problems"] = [dataclasses.asdict(problem) for problem in error.problems]
        for line in map(str, error.problems) if isinstance(error, DefinitionError) else [error.message]:
            self.note(f"error: {line}", "red")
        if self.json:
            self.result({"error": described})

    async def ask(self, question: str) -> str | None:
        """Read a line from the keyboard without blocking the event loop. Return None at the end of the input."""
        self.note(question, "bold", end="")
        loop, typed = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(sys.stdin, typed.set)
        try:
            await typed.wait()
        finally:
            loop.remove_reader(sys.stdin)
        line = os.read(sys.stdin.fileno(), 65536)  # A terminal gives one line per read.
        if not line:
            self.note("")
        return line.decode(errors="replace").strip() if line else None

    def _draw(self, lines: str, status: str) -> None:
        self._stderr.write(("\r\x1b[K" if self._status else "") + lines + status)
        self._stderr.flush()
        self._status = status


class _ClearingStream:
    """A stream that clears the status line before other code writes to the terminal."""

    def __init__(self, stream: TextIO, draw: Callable[[str], None]) -> None:
        self._stream = stream
        self._draw = draw

    def write(self, text: str) -> int:
        self._draw(text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _LogHandler(logging.Handler):
    """The handler of last resort. It is used only while a logger has no other, so a server's logging replaces it."""

    def __init__(self, terminal: Terminal) -> None:
        super().__init__(logging.WARNING)
        self._terminal = terminal

    def emit(self, record: logging.LogRecord) -> None:
        self._terminal.note(f"{record.levelname.lower()}: {self.format(record)}", "yellow")
