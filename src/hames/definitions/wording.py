"""Helpers that build error messages about definitions."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Sequence

MAX_LISTED = 12
# Unusual spaces, curly quotes and full-width signs, which word processors and input methods insert.
_LOOKALIKE = re.compile("[\u00a0\u2000-\u200b\u2018\u2019\u201c\u201d\u202f\u3000\uff02\uff0c\uff1a\uff1d]")


def nearest(word: str, known: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(word[:200], list(known), n=1)), None)


def suggest(word: str, known: Iterable[str]) -> str:
    """A suffix for a message about an unknown `word`. It suggests the nearest known word, or else lists a few."""
    options = sorted({each for each in known if not each.endswith(".*") and ("@" in word or "@" not in each)})
    if meant := nearest(word, options):
        return f"; did you mean '{meant}'?"
    more = ", ..." if len(options) > MAX_LISTED else ""
    return f"; known: {', '.join(options[:MAX_LISTED])}{more}" if options else ""


def arrows(names: Sequence[str]) -> str:
    return " -> ".join(names if len(names) <= MAX_LISTED else [*names[: MAX_LISTED - 2], "...", names[-1]])


def lookalike(text: str) -> str:
    """A suffix for a syntax error's message, if `text` has a character that only looks like an ASCII one."""
    found = _LOOKALIKE.search(text)
    return f"; mind the {unicodedata.name(found[0]).lower()} (U+{ord(found[0]):04X}) in it" if found else ""


def unknown(what: str, word: str, known: Iterable[str]) -> str:
    return f"unknown {what} {word[:200]!r}{suggest(word, known)}"
