"""A passage is the unit of search: a message, a remembered fact, or a piece of a document."""

import hashlib
from dataclasses import dataclass, field
from datetime import UTC, datetime

from hames.journal.values import JsonObject, encode
from hames.retrieval.terms import terms
from hames.store.search.collections import PassageRow
from hames.store.search.lookup import Candidate

MAX_INDEXED_CHARS, MAX_TERMS = 50_000, 15_000  # PostgreSQL limits one row's terms to a megabyte.
_MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905


@dataclass(frozen=True, slots=True)
class Passage:
    text: str  # What is matched, by keywords and by meaning.
    fields: JsonObject = field(default_factory=dict)  # What a search returns with it.
    speaker: str = ""
    at: float | None = None

    def to_json(self) -> JsonObject:
        return {"text": self.text, "fields": self.fields, "speaker": self.speaker, "at": self.at}

    @property
    def digest(self) -> str:
        return hashlib.sha256(encode(self.to_json())).hexdigest()[:20]

    def to_row(self, number: int) -> PassageRow:
        speaker, at, asks, joined, _ = self.to_candidate()
        return PassageRow(number, self.digest, speaker, at, asks, joined, self.to_json())

    def to_candidate(self) -> Candidate:
        """The date is matched by keywords only. In the vector it would make all messages of a day look alike."""
        day = self.at is not None and datetime.fromtimestamp(self.at, UTC)
        dated = f"{day.day} {_MONTHS[day.month - 1]} {day.year} " if day else ""
        asks = any(mark in self.text for mark in "?？؟")
        joined = " ".join(terms(dated + self.text[:MAX_INDEXED_CHARS])[:MAX_TERMS])
        return Candidate(" ".join(terms(self.speaker)), self.at, asks, joined, None)
