"""Keyword search with BM25. Scripts without spaces between words are indexed by characters and character pairs."""

import math
import re
import unicodedata
from collections.abc import Iterator, Sequence

MAX_QUERY_TERMS = 200
MAX_TERM_CHARS = 40
_SATURATION, _LENGTH_WEIGHT = 1.2, 0.6

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_RUNS = re.compile(f"([{_UNSPACED}]+)|([^\\W_{_UNSPACED}]+)")
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])")
_ENDING = re.compile(r"(?<=...)(?:at(?:ions?|ing|ed|es?|ors?)|ions?|ing|ies|ied|ed|e?(?<!s)s|e|y)$")
_STOP_TEXT = (
    "a about am an and any are as assistant at be been but by can could did do does for from had has have he her "
    "his how i if in into is it its just like m me my need of on or our please s she should so some t tell than "
    "that the their them then there these they this to us user want was we were what when where which who why "
    "will with would you your "
    "的 了 是 我 你 他 她 它 们 在 吗 呢 吧 啊 和 有 这 那 请 什 么 什么 一 个 不 就 都 也"
)
_STOP_WORDS = frozenset(_STOP_TEXT.split())


def terms(text: str) -> Iterator[str]:
    for unspaced, word in _RUNS.findall(_CAMEL_CASE.sub(" ", unicodedata.normalize("NFKC", text)).casefold()):
        if unspaced:
            pairs = (unspaced[index : index + 2] for index in range(len(unspaced) - 1))
            yield from (term for term in (*unspaced, *pairs) if term not in _STOP_WORDS)
        elif word not in _STOP_WORDS:
            yield _ENDING.sub("", word[:MAX_TERM_CHARS])


def index_terms(text: str) -> str:
    """Convert a text to a document for `scores`. Spaces surround each term, so a substring search counts it."""
    return "".join(f" {term} " for term in terms(text))


def scores(query: str, documents: Sequence[str]) -> list[float]:
    totals = [0.0] * len(documents)
    mean_length = sum(map(len, documents)) / max(len(documents), 1)
    for term in list(dict.fromkeys(terms(query)))[:MAX_QUERY_TERMS]:
        padded = f" {term} "
        matching = [index for index, document in enumerate(documents) if padded in document]
        rarity = math.log(1 + (len(documents) - len(matching) + 0.5) / (len(matching) + 0.5))
        for index in matching:
            count, length = documents[index].count(padded), len(documents[index]) / mean_length
            damping = _SATURATION * (1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * length)
            totals[index] += rarity * count * (_SATURATION + 1) / (count + damping)
    return totals
