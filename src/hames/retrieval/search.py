"""One search of one collection. The indexes name a few hundred candidates, and only those are read and scored."""

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from hames.retrieval import ranking
from hames.store.search import lookup
from hames.store.search.collections import Collection
from hames.store.search.lookup import Candidate

if TYPE_CHECKING:
    from hames.retrieval.vectors import Vector

CANDIDATES = 100  # From each index.
MAX_POSTINGS = 1000  # For each term.
SAMPLED_PASSAGES = 64
MIN_SAMPLED_MATCHES = 3
WITH_NEIGHBOURS = 10  # The neighbours of this many of the best messages are candidates too.
# With a cutoff, the best passage must have one of these, or nothing is found.
MIN_KEYWORD_SCORE = 0.6  # A word that appears in most passages scores less than this.
MIN_SIMILARITY = 0.3


class Search:
    def __init__(
        self,
        collection: Collection | None,
        text: str,
        vector: bytes | None,
        before: int,
        unstored: Mapping[int, Candidate],
    ) -> None:
        """It covers the collection's passages below `before`, and the `unstored` ones."""
        self._collection = collection
        self._terms = ranking.query_terms(text)
        self._vector = vector
        self._before = before
        self._candidates = dict(unstored)
        self._centre: Vector | None = None

    async def rank(self, limit: int, *, is_conversation: bool, cutoff: float) -> list[tuple[int, float]]:
        """The numbers and scores of the best passages, best first. On a tie, the latest wins."""
        count = max(CANDIDATES, limit)
        weights, by_keywords = await self._match_terms(count)
        await self._read([*by_keywords, *await self._match_vector(count)])
        if not self._candidates:
            return []
        lengths = [candidate.terms.count(" ") + 1 for candidate in self._candidates.values()]
        bm25 = ranking.Bm25(weights, sum(lengths) / len(lengths))
        scores = self._score(bm25, self._candidates)
        if not scores or (cutoff and not self._is_close(bm25, self._candidates[_best(scores, 1)[0]])):
            return []
        if is_conversation:
            around = (best + step for best in _best(scores, WITH_NEIGHBOURS) for step in ranking.NEIGHBOUR_SHARES)
            scores |= self._score(bm25, await self._read(around))
            # With keywords alone, a message that matches nothing is no result, whatever surrounds it.
            lifted = ranking.in_conversation(scores, self._candidates, self._terms, cutoff)
            scores = {number: score for number, score in lifted.items() if number in scores}
        else:
            least = cutoff * max(scores.values()) if cutoff else -math.inf
            scores = {number: score for number, score in scores.items() if score >= least}
        return [(number, scores[number]) for number in _best(scores, limit)]

    async def _match_terms(self, count: int) -> tuple[dict[str, float], list[int]]:
        """The rarity of each term, and the passages whose terms add up to the most rarity."""
        collection, wanted = self._collection, set(self._terms)
        matches = Counter(
            term for each in self._candidates.values() for term in wanted.intersection(each.terms.split())
        )
        total = len(self._candidates) + (collection.state.size if collection else 0)
        if not collection:
            return {term: ranking.rarity(matches[term], total) for term in self._terms}, []
        common = await self._common_terms(collection)
        rare = [term for term in self._terms if term not in common]
        found = await lookup.postings(collection, [[term] for term in rare], MAX_POSTINGS)
        postings = dict(zip(rare, found, strict=True))
        matches.update(common | {term: len(numbers) for term, numbers in postings.items()})
        weights = {term: ranking.rarity(matches[term], total) for term in self._terms}
        sums: dict[int, float] = {}
        lists = [(weights[term], numbers) for term, numbers in postings.items()]
        # The lists of frequent terms are cut short or not read, so the index looks for the rarest of them together.
        frequent = sorted((term for term in self._terms if matches[term] >= MAX_POSTINGS), key=matches.__getitem__)
        for size in range(min(len(frequent), 3), 1 if any(found) else 0, -1):
            if numbers := (await lookup.postings(collection, [frequent[:size]], count))[0]:
                lists.append((sum(weights[term] for term in frequent[:size]), numbers))
                break
        for weight, numbers in lists:
            for number in numbers:
                sums[number] = sums.get(number, 0) + weight
        return weights, _best({number: total for number, total in sums.items() if number < self._before}, count)

    async def _common_terms(self, collection: Collection) -> dict[str, int]:
        """Estimate from a sample which terms are in too many passages to list, and in how many."""
        if (size := collection.state.size) <= MAX_POSTINGS or not self._terms:
            return {}
        sample, wanted = await lookup.sample_terms(collection, SAMPLED_PASSAGES), set(self._terms)
        seen = Counter(term for terms in sample for term in wanted.intersection(terms.split()))
        estimates = {term: size * count // len(sample) for term, count in seen.items() if count >= MIN_SAMPLED_MATCHES}
        return {term: estimate for term, estimate in estimates.items() if estimate > MAX_POSTINGS}

    async def _match_vector(self, count: int) -> list[int]:
        if not (self._vector and self._collection):
            return []
        from hames.retrieval import vectors

        pages = lookup.sign_pages(self._collection, self._before)
        return await vectors.nearest(self._vector, pages, self._before, count)

    async def _read(self, numbers: Iterable[int]) -> dict[int, Candidate]:
        new = {number for number in numbers if 0 <= number < self._before and number not in self._candidates}
        found = await lookup.candidates(self._collection, new) if self._collection else {}
        self._candidates |= found
        return found

    def _score(self, bm25: ranking.Bm25, candidates: Mapping[int, Candidate]) -> dict[int, float]:
        """Keywords score as a share of the whole query, so that a stray match in another language counts little."""
        whole = sum(bm25.weights.values())
        matched = ((number, bm25.score(candidate.terms.split())) for number, candidate in candidates.items())
        scores = {number: score / whole for number, score in matched if score}
        if self._vector and (embedded := self._vectors_of(candidates)):
            from hames.retrieval import vectors

            stored = list(embedded.values())
            self._centre = vectors.centre_of(stored) if self._centre is None else self._centre
            for number, contrast in zip(embedded, vectors.contrasts(self._vector, stored, self._centre), strict=True):
                scores[number] = scores.get(number, 0) + contrast
        return scores

    def _vectors_of(self, candidates: Mapping[int, Candidate]) -> dict[int, bytes]:
        size = len(self._vector or b"")
        return {number: each.vector for number, each in candidates.items() if each.vector and len(each.vector) == size}

    def _is_close(self, bm25: ranking.Bm25, best: Candidate) -> bool:
        if bm25.score(best.terms.split()) >= MIN_KEYWORD_SCORE:
            return True
        if not (self._vector and (embedded := self._vectors_of({0: best}))):
            return False
        from hames.retrieval import vectors

        return vectors.similarities(self._vector, [embedded[0]])[0] >= MIN_SIMILARITY


def _best(scores: Mapping[int, float], limit: int) -> list[int]:
    return [number for _, number in heapq.nlargest(limit, zip(scores.values(), scores, strict=True))]
