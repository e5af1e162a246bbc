"""Finds the JSON in what a model wrote. It mends syntax, and never completes a value that was cut off."""

import json
import re
from collections.abc import Iterator

from hames.journal.values import BadValue, Json, to_json
from hames.models.live import THINK_CLOSE

MAX_CANDIDATES = 20
MAX_REPAIRED_CHARS = 100_000

_FENCE = re.compile(r"```[\w-]*+[ \t\r]*+\n?(.*?)```", re.DOTALL)
_OPENER = re.compile(r"[{\[]")
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+"?|[{}\[\]]', re.DOTALL)


def strict_json(text: str) -> Json:
    """Raises ValueError, also for what Python reads and a journal cannot hold, such as NaN."""
    try:
        return to_json(json.loads(text))
    except (BadValue, RecursionError) as error:
        raise ValueError(str(error)) from None


def candidates(text: str) -> Iterator[Json]:
    """The values in `text` that might be the answer, likeliest first."""
    text = text.rpartition(THINK_CLOSE)[2].removeprefix("\ufeff")
    fenced = [found[1].strip() for found in _FENCE.finditer(text)]
    # A model that corrects itself, or quotes the format first, ends on its answer.
    pieces = [text.strip(), *reversed(fenced), *reversed(list(_bracketed(text)))]
    for piece in list(dict.fromkeys(pieces))[:MAX_CANDIDATES]:
        try:
            yield strict_json(piece)
        except ValueError:
            yield from _repaired(piece)


def is_balanced(text: str) -> bool:
    return sum(map(_depth_change, _STRING_OR_BRACKET.findall(text))) == 0


def _depth_change(token: str) -> int:
    return (token in ("{", "[")) - (token in ("}", "]"))


def _bracketed(text: str) -> Iterator[str]:
    """Outermost brackets only: a whole value inside one that never closes is a fragment."""
    position = 0
    while opener := _OPENER.search(text, position):
        depth = 0
        for token in _STRING_OR_BRACKET.finditer(text, opener.start()):
            depth += _depth_change(token[0])
            if depth == 0:
                position = token.end()
                yield text[opener.start() : position]
                break
        else:
            return


def _repaired(piece: str) -> Iterator[Json]:
    if len(piece) <= MAX_REPAIRED_CHARS and next(_bracketed(piece), None) == piece:
        import json_repair

        try:
            value = strict_json(json_repair.repair_json(piece, skip_json_loads=True))
        except (ValueError, RecursionError):
            return
        # Prose in braces is "repaired" to an empty object or a list of words.
        if value and isinstance(value, dict) == piece.startswith("{"):
            yield value
