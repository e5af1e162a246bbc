"""What is remembered about one user across threads. Each user of each tenant has a collection of their own."""

import hashlib
from collections.abc import Sequence
from typing import cast

from hames.clock import iso_time
from hames.errors import NotFound, UsageError
from hames.journal.secrets import shorten
from hames.journal.values import encode
from hames.kernel.steps import Attempt
from hames.models.tokens import estimate
from hames.retrieval.engine import Query, Retrieval
from hames.retrieval.passages import Passage
from hames.retrieval.results import Fact
from hames.store.search.collections import Owner

MAX_FACT_CHARS = 1000
MAX_FACTS = 10_000
MAX_RECALLED = 50
RELATED_CUTOFF = 0.4


class UserMemory:
    def __init__(self, retrieval: Retrieval, tenant: str, user: str) -> None:
        self._retrieval = retrieval
        self._owner = Owner("memory", tenant, user=user)

    async def facts(self) -> list[Fact]:
        """Oldest first."""
        collection = await self._retrieval.open(self._owner)
        stored = await collection.read_from(0, 2 * MAX_FACTS) if collection else {}
        return [cast(Fact, data["fields"]) for data in stored.values()]

    async def add(self, text: str, replaces: Sequence[str] = ()) -> Fact:
        """The facts that it `replaces` go in the same commit. The same text is the same fact, so a repeat is safe."""
        if not (isinstance(text, str) and 0 < len(text := " ".join(text.split())) <= MAX_FACT_CHARS):
            raise UsageError(f"a fact is a text of 1 to {MAX_FACT_CHARS:,} characters")
        collection, now = await self._retrieval.open(self._owner, create=True), self._retrieval.host.clock.now()
        assert collection  # Only a thread's collection can lack its owner.
        replaced = [name for each in replaces for name in _names(each)]
        known = await collection.sources() if replaces else {}
        # If the fact is there already, this is a repeat, and what it replaced has gone.
        if _id_of(text) not in known and (
            lacking := [each for each in replaces if known.keys().isdisjoint(_names(each))]
        ):
            raise NotFound(f"there is no fact {shorten(lacking[0], 100)!r} to replace")
        if collection.state.size >= MAX_FACTS and not replaces:
            raise UsageError(f"a user's memory holds up to {MAX_FACTS:,} facts; forget some first")
        fact = Fact(id=_id_of(text), text=text, at=iso_time(now))
        await collection.put_source(fact["id"], [Passage(text, dict(fact)).to_row(0)], {}, replaced)
        return fact

    async def forget(self, fact: str) -> bool:
        """Takes a fact's id or its exact text. Gives False if there is no such fact."""
        names, collection = _names(fact), await self._retrieval.open(self._owner)
        return bool(collection and await collection.delete_sources(names))

    async def related(self, attempt: Attempt, text: str, limit: int, *, use_vectors: bool) -> list[Fact]:
        """The facts that are close to a text, best first."""
        if not (collection := await self._retrieval.open(self._owner)):
            return []
        query = Query(text, limit, attempt, use_vectors=use_vectors, cutoff=RELATED_CUTOFF)
        scores = (await self._retrieval.rank(collection, query)).scores
        stored = await collection.read(scores)
        return [cast(Fact, stored[number]["fields"]) for number in scores if number in stored]

    async def recall(self, attempt: Attempt, text: str, tokens: int, *, use_vectors: bool) -> list[Fact]:
        """All the facts if they fit. Otherwise those closest to a text, and then the latest. Oldest first."""
        if not (collection := await self._retrieval.open(self._owner)):
            return []
        facts = [cast(Fact, data["fields"]) for data in await collection.read_latest(MAX_RECALLED)]
        if collection.state.size > MAX_RECALLED or estimate(facts) > tokens:
            facts = [*await self.related(attempt, text, MAX_RECALLED // 2, use_vectors=use_vectors), *facts]
        chosen: dict[str, Fact] = {}
        for fact in facts:
            if fact["id"] not in chosen and len(chosen) < MAX_RECALLED and estimate(fact) <= tokens:
                chosen[fact["id"]], tokens = fact, tokens - estimate(fact)
        return sorted(chosen.values(), key=lambda fact: fact["at"])


def _id_of(text: str) -> str:
    return hashlib.sha256(encode(" ".join(text.split()).casefold())).hexdigest()[:10]


def _names(fact: object) -> list[str]:
    """The ids that a fact may have, given its id or its text."""
    if not isinstance(fact, str):
        raise UsageError(f"name a fact by its id or its text, not by a {type(fact).__name__}")
    return [fact.strip("[] ")[:MAX_FACT_CHARS], _id_of(fact)]
