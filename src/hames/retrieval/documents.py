"""Reads a document into sections, along its own structure: its headings, or its pages."""

import io
import re
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from markdown_it import MarkdownIt

from hames.errors import UsageError
from hames.extras import needs_extra

_PDFIUM = threading.Lock()  # PDFium must not be used from two threads at once.
_NOT_UTF_8 = "it is not UTF-8 text; save it as UTF-8"
_FRONT_MATTER = re.compile(r"\A---\n(.*?\n)---\n", re.DOTALL)


class Section(NamedTuple):
    text: str
    headings: tuple[str, ...] = ()  # The outermost comes first.
    page: int | None = None  # From 1.


class Unreadable(Exception):
    """The message says why the file gives no text."""


def read_document(suffix: str, data: bytes) -> list[Section]:
    """A missing extra raises `UsageError`, since the file itself may be fine."""
    try:
        return list(READERS[suffix](data))
    except UnicodeDecodeError:
        raise Unreadable(_NOT_UTF_8) from None
    except (Unreadable, UsageError):
        raise
    except Exception as error:  # Each parser has errors of its own for a damaged or locked file.
        raise Unreadable(f"it cannot be read: {error}") from error


def _decoded(data: bytes) -> str:
    if b"\0" in data:  # This is valid UTF-8, but only binary files and UTF-16 have it.
        raise Unreadable(_NOT_UTF_8)
    return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()


def _text(data: bytes) -> Iterator[Section]:
    yield Section(_decoded(data))


def _markdown(data: bytes) -> Iterator[Section]:
    # The line that closes front matter would make a heading of it.
    return _by_headings(_FRONT_MATTER.sub(r"\1\n", _decoded(data)))


def _html(data: bytes) -> Iterator[Section]:
    with needs_extra("documents", "Reading HTML"):
        from markitdown import StreamInfo
        from markitdown.converters import HtmlConverter
    return _by_headings(HtmlConverter().convert(io.BytesIO(data), StreamInfo(), escape_underscores=False).markdown)


def _word(data: bytes) -> Iterator[Section]:
    with needs_extra("documents", "Reading Word files"):
        from markitdown import StreamInfo
        from markitdown.converters import DocxConverter
    converter = DocxConverter()  # type: ignore[no-untyped-call]
    return _by_headings(converter.convert(io.BytesIO(data), StreamInfo(), escape_underscores=False).markdown)


def _pdf(data: bytes) -> Iterator[Section]:
    with needs_extra("documents", "Reading PDF"):
        import pypdfium2  # type: ignore[import-untyped]
    with _PDFIUM, pypdfium2.PdfDocument(data) as document:
        pages = [page.get_textpage().get_text_bounded() for page in document]
    if not any(map(str.strip, pages)):
        raise Unreadable("it has no text, so it may be a scan; run OCR on it first")
    for number, text in enumerate(pages, 1):
        # PDFium marks a hyphen that only breaks a word at the end of a line.
        yield Section(text.replace("\r\n", "\n").replace("\x02", ""), page=number)


def _by_headings(markdown: str) -> Iterator[Section]:
    lines, tokens = markdown.split("\n"), MarkdownIt().disable("inline").parse(markdown)
    open_headings: dict[int, str] = {}
    start = 0
    for index, token in enumerate(tokens):
        if token.type == "heading_open" and token.level == 0 and token.map:
            level, text = int(token.tag[1]), "\n".join(lines[start : token.map[0]])
            if text.strip() or level <= max(open_headings, default=0):
                yield Section(text, tuple(open_headings.values()))
            open_headings = {above: title for above, title in open_headings.items() if above < level}
            open_headings[level], start = tokens[index + 1].content, token.map[1]
    yield Section("\n".join(lines[start:]), tuple(open_headings.values()))


READERS: dict[str, Callable[[bytes], Iterator[Section]]] = {
    ".md": _markdown,
    ".markdown": _markdown,
    ".mdx": _markdown,
    ".txt": _text,
    ".rst": _text,
    ".html": _html,
    ".htm": _html,
    ".pdf": _pdf,
    ".docx": _word,
}
