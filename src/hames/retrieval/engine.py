"""`Retrieval` is a process's one search engine, for threads, user memory, documents and tools.

- Terms are written with a passage. Vectors follow in a background task, and keywords find a passage meanwhile.
- A collection holds the vectors of one model. A search with another model drops them and makes new ones.
- If there are no vectors, a search uses keywords and says why.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from hames.definitions.settings import Settings
from hames.errors import HamesError
from hames.kernel.host import Host
from hames.kernel.steps import Attempt
from hames.models.pipeline import ModelPipeline
from hames.retrieval import terms
from hames.retrieval.embedder import SAMPLE, TEXTS_AT_ONCE, Embedder, NoVectors
from hames.retrieval.passages import Passage
from hames.retrieval.reranker import RERANKED, rerank
from hames.retrieval.search import Search
from hames.store.search.collections import END, ROWS_PER_WRITE, Collection, Embedding, Owner
from hames.store.search.lookup import Candidate

# How long a search waits for missing vectors. A run's step waits less, since a user is waiting for its answer.
WAIT_S, STEP_WAIT_S = 30, 10
BOTH = "keywords and vectors"

log = logging.getLogger("hames.retrieval")


@dataclass(frozen=True, slots=True)
class Query:
    text: str
    limit: int
    attempt: Attempt | None = None  # The step that searches, if any. It is charged for the query's vector.
    use_vectors: bool = True
    is_conversation: bool = False
    cutoff: float = 0  # Leave out passages with less than this share of the best score, and all if none is close.
    before: int = END
    unstored: Mapping[int, Passage] = field(default_factory=dict)  # Searched with the collection's own passages.


class Ranking(NamedTuple):
    scores: dict[int, float]  # By the passage's number, best first.
    method: str


class Retrieval:
    def __init__(self, host: Host, models: ModelPipeline, settings: Settings, folder: Path) -> None:
        self.host = host
        self.store = host.store
        self.settings = settings
        self.folder = folder
        self.embedder = Embedder(host, models, settings.retrieval.model)
        self.indexing = defaultdict[str, asyncio.Lock](asyncio.Lock)  # By the name of a knowledge base.
        self.followed: set[Owner] = set()  # The knowledge bases that this process has compared with their folders.
        self._models = models
        self._embedding: dict[int, asyncio.Task[None]] = {}  # By the collection's id.

    async def close(self) -> None:
        tasks = list(self._embedding.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def open(self, owner: Owner, *, create: bool = False) -> Collection | None:
        collection = await Collection.find(self.store, owner)
        if collection is None:
            return await Collection.create(self.store, owner, terms.VERSION) if create else None
        if collection.state.terms_version != terms.VERSION:
            start = 0
            while stored := await collection.read_from(start, ROWS_PER_WRITE):
                await collection.rewrite([Passage(**data).to_row(number) for number, data in stored.items()])
                start = max(stored) + 1
            await collection.set_terms_version(terms.VERSION)
        return collection

    async def query_vector(self, text: str, attempt: Attempt | None, *, use_vectors: bool = True) -> bytes:
        if not use_vectors:
            raise NoVectors("context.vectors is off")
        if not self.embedder.reads(text):
            raise NoVectors("the embedding model does not read this script")
        return (await self.embedder.embed_promptly([text], attempt))[0]

    async def rank(self, collection: Collection | None, query: Query) -> Ranking:
        unstored = await asyncio.to_thread(_as_candidates, query.unstored) if query.unstored else {}
        try:
            vector, method = await self.query_vector(query.text, query.attempt, use_vectors=query.use_vectors), BOTH
            unstored = await self._with_vectors(unstored, query)
            if collection and not await self._has_caught_up(collection, vector, query):
                method = f"{BOTH}; some passages have no vector yet"
        except NoVectors as reason:
            vector, method = None, f"keywords only: {reason}"

        async def search(vector: bytes | None) -> dict[int, float]:
            limit = max(query.limit, RERANKED) if self.settings.retrieval.reranker else query.limit
            one = Search(collection, query.text, vector, query.before, unstored)
            return dict(await one.rank(limit, is_conversation=query.is_conversation, cutoff=query.cutoff))

        scores = await search(vector)
        if vector and collection and not await collection.still_has(self.embedder.name_for(vector)):
            scores, method = await search(None), "keywords only: another process has changed the embedding model"
        if (reranker := self.settings.retrieval.reranker) and len(scores) > 1:
            try:
                scores, method = await self._rerank(reranker, collection, query, scores), f"{method}; reranked"
            except HamesError as error:
                log.warning("the reranker %r failed: %s", reranker, error.message)
                method = f"{method}; not reranked: {error.message}"
        if query.attempt:
            query.attempt.detail["search"] = method
        return Ranking(dict(islice(scores.items(), query.limit)), method)

    async def embed(self, collection: Collection, wait_s: float) -> bool:
        """Make the missing vectors. Gives False if that goes on in the background after `wait_s`."""
        embedder = self.embedder.name_for((await self.embedder.embed_promptly([SAMPLE]))[0])
        await collection.use_embedder(embedder)
        return await self._wait_for_vectors(collection, embedder, wait_s)

    async def _rerank(
        self, entry: str, collection: Collection | None, query: Query, scores: dict[int, float]
    ) -> dict[int, float]:
        best = list(islice(scores, RERANKED))
        stored = await collection.read(number for number in best if number < query.before) if collection else {}
        texts = {number: data["text"] for number, data in stored.items()}
        texts |= {number: query.unstored[number].text for number in best if number in query.unstored}
        return await rerank(self.host, self._models, entry, query.text, scores, texts) if texts else scores

    async def _with_vectors(self, candidates: dict[int, Candidate], query: Query) -> dict[int, Candidate]:
        texts = {
            number: passage.text for number, passage in query.unstored.items() if self.embedder.reads(passage.text)
        }
        made = dict(zip(texts, await self.embedder.embed_promptly(list(texts.values()), query.attempt), strict=True))
        return {number: candidate._replace(vector=made.get(number)) for number, candidate in candidates.items()}

    async def _has_caught_up(self, collection: Collection, vector: bytes, query: Query) -> bool:
        embedder = self.embedder.name_for(vector)
        await collection.use_embedder(embedder)
        if not await collection.to_embed(1):
            return True
        if query.attempt and collection.id in self._embedding:  # A long backlog must not slow every turn down.
            return False
        return await self._wait_for_vectors(collection, embedder, STEP_WAIT_S if query.attempt else WAIT_S)

    async def _wait_for_vectors(self, collection: Collection, embedder: str, wait_s: float) -> bool:
        if (task := self._embedding.get(collection.id)) is None or task.done():
            task = self._embedding[collection.id] = asyncio.create_task(self._embed_missing(collection, embedder))
            task.add_done_callback(lambda _: self._forget(collection.id, task))
        await asyncio.wait([task], timeout=wait_s)
        if task.done() and not task.cancelled():
            task.result()
        return task.done()

    def _forget(self, id: int, task: asyncio.Task[None]) -> None:
        if self._embedding.get(id) is task:
            del self._embedding[id]
        if not task.cancelled() and (error := task.exception()):
            log.warning("some passages are found by keywords only: %s", error)

    async def _embed_missing(self, collection: Collection, embedder: str) -> None:
        from hames.retrieval.vectors import embedding_of

        while batch := await collection.to_embed(TEXTS_AT_ONCE):
            texts = {number: data["text"] for number, _, data in batch if self.embedder.reads(data["text"])}
            vectors = dict(zip(texts, await self.embedder.embed_accepted(list(texts.values())), strict=True))
            made = {number: embedding_of(vector) for number, vector in vectors.items() if vector}
            if any(self.embedder.name_for(each.vector) != embedder for each in made.values()):
                raise NoVectors("the embedding model's vectors have changed their length")
            rows = [(number, digest, made.get(number, Embedding(None, b""))) for number, digest, _ in batch]
            if not await collection.add_embeddings(embedder, rows):
                return


def _as_candidates(passages: Mapping[int, Passage]) -> dict[int, Candidate]:
    return {number: passage.to_candidate() for number, passage in passages.items()}
