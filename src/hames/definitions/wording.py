"""Pieces of error messages."""

import difflib
from collections.abc import Iterable

MAX_LISTED = 12


def nearest(word: str, known: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(word[:200], list(known), n=1)), None)


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown `word`: the nearest known one or, with none near, a few of them."""
    options = sorted(known)
    if meant := nearest(word, options):
        return f"; did you mean '{meant}'?"
    more = ", ..." if len(options) > MAX_LISTED else ""
    return f"; known: {', '.join(options[:MAX_LISTED])}{more}" if options else ""


def unknown(what: str, word: str, known: Iterable[str]) -> str:
    return f"unknown {what} {word[:200]!r}{suggest(word, known)}"
