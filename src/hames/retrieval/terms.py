"""Splits text into the terms that keyword search matches. Both stores index these terms, and do no splitting of theirs.

- A word gives its stem, by the Snowball stemmer of its script. It also gives its first letters without accents, which
  match its other forms in languages that the stemmer does not know.
- Scripts that put no spaces between words give short overlapping runs of characters.
- A change to these rules must raise `VERSION`, so that stored passages are indexed again.
"""

import functools
import re
import unicodedata
from collections.abc import Iterator

try:
    from Stemmer import Stemmer  # type: ignore[import-not-found]
except (
    ModuleNotFoundError
):  # It comes with the `memory` extra. Without it, only a word's first letters match its forms.
    Stemmer = None

VERSION = "1 with stems" if Stemmer else "1"
MAX_TERM_CHARS = 40
PREFIX_CHARS = 5
PREFIX_MARK = "\u02ad"  # A letter that no language uses. It keeps a prefix apart from a stem of the same spelling.

# Kana, Han and Hangul; then Thai, Lao, Tibetan, Myanmar and Khmer, without their digits and punctuation.
_SYLLABIC = "\u3005\u3041-\u30fa\u30fc-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7af\U00020000-\U0003134f"
_UNSPACED = "\u0e01-\u0e3a\u0e40-\u0e4e\u0e81-\u0ece\u0f40-\u0fbc\u1000-\u103f\u1050-\u108f\u1780-\u17d3"
# `\w` leaves out combining marks, which are the vowels of Indian scripts.
_MARKS = "".join(char for char in map(chr, range(0x300, 0x2000)) if unicodedata.category(char)[0] == "M")
# These ranges are slow to compile, so that is left to the first use.
_RUNS = rf"([{_SYLLABIC}]+)|([{_UNSPACED}]+)|((?:[^\W_{_SYLLABIC}{_UNSPACED}][{_MARKS}]*)+)"
_LETTER_WITH_MARKS = re.compile(f".[{_MARKS}]*")
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])")
# Writers use these or not as they please: joiners, soft hyphens, and the vowel signs of Hebrew and Arabic.
_OPTIONAL = re.compile("[\u00ad\u200c\u200d\u0591-\u05bd\u05bf\u05c1\u05c2\u05c7\u0640\u064b-\u0652\u0670]")
_ACCENTS = re.compile("[\u0300-\u036f\u0653-\u0655]")
_ORDINAL = re.compile(r"(?<=\d)(?:st|nd|rd|th)$")
_ARABIC_ARTICLE = re.compile("^[وفبك]?(?:ال|لل)(?=..)")
_STEMMERS = {
    "LATIN": "english",
    "CYRILLIC": "russian",
    "GREEK": "greek",
    "ARABIC": "arabic",
    "ARMENIAN": "armenian",
    "DEVANAGARI": "hindi",
    "TAMIL": "tamil",
}
_STOP_TEXT = (
    "a about am an and any are as assistant at be been but by can could did do does for from had has have he her "
    "his how i if in into is it its just like m me my need of on or our please s she should so some t tell than "
    "that the their them then there these they this to us user want was we were what when where which who why "
    "will with would you your "
    "的 了 是 我 你 他 她 它 们 在 吗 呢 吧 啊 和 有 这 那 请 什 么 什么 一 个 不 就 都 也 "
    "في من على إلى عن ما ماذا متى أين كيف كم لماذا هل أي هو هي الذي التي أن كان كانت"
)
_STOP_WORDS = frozenset(_STOP_TEXT.split())


def terms(text: str) -> list[str]:
    plain = _OPTIONAL.sub("", _CAMEL_CASE.sub(" ", unicodedata.normalize("NFKC", text))).casefold()
    found: list[str] = []
    for syllables, letters, word in re.findall(_RUNS, plain):
        if word:
            found += _of_word(word[:MAX_TERM_CHARS])
        elif syllables:
            found += (term for term in (*syllables, *_runs_of(2, list(syllables))) if term not in _STOP_WORDS)
        else:  # One letter of an alphabet says too little.
            marked = _LETTER_WITH_MARKS.findall(letters)
            found += [*_runs_of(2, marked), *_runs_of(3, marked)] or marked
    return found


def _runs_of(length: int, characters: list[str]) -> Iterator[str]:
    return ("".join(characters[at : at + length])[:MAX_TERM_CHARS] for at in range(len(characters) - length + 1))


@functools.lru_cache(maxsize=20_000)
def _of_word(word: str) -> tuple[str, ...]:
    if word in _STOP_WORDS:
        return ()
    if any(map(str.isdigit, word)):  # A number or a code matches only as a whole, in the digits of any script.
        return (_ORDINAL.sub("", "".join(str(unicodedata.digit(char, char)) for char in word)),)
    language = _STEMMERS.get(unicodedata.name(word[0], "").partition(" ")[0])
    # A stemmer must not be shared between threads, and is cheap to make.
    stem = (Stemmer(language, 0).stemWord(word) if language and Stemmer else word.removesuffix("s")) or word
    bare = _ARABIC_ARTICLE.sub("", unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFD", word))))
    if len(bare) >= PREFIX_CHARS:
        return stem, bare[:PREFIX_CHARS] + PREFIX_MARK
    return (stem,) if bare in (word, stem) else (stem, bare)
