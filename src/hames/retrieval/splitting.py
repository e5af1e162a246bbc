"""Cuts a document's sections into passages. No passage crosses a heading or a page. This module does no I/O."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePosixPath

from hames.models.tokens import estimate, fitting_chars
from hames.retrieval.documents import Section
from hames.retrieval.passages import Passage

VERSION = 1  # Raise this when documents are read or cut differently, so that they are indexed again.
TARGET_TOKENS = 250  # Short pieces are joined up to this size.
MAX_TOKENS = 500  # A paragraph up to this size stays whole.
MAX_HEADING_CHARS = 200
# A longer text is cut at the first of these that it has: paragraphs, sentences, lines and words.
_BREAKS = [re.compile(each) for each in (r"\n[ \t]*\n\s*", r"[.!?؟।]\s+|[。！？]", r"\n", r" ")]


def split(source: str, sections: Iterable[Section]) -> list[Passage]:
    """The words of the file's name and the headings are matched with each passage, since they say what it is about."""
    passages: list[Passage] = []
    title = " ".join(re.findall(r"[^\W\d_]{2,}", PurePosixPath(source).stem))
    for section in sections:
        heading = " > ".join(each[:MAX_HEADING_CHARS] for each in section.headings)
        # A heading with nothing under it may be the very fact that someone looks for.
        whole = section.text.strip() or "".join(section.headings[-1:])
        for text in filter(None, map(str.strip, _pieces(whole, _BREAKS))):
            id = f"{source}#{len(passages) + 1}"
            fields = {"id": id, "source": source, "page": section.page, "heading": heading or None, "text": text}
            passages.append(Passage("\n".join(filter(None, (title, heading, text))), fields))
    return passages


def _pieces(text: str, breaks: Sequence[re.Pattern[str]]) -> Iterator[str]:
    if not breaks:
        start = 0
        while start < len(text):
            end = start + fitting_chars(text[start : start + 4 * TARGET_TOKENS], TARGET_TOKENS)
            yield text[start:end]
            start = end
        return
    piece, piece_tokens = "", 0
    for part in _parts(text, breaks[0]):
        tokens = estimate(part)
        if piece_tokens + tokens > TARGET_TOKENS:
            yield piece
            piece, piece_tokens = "", 0
        if tokens > MAX_TOKENS:
            yield from _pieces(part, breaks[1:])
        else:
            piece, piece_tokens = piece + part, piece_tokens + tokens
    yield piece


def _parts(text: str, mark: re.Pattern[str]) -> Iterator[str]:
    start = 0
    for found in mark.finditer(text):
        yield text[start : found.end()]
        start = found.end()
    yield text[start:]
