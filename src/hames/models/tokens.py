"""Token estimates that need no tokenizer. They lean high, and most of all for text that is not English prose."""

import string
from collections.abc import Iterable

from hames.journal.values import Json, JsonObject, encode

MESSAGE_TOKENS = 5  # a role and its delimiters
FILE_TOKENS = 1600  # about the most that providers count for an image

_ASCII = bytes(range(128))
_LETTERS_AND_SPACE = f"{string.ascii_letters} ".encode()
_KINDS = bytes.maketrans(
    (string.ascii_lowercase + string.ascii_uppercase + string.digits).encode(), b"a" * 26 + b"A" * 26 + b"0" * 10
)


def estimate(value: Json) -> int:
    """The tokens of a text, or of any other value as JSON."""
    data = value.encode("utf-8", "surrogatepass") if isinstance(value, str) else encode(value)
    others = data.translate(None, _LETTERS_AND_SPACE)
    wide_bytes = 0 if others.isascii() else len(others.translate(None, _ASCII))
    kinds = data.translate(_KINDS)
    # Hashes and base64 break into a token wherever letters meet digits or change case.
    breaks = kinds.count(b"aA") + kinds.count(b"0a") + kinds.count(b"0A")
    return (len(data) - len(others) + 3) // 4 + (len(others) - wide_bytes) + (wide_bytes + 1) // 2 + breaks


def estimate_message(message: JsonObject) -> int:
    tokens = MESSAGE_TOKENS + estimate(message["content"]) + FILE_TOKENS * len(message.get("files", ()))
    return tokens + estimate(message["tool_calls"]) if "tool_calls" in message else tokens


def estimate_request(messages: Iterable[JsonObject], tools: Iterable[JsonObject] = ()) -> int:
    return sum(map(estimate_message, messages)) + sum(map(estimate, tools))


def fitting_chars(text: str, tokens: int) -> int:
    """The length of the longest start of `text` that is within `tokens`."""
    low, high = 0, min(len(text), tokens * 4)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if estimate(text[:middle]) <= tokens else (low, middle - 1)
    return low
