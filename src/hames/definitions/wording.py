"""Pieces of error messages."""

import difflib
from collections.abc import Iterable

MAX_LISTED = 12


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown `word`: the nearest known one or, with none near, a few of them."""
    options = sorted(known)
    if nearest := difflib.get_close_matches(word[:200], options, n=1):
        return f"; did you mean '{nearest[0]}'?"
    more = ", ..." if len(options) > MAX_LISTED else ""
    return f"; known: {', '.join(options[:MAX_LISTED])}{more}" if options else ""
