"""Searches the blocks that have left the window: a thread's filed blocks, and those that this run has archived."""

from hames.agents.context.conversation import Conversation
from hames.agents.context.memory import Block
from hames.agents.context.thread_index import ThreadIndex, passage_of
from hames.agents.context.window import clip
from hames.definitions.agents import ContextSpec
from hames.kernel.steps import Attempt
from hames.models.tokens import estimate
from hames.retrieval.engine import Query, Retrieval
from hames.retrieval.ranking import keyword_scores
from hames.retrieval.terms import terms

CUTOFF = 0.4  # A match far below the best one is noise.
MIN_SHARES = 3  # A long passage is cut to a third of the room, unless fewer than three were found.
MIN_EXCERPT_TOKENS = 40
EXCERPT_CHARS = 500


class Recall:
    def __init__(self, conversation: Conversation, settings: ContextSpec, retrieval: Retrieval) -> None:
        self._conversation = conversation
        self._memory = conversation.memory
        self._settings = settings
        self._retrieval = retrieval

    async def search(self, attempt: Attempt, query: str, limit: int, tokens: int) -> list[str]:
        """Up to `limit` passages that fit in `tokens`, oldest first. The result varies, so call this in a step."""
        blocks, passages = await self._best_blocks(attempt, query, limit), dict[int, str]()
        longest = tokens // max(min(len(blocks), MIN_SHARES), 1)
        for position, block in blocks.items():
            date = f"[{block.at[:10]}] " if block.at else ""
            room = min(longest, tokens) - estimate(date)
            if not passages or room >= min(MIN_EXCERPT_TOKENS, estimate(block.text())):
                passages[position] = date + _excerpt(block.text(), query, room)
                tokens -= estimate(passages[position]) + 1
        attempt.detail["positions"] = sorted(passages)
        return [passages[position] for position in sorted(passages)]

    async def _best_blocks(self, attempt: Attempt, text: str, limit: int) -> dict[int, Block]:
        memory, filed, secrets = self._memory, self._conversation.filed, attempt.run.secrets
        indexed_end = min(memory.start, self._conversation.filed_end)
        own = dict(enumerate(memory.between(indexed_end, memory.start), indexed_end))
        index = ThreadIndex(self._retrieval, filed, secrets) if filed and indexed_end else None
        query = Query(
            secrets.redact(text),
            limit,
            attempt,
            use_vectors=self._settings.vectors,
            is_conversation=True,
            cutoff=CUTOFF,
            before=indexed_end,
            unstored={position: passage_of(block, secrets) for position, block in own.items()},
        )
        ranked = await self._retrieval.rank(await index.with_filed(indexed_end) if index else None, query)
        stored = await filed.table.read_each([at for at in ranked.scores if at not in own]) if filed else {}
        blocks = own | {position: Block(**secrets.unmask(block)) for position, block in stored.items()}
        return {position: blocks[position] for position in ranked.scores if position in blocks}


def _excerpt(text: str, query: str, tokens: int) -> str:
    """Shorten a long text to the part that starts at its best match."""
    if (whole := clip(text, tokens)) == text:
        return whole
    stride = max(min(EXCERPT_CHARS, len(whole)) // 2, 1)
    starts = range(0, len(text), stride)
    found = keyword_scores(query, [terms(text[start : start + 2 * stride]) for start in starts])
    start = starts[found.index(max(found))]
    return clip(f"...{text[start:]}", tokens) if start else whole
