"""Shortens a text to a number of tokens, and shows that it was shortened."""

from hames.models.tokens import estimate, fitting_chars

CUT_MARK = " [...]"


def clip(text: str, tokens: int) -> str:
    if fitting_chars(text, tokens) == len(text):
        return text
    return text[: fitting_chars(text, max(tokens - estimate(CUT_MARK), 0))] + CUT_MARK


def page(text: str, handle: str, tokens: int, offset: int = 0) -> str:
    """As much of `text` as fits, and how to get the rest."""
    tail = '\n[Characters {}-{} of {}. For more, call read_result with handle "{}" and offset {}.]'
    room = tokens - estimate(tail.format(*[len(text)] * 3, handle, len(text)))
    end = offset + max(fitting_chars(text[offset:], max(room, 0)), 1)
    return text[offset:end] + (tail.format(offset, end, len(text), handle, end) if end < len(text) else "")
