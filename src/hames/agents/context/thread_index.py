"""Keeps a thread's search index in step with its blocks. A passage has its block's position as its number.

A thread is indexed only when it is searched or imported. Filed blocks are final, so each is indexed once. Those of the
last turn and of later imports are provisional: they are compared with the index whenever the thread has changed.
"""

import asyncio
import contextlib
from collections.abc import Sequence
from datetime import datetime

from hames.agents.context.conversation import Conversation, FiledBlocks
from hames.agents.context.memory import Block
from hames.journal.secrets import Secrets
from hames.journal.values import JsonObject
from hames.retrieval.embedder import NoVectors
from hames.retrieval.engine import WAIT_S, Query, Retrieval
from hames.retrieval.passages import Passage
from hames.retrieval.search import CANDIDATES
from hames.store.search.collections import ROWS_PER_WRITE, Collection, Owner, PassageRow


class ThreadIndex:
    def __init__(self, retrieval: Retrieval, filed: FiledBlocks, secrets: Secrets) -> None:
        self._retrieval = retrieval
        self._filed = filed
        self._secrets = secrets
        self._owner = Owner("thread", *filed.table.key)

    async def with_filed(self, end: int) -> Collection | None:
        """The collection, with at least the filed blocks below `end`."""
        collection = await self._retrieval.open(self._owner, create=True)
        while collection and (start := collection.state.settled) < end:
            if not (blocks := await self._filed.read(start, min(start + ROWS_PER_WRITE, end))):
                break
            changed, _ = await self._changed(collection, start, blocks, await _messages_before(collection, start))
            await collection.settle(changed, start + len(blocks))
            if collection.state.settled <= start:  # The thread has been erased.
                return None
        return collection

    async def with_all(self) -> Collection | None:
        revision, last_run = await self._filed.table.revision()
        collection = await self._retrieval.open(self._owner)
        if collection and collection.state.revision == revision:
            return collection
        memory = (await Conversation.of_thread(self._filed)).memory
        if collection := await self.with_filed(memory.first_held):
            said = await _messages_before(collection, memory.first_held)
            for start in range(memory.first_held, memory.end, ROWS_PER_WRITE):
                changed, said = await self._changed(
                    collection, start, memory.between(start, start + ROWS_PER_WRITE), said
                )
                if changed:
                    await collection.put_provisional(changed, last_run)
            await collection.finish_provisional(memory.end, revision)
        return collection

    async def prepare(self) -> None:
        """Index the whole thread now, so that its next search need not."""
        if collection := await self.with_all():
            with contextlib.suppress(NoVectors):
                await self._retrieval.embed(collection, WAIT_S)

    async def messages(self) -> list[JsonObject]:
        memory, said = (await Conversation.of_thread(self._filed)).memory, list[JsonObject]()
        for block in (*await self._filed.read(0, memory.first_held), *memory.blocks):
            said += messages_of(block, len(said), self._secrets)
        return said

    async def search(self, text: str, limit: int) -> list[JsonObject]:
        """Messages, best first."""
        if not (collection := await self.with_all()):
            return []
        # Blocks that hold only tool calls are ranked too, and are no messages, so more are asked for.
        query = Query(self._secrets.redact(text), max(2 * limit, CANDIDATES), is_conversation=True)
        ranked, found = list((await self._retrieval.rank(collection, query)).scores), list[JsonObject]()
        while ranked and len(found) < limit:
            batch, ranked = ranked[: limit - len(found)], ranked[limit - len(found) :]
            stored = await collection.read(batch)
            found += filter(None, (stored[number]["fields"]["message"] for number in batch if number in stored))
        return found

    async def _changed(
        self, collection: Collection, start: int, blocks: Sequence[Block], said: int
    ) -> tuple[list[PassageRow], int]:
        """The rows that the index lacks, and the number of messages so far. `said` is that number before `start`."""
        digests = await collection.digests(start, start + len(blocks))

        def compare(said: int) -> tuple[list[PassageRow], int]:
            rows = []
            for number, block in enumerate(blocks, start):
                messages = messages_of(block, said, self._secrets)
                said, message = said + len(messages), messages[-1] if messages else None
                passage = passage_of(block, self._secrets, {"said": said, "message": message})
                if digests.get(number) != passage.digest:
                    rows.append(passage.to_row(number))
            return rows, said

        return await asyncio.to_thread(compare, said)


def passage_of(block: Block, secrets: Secrets, fields: JsonObject | None = None) -> Passage:
    at = datetime.fromisoformat(block.at).timestamp() if block.at else None
    return Passage(secrets.redact(block.text()), fields or {}, secrets.redact(block.name), at)


def messages_of(block: Block, index: int, secrets: Secrets) -> list[JsonObject]:
    """What a user or an agent said in this block, questions included. Secrets stay masked, as in a run's output."""
    content, role = block.whole.get("0") or block.message["content"], block.message["role"]
    said = [(role, content)] if content and (block.by_user or role == "assistant") else []
    known = {key: value for key, value in (("name", secrets.redact(block.name)), ("at", block.at)) if value}
    return [
        {"index": number, "role": role, "content": secrets.redact(text)} | known
        for number, (role, text) in enumerate([*said, *block.questions()], index)
    ]


async def _messages_before(collection: Collection, position: int) -> int:
    previous = await collection.read([position - 1]) if position else {}
    return int(previous[position - 1]["fields"]["said"]) if previous else 0
