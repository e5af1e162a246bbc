"""Searches the blocks that have left the window: a thread's stored blocks, and those that this run has archived."""

import asyncio
from itertools import zip_longest

from hames.agents.context.conversation import Conversation
from hames.agents.context.window import clip
from hames.definitions.agents import ContextSpec
from hames.kernel.host import Host
from hames.kernel.steps import Attempt
from hames.retrieval import keywords, vectors
from hames.store.tables.thread_blocks import similarities

MIN_KEYWORD_SCORE = 0.6  # A word that appears in most blocks scores less than this.
MIN_SIMILARITY = 0.35
# A match far below the best one is noise, even if it passes the minimums above.
KEYWORD_PART_OF_BEST = 0.5
SIMILARITY_PART_OF_BEST = 0.75
EMBEDDED_PER_SEARCH = 500
EXCERPT_CHARS = 500


class Recall:
    def __init__(self, conversation: Conversation, settings: ContextSpec) -> None:
        self._conversation = conversation
        self._memory = conversation.memory
        self._settings = settings
        self._terms: list[str] = []  # The index terms of the blocks that this run has archived.

    async def search(self, attempt: Attempt, query: str, limit: int, tokens: int) -> list[str]:
        """Return up to `limit` passages, oldest first. Call this inside a step, because its result can vary."""
        ranked, attempt.detail["search"] = await self.rank(attempt.run.host, query, limit)
        positions = attempt.detail["positions"] = sorted(ranked)
        blocks = [block for position in positions if (block := await self._conversation.block(position))]
        return [_excerpt(block.text(), query, tokens // len(blocks)) for block in blocks]

    async def rank(self, host: Host, query: str, limit: int) -> tuple[list[int], str]:
        """The positions of the best matches, best first, and how they were found."""
        by_keywords = await self._by_keywords(query, limit)
        try:
            by_meaning, method = await self._by_meaning(host, query, limit), "keywords and vectors"
        except vectors.NoVectors as reason:
            by_meaning, method = [], f"keywords only: {reason}"
        interleaved = (found for pair in zip_longest(by_keywords, by_meaning) for found in pair if found is not None)
        return list(dict.fromkeys(interleaved))[:limit], method

    async def _by_keywords(self, query: str, limit: int) -> list[int]:
        memory, filed = self._memory, self._conversation.filed
        unindexed = memory.between(memory.first_held + len(self._terms), memory.start)
        self._terms += [keywords.index_terms(block.text()) for block in unindexed]
        documents = await filed.table.terms(memory.first_held) if filed else {}
        documents |= dict(enumerate(self._terms, memory.first_held))
        found = await asyncio.to_thread(keywords.scores, query, list(documents.values()))
        return _best(dict(zip(documents, found, strict=True)), MIN_KEYWORD_SCORE, KEYWORD_PART_OF_BEST, limit)

    async def _by_meaning(self, host: Host, query: str, limit: int) -> list[int]:
        memory, filed = self._memory, self._conversation.filed
        wanted = await vectors.embed_query(host, query, enabled=self._settings.vectors)
        own = await vectors.embed(host, [block.text() for block in memory.between(memory.first_held, memory.start)])
        found = dict(enumerate(similarities(wanted, own), memory.first_held))
        if filed:
            lacking = await filed.without_vectors(memory.first_held, EMBEDDED_PER_SEARCH)
            made = await vectors.embed(host, [block.text() for block in lacking.values()])
            await filed.table.add_vectors(dict(zip(lacking, made, strict=True)))
            found |= await filed.table.nearest(wanted, memory.first_held, limit)
        return _best(found, MIN_SIMILARITY, SIMILARITY_PART_OF_BEST, limit)


def _best(scores: dict[int, float], minimum: float, part_of_best: float, limit: int) -> list[int]:
    """Return the positions with the best scores. On a tie, the latest position wins."""
    threshold = max(minimum, part_of_best * max(scores.values(), default=0))
    return sorted((at for at in scores if scores[at] >= threshold), key=lambda at: (-scores[at], -at))[:limit]


def _excerpt(text: str, query: str, tokens: int) -> str:
    """Shorten a long text to the part that starts at its best match."""
    if (whole := clip(text, tokens)) == text:
        return whole
    stride = max(min(EXCERPT_CHARS, len(whole)) // 2, 1)
    starts = range(0, len(text), stride)
    found = keywords.scores(query, [keywords.index_terms(text[start : start + 2 * stride]) for start in starts])
    start = starts[found.index(max(found))]
    return clip(f"...{text[start:]}", tokens) if start else whole
