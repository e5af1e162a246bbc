"""Checks an answer's citations against the passages that were retrieved. This module does no I/O.

A citation is a passage's id, such as `[leave.md#2]`, or a file's path in brackets, which cites all that was retrieved
from it. It is `verified` if such a passage was retrieved. Whether the passage supports the claim is not judged.
"""

import re
from collections.abc import Iterator, Sequence

from hames.journal.values import JsonObject
from hames.retrieval.documents import READERS

MAX_CITATIONS = 30

_SUFFIX = "|".join(map(re.escape, READERS))
_BRACKETS = re.compile(r"[\[【]([^\[\]【】\n]{1,1000})[\]】](?!\(\w+:)")  # Not the text of a link to the web.
_REFERENCE = re.compile(rf"(?<![\w./:-])[\w./-]{{1,300}}(?:{_SUFFIX})(?:#\d+)?(?!\w)", re.IGNORECASE)
_BARE_ID = re.compile(rf"(?<![\w./:-])[\w./-]{{1,300}}(?:{_SUFFIX})#\d+", re.IGNORECASE | re.ASCII)


def check_citations(answer: str, retrieved: Sequence[JsonObject]) -> list[JsonObject]:
    """Those that fail come first, so that the limit never hides one."""
    by_id = {passage["id"]: passage for passage in retrieved}
    citations: dict[str, JsonObject] = {}
    for reference in _references(answer, list(by_id), {passage["source"] for passage in retrieved}):
        cited = [
            passage for id, passage in by_id.items() if reference in (id, id.rpartition("#")[0], passage["source"])
        ]
        for passage in cited:
            known = {key: passage.get(key) for key in ("id", "source", "page", "heading", "text")}
            citations[passage["id"]] = known | {"verified": True}
        if not cited:
            unknown = dict.fromkeys(("source", "page", "heading", "text"))
            citations[reference] = {"id": reference, **unknown, "verified": False}
    return sorted(citations.values(), key=lambda citation: citation["verified"])[:MAX_CITATIONS]


def _references(answer: str, ids: list[str], sources: set[str]) -> Iterator[str]:
    """What was retrieved is looked for first, and to the letter, since a file's name may hold any character."""
    found, rest = _take(answer, ids)
    yield from found
    for inside in _BRACKETS.findall(rest):
        found, others = _take(inside, [*sources, *(id.rpartition("#")[0] for id in ids)])
        yield from (*found, *_REFERENCE.findall(others))
    yield from _BARE_ID.findall(_BRACKETS.sub(" ", rest))  # A structured answer may hold an id with no brackets.


def _take(text: str, names: list[str]) -> tuple[list[str], str]:
    """The names that are in a text, and the text without them. The longest go first, since one may end another."""
    found = []
    for name in sorted(set(names), key=lambda name: (-len(name), name)):
        text, count = re.subn(rf"(?<![\w./-]){re.escape(name)}(?![\w#])", " ", text, flags=re.ASCII)
        found += [name] * bool(count)
    return found, text
