"""Scores candidates. This module does no I/O.

A passage's score is the sum of its keyword score and its similarity in meaning, each on a scale of about 0 to 1 that
does not depend on the size of the collection. In a conversation, a message is then lifted by what surrounds it.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hames.retrieval.terms import terms
from hames.store.search.lookup import Candidate

MAX_QUERY_TERMS = 128
_SATURATION, _LENGTH_WEIGHT = 1.2, 0.6  # BM25's k1 and b.

BACKGROUND_RANK = 100  # The score at this rank counts as zero.
# The shares of a message's score that go to those around it, by their distance.
NEIGHBOUR_SHARES = {-2: 0.15, -1: 0.15, 1: 0.2, 2: 0.15}
ANSWER_SHARE = 0.3  # A question gives this much more to the message after it.
SITTING_SHARE = 0.4
SITTING_GAP_S = 3600
SPEAKER_LIFT = 0.3
# A short message, such as a greeting, matches easily and seldom holds a fact.
FULL_LENGTH_TERMS, LENGTH_POWER = 50, 0.15


def query_terms(text: str) -> list[str]:
    """Of a long text, both ends are kept, since a question tends to come first or last."""
    found, half = list(dict.fromkeys(terms(text))), MAX_QUERY_TERMS // 2
    return found if len(found) <= MAX_QUERY_TERMS else [*found[:half], *found[-half:]]


def rarity(matches: float, total: int) -> float:
    return math.log(1 + (max(total - matches, 0) + 0.5) / (matches + 0.5))


@dataclass(frozen=True, slots=True)
class Bm25:
    weights: Mapping[str, float]  # The rarity of each term of the query.
    mean_length: float

    def score(self, document: Sequence[str]) -> float:
        if not (found := list(filter(self.weights.__contains__, document))):
            return 0
        damping = _SATURATION * (1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * len(document) / self.mean_length)
        total = 0.0
        for term in dict.fromkeys(found):
            total += self.weights[term] / (1 + damping / found.count(term))
        return total * (_SATURATION + 1)


def keyword_scores(query: str, documents: Sequence[Sequence[str]]) -> list[float]:
    """BM25 over documents that are all in memory. Each is given as its terms."""
    wanted = set(query_terms(query))
    matches = Counter(term for document in documents for term in wanted.intersection(document))
    weights = {term: rarity(count, len(documents)) for term, count in matches.items()}
    scorer = Bm25(weights, sum(map(len, documents)) / max(len(documents), 1))
    return list(map(scorer.score, documents))


def in_conversation(
    scores: Mapping[int, float], messages: Mapping[int, Candidate], wanted: Sequence[str], cutoff: float
) -> dict[int, float]:
    """Lift each message by its neighbours, by the best of its sitting, and if the query names its speaker.

    A message is left out if, with its neighbours, it has less than `cutoff` of the best score.
    """
    ranked = sorted(scores.values(), reverse=True)
    floor = ranked[BACKGROUND_RANK - 1] if len(ranked) >= BACKGROUND_RANK else min(ranked[-1], 0)
    own = {number: (score - floor) / (ranked[0] - floor) for number, score in scores.items() if score > floor}
    sittings, best = _sittings(messages), dict[int, float]()
    lifted = dict.fromkeys(messages, 0.0) | own
    for number, score in own.items():
        sitting = sittings[number]
        best[sitting] = max(score, best.get(sitting, 0))
        for distance, share in NEIGHBOUR_SHARES.items():
            if sittings.get(number + distance) == sitting:
                lifted[number + distance] += score * (share + ANSWER_SHARE * (distance == 1 and messages[number].asks))
    speakers = {message.speaker for message in messages.values()}
    named = {speaker for speaker in speakers if not set(wanted).isdisjoint(speaker.split())}

    def final(number: int, score: float) -> float:
        message = messages[number]
        length = min((message.terms.count(" ") + 1) / FULL_LENGTH_TERMS, 1)
        score += SITTING_SHARE * best.get(sittings[number], 0) + SPEAKER_LIFT * (message.speaker in named)
        return score * math.pow(length, LENGTH_POWER)

    return {number: final(number, score) for number, score in lifted.items() if score >= cutoff or not own}


def _sittings(messages: Mapping[int, Candidate]) -> dict[int, int]:
    """Number the stretches of talk that no long pause interrupts."""
    found, sitting, last_at = {}, 0, None
    for number in sorted(messages):
        at = messages[number].at
        sitting += at is not None and last_at is not None and abs(at - last_at) > SITTING_GAP_S
        found[number], last_at = sitting, last_at if at is None else at
    return found
