"""Estimates tokens without a tokenizer, and fits a long text into a budget by truncating or summarizing it.

The estimates are high on purpose, most of all for text that is not English prose.
"""

import string
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import TypeAlias

from hames.errors import ModelError
from hames.journal.frozen import once_if_frozen
from hames.journal.values import Json, JsonObject, encode
from hames.kernel.scope import Scope

MESSAGE_TOKENS = 5  # The tokens of a role and its delimiters.
FILE_TOKENS = 1600  # Roughly the most that providers count for an image.
MAX_SCHEMA_TOKENS = 4000  # For one tool. A larger schema is offered with fewer levels, and still checked in full.
SUMMARY_INSTRUCTIONS = (
    "Summarize this part of a longer text. Keep its names, numbers, dates and conclusions. "
    "Reply with the summary alone."
)
OMISSION = "\n[... text left out ...]\n"
MAX_PIECES = 500
MAX_ROUNDS = 5
PIECES_AT_ONCE = 4
SHORTEST_SUMMARY_TOKENS = 64

_ASCII = bytes(range(128))
_LETTERS_AND_SPACE = f"{string.ascii_letters} ".encode()
_KINDS = bytes.maketrans(
    (string.ascii_lowercase + string.ascii_uppercase + string.digits).encode(), b"a" * 26 + b"A" * 26 + b"0" * 10
)

Summarize: TypeAlias = Callable[[str, str, int, Scope], Awaitable[str]]  # Takes a step name, a text and max_tokens.


def estimate(value: Json) -> int:
    """Estimate the tokens of a text, or of any other value written as JSON."""
    data = value.encode("utf-8", "surrogatepass") if isinstance(value, str) else encode(value)
    others = data.translate(None, _LETTERS_AND_SPACE)
    wide_bytes = 0 if others.isascii() else len(others.translate(None, _ASCII))
    kinds = data.translate(_KINDS)
    # Hashes and base64 break into a token wherever letters meet digits or change case.
    breaks = kinds.count(b"aA") + kinds.count(b"0a") + kinds.count(b"0A")
    return (len(data) - len(others) + 3) // 4 + (len(others) - wide_bytes) + (wide_bytes + 1) // 2 + breaks


@once_if_frozen
def estimate_message(message: JsonObject) -> int:
    tokens = MESSAGE_TOKENS + estimate(message["content"]) + FILE_TOKENS * len(message.get("files", ()))
    return tokens + estimate(message["tool_calls"]) if "tool_calls" in message else tokens


@once_if_frozen
def estimate_tool(tool: JsonObject) -> int:
    tokens = estimate(tool)
    return (
        tokens if tokens <= MAX_SCHEMA_TOKENS else tokens - max(estimate(tool["input_schema"]) - MAX_SCHEMA_TOKENS, 0)
    )


def estimate_tools(tools: list[JsonObject]) -> int:
    return estimate(tools) - sum(estimate(tool) - estimate_tool(tool) for tool in tools)


def estimate_request(messages: Iterable[JsonObject], tools: Iterable[JsonObject] = ()) -> int:
    return sum(map(estimate_message, messages)) + sum(map(estimate_tool, tools))


def fitting_chars(text: str, tokens: int) -> int:
    """Return the length of the longest prefix of `text` that fits in `tokens`."""
    low, high = 0, min(len(text), tokens * 4)
    if high == len(text) and estimate(text) <= tokens:
        return high
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if estimate(text[:middle]) <= tokens else (low, middle - 1)
    return low


def truncate(text: str, room: int) -> str:
    if estimate(text) <= room:
        return text
    room -= estimate(OMISSION) + 2
    head, _, tail = _split_off_ends(text, room * 2 // 3, room // 3)
    return head + OMISSION + tail


async def summarize(scope: Scope, name: str, text: str, room: int, summarize_piece: Summarize) -> str:
    """Replace the middle of `text` with summaries, and summarize those again until the text fits in `room`."""
    if estimate(text) <= room:
        return text
    head, middle, tail = _split_off_ends(text, room // 8, room // 8)
    room_left = room - estimate(head) - estimate(tail) - 4
    for round_number in range(1, MAX_ROUNDS + 1):
        pieces = _split(middle, room * 3 // 4)
        length = min(max(room_left // len(pieces), SHORTEST_SUMMARY_TOKENS), room // 4)
        bodies = [
            partial(summarize_piece, f"{name}:summary{round_number}.{number}", piece, length)
            for number, piece in enumerate(pieces, 1)
        ]
        middle = "\n\n".join(await scope.gather(bodies, concurrency=PIECES_AT_ONCE))
        if estimate(middle) <= room_left:
            return f"{head}\n{middle}\n{tail}"
    raise ModelError(f"the input is still too long after {MAX_ROUNDS} rounds of summaries", code="context_overflow")


def _split_off_ends(text: str, head_tokens: int, tail_tokens: int) -> tuple[str, str, str]:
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
