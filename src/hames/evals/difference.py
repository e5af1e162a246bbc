"""How two requests differ, field by field and word by word, in the notation of `git diff --word-diff`."""

import difflib
import itertools
import json
import re
from collections.abc import Iterator

from hames.journal.values import Json

CONTEXT_CHARS = 60
MAX_CHANGE_CHARS = 400
MAX_FIELDS = 20
MAX_MATCHED_WORDS = 5000  # matching takes quadratic time
_ABSENT = object()
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[^\W\u2e80-\u9fff]+|\s+|.", re.DOTALL)


def describe_difference(recorded: Json, current: Json) -> list[str]:
    """One line for each field that differs. `[-this-]` was recorded, and `{+this+}` stands there now."""
    lines = list(itertools.islice(_fields(recorded, current, ""), MAX_FIELDS + 1))
    return lines if len(lines) <= MAX_FIELDS else [*lines[:MAX_FIELDS], "..."]


def _fields(old: Json, new: Json, place: str) -> Iterator[str]:
    if old == new:
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from _fields(old.get(key, _ABSENT), new.get(key, _ABSENT), f"{place}.{key}" if place else key)
    elif isinstance(old, list) and isinstance(new, list):
        for index, pair in enumerate(itertools.zip_longest(old, new, fillvalue=_ABSENT)):
            yield from _fields(pair[0], pair[1], f"{place}[{index}]")
    else:
        change = _words(old, new) if isinstance(old, str) and isinstance(new, str) else _marked(_text(old), _text(new))
        yield (f"{place}: {change}" if place else change).replace("\n", "\\n")


def _words(old: str, new: str) -> str:
    before, after = _WORD.findall(old), _WORD.findall(new)
    head = _shared(before, after)
    tail = _shared(before[head:][::-1], after[head:][::-1])
    opening, closing = "".join(before[:head]), "".join(before[len(before) - tail :])
    middle = _changes(before[head : len(before) - tail], after[head : len(after) - tail])
    opening = opening if len(opening) <= CONTEXT_CHARS else f"...{opening[-CONTEXT_CHARS:]}"
    closing = closing if len(closing) <= CONTEXT_CHARS else f"{closing[:CONTEXT_CHARS]}..."
    return opening + "".join(middle) + closing


def _shared(first: list[str], second: list[str]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


def _changes(before: list[str], after: list[str]) -> Iterator[str]:
    if max(len(before), len(after)) > MAX_MATCHED_WORDS:
        yield _marked("".join(before), "".join(after))
        return
    matcher = difflib.SequenceMatcher(str.isspace, before, after, autojunk=False)
    for verb, start, end, new_start, new_end in matcher.get_opcodes():
        old, new = "".join(before[start:end]), "".join(after[new_start:new_end])
        yield _shortened(old, 2 * CONTEXT_CHARS) if verb == "equal" else _marked(old, new)


def _marked(old: str, new: str) -> str:
    old, new = _shortened(old, MAX_CHANGE_CHARS), _shortened(new, MAX_CHANGE_CHARS)
    return (old and f"[-{old}-]") + (new and f"{{+{new}+}}")


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}...{text[-most // 2 :]}"


def _text(value: Json) -> str:
    return "" if value is _ABSENT else json.dumps(value, ensure_ascii=False)
