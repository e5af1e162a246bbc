"""Makes a prompt fit. Both ways keep its start and its end, where the instructions usually are."""

import itertools
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from hames.errors import ModelError
from hames.kernel.scope import Scope
from hames.models.tokens import estimate, fitting_chars

Summarize: TypeAlias = Callable[[Scope, str, str, int], Awaitable[str]]  # of a step's name, a text and max_tokens

SUMMARY_INSTRUCTIONS = (
    "Summarize this part of a longer text. Keep its names, numbers, dates and conclusions. "
    "Reply with the summary alone."
)
OMISSION = "\n[... text left out ...]\n"
MAX_PIECES = 500
MAX_ROUNDS = 5
PIECES_AT_ONCE = 4
SHORTEST_SUMMARY_TOKENS = 64


def truncate(text: str, room: int) -> str:
    if estimate(text) <= room:
        return text
    room -= estimate(OMISSION) + 2
    head, _, tail = _ends(text, room * 2 // 3, room // 3)
    return head + OMISSION + tail


async def summarize(scope: Scope, name: str, text: str, room: int, summarize_piece: Summarize) -> str:
    """Replace the middle by summaries of its pieces, and those by their summaries, until it fits."""
    if estimate(text) <= room:
        return text
    head, middle, tail = _ends(text, room // 8, room // 8)
    room_left = room - estimate(head) - estimate(tail) - 4
    for round_number in range(1, MAX_ROUNDS + 1):
        pieces = _split(middle, room * 3 // 4)
        length = min(max(room_left // len(pieces), SHORTEST_SUMMARY_TOKENS), room // 4)
        steps = (f"{name}:summary{round_number}.{number}" for number in itertools.count(1))
        bodies = [_piece(summarize_piece, step, piece, length) for step, piece in zip(steps, pieces, strict=False)]
        middle = "\n\n".join(await scope.gather(bodies, concurrency=PIECES_AT_ONCE))
        if estimate(middle) <= room_left:
            return f"{head}\n{middle}\n{tail}"
    raise ModelError(f"the input is still too long after {MAX_ROUNDS} rounds of summaries", code="context_overflow")


def _piece(summarize_piece: Summarize, name: str, text: str, length: int) -> Callable[[Scope], Awaitable[str]]:
    return lambda scope: summarize_piece(scope, name, text, length)


def _ends(text: str, head_tokens: int, tail_tokens: int) -> tuple[str, str, str]:
    start = fitting_chars(text, head_tokens)
    stop = len(text) - fitting_chars(text[start:][-4 * tail_tokens :][::-1], tail_tokens)
    return text[:start], text[start:stop], text[stop:]


def _split(text: str, piece_tokens: int) -> list[str]:
    if estimate(text) > piece_tokens * MAX_PIECES:
        raise ModelError(f"the input would take over {MAX_PIECES} summaries", code="context_overflow")
    pieces, start = [], 0
    while start < len(text):
        piece = text[start : start + 4 * piece_tokens]
        piece = piece[: max(fitting_chars(piece, piece_tokens), 1)]
        if start + len(piece) < len(text):
            piece = _up_to_a_break(piece)
        pieces.append(piece)
        start += len(piece)
    return pieces


def _up_to_a_break(piece: str) -> str:
    for mark in ("\n\n", "\n", ". ", "。", " "):
        if (position := piece.rfind(mark, len(piece) * 3 // 4)) > 0:
            return piece[: position + len(mark)]
    return piece
