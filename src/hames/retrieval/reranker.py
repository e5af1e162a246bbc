"""The optional last stage of a search: a cross-encoder reads the query together with each of the best passages."""

import json
from collections.abc import Mapping

from hames.kernel.host import Host
from hames.models.failures import failure
from hames.models.pipeline import ModelPipeline
from hames.retrieval.embedder import MAX_CHARS
from hames.retrieval.requests import patience_s, post_to_model

RERANKED = 30


async def rerank(
    host: Host, models: ModelPipeline, entry: str, query: str, scores: Mapping[int, float], texts: Mapping[int, str]
) -> dict[int, float]:
    """Add its verdict to the scores of the passages in `texts`. It sees no neighbours, so it does not replace them."""

    def read(body: bytes) -> list[float]:
        by_index = {row["index"]: float(row["relevance_score"]) for row in json.loads(body)["results"]}
        return [by_index[index] for index in range(len(texts))]

    fields = {"query": query[:MAX_CHARS], "documents": [text[:MAX_CHARS] for text in texts.values()]}
    try:
        async with host.clock.timeout(patience_s(models, entry)):
            verdicts = await post_to_model(host, models, entry, "/rerank", fields, read)
    except TimeoutError:
        raise failure("timeout", "it gave no reply in time") from None
    worst, spread = min(verdicts), max(verdicts) - min(verdicts) or 1
    lifts = {number: (verdict - worst) / spread for number, verdict in zip(texts, verdicts, strict=True)}
    lifted = {number: score + lifts.get(number, 0) for number, score in scores.items()}
    return dict(sorted(lifted.items(), key=lambda each: -each[1]))
