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
_REFERENCE = re.compile(rf"[^\"]+(?:{_SUFFIX})(?:#\d+)?", re.IGNORECASE)
_BARE_ID = re.compile(rf"(?<![\w./:-])[\w./-]{{1,300}}(?:{_SUFFIX})#\d+", re.IGNORECASE | re.ASCII)


def check_citations(answer: str, retrieved: Sequence[JsonObject]) -> list[JsonObject]:
    """Those that fail come first, so that the limit never hides one."""
    by_id = {passage["id"]: passage for passage in retrieved}
    citations: dict[str, JsonObject] = {}
    for reference in _references(answer, list(by_id)):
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


def _references(answer: str, known: list[str]) -> Iterator[str]:
    def take_brackets(found: re.Match[str]) -> str:
        parts = [part.strip() for part in re.split("[,;]", found[1])]
        in_brackets.extend(filter(_REFERENCE.fullmatch, parts))
        return " ".join(["", *(part for part in parts if not _REFERENCE.fullmatch(part)), ""])

    in_brackets: list[str] = []
    rest = _BRACKETS.sub(take_brackets, answer)
    yield from in_brackets
    # A structured answer may hold an id with no brackets. The longest go first, since one id may end another.
    for id in sorted(known, key=len, reverse=True):
        rest, count = re.subn(rf"(?<![\w./-]){re.escape(id)}(?!\d)", " ", rest, flags=re.ASCII)
        if count:
            yield id
    yield from _BARE_ID.findall(rest)
