"""Ranks tools by how well they suit what a user asked for."""

import base64
import functools
import hashlib
from collections.abc import Callable, Sequence

from hames.journal.values import Json, encode
from hames.kernel.steps import current_attempt
from hames.retrieval.embedder import NoVectors
from hames.retrieval.engine import BOTH, Retrieval
from hames.retrieval.ranking import keyword_scores
from hames.retrieval.terms import terms
from hames.tools.contract import ToolInfo
from hames.tools.gate import Gate

# Similarity ranks the tools and keywords break near ties. Equal weights do worse on loosely worded requests.
KEYWORD_WEIGHT = 0.2
# A keyword match below this score counts as weak, even if it is the best match.
STRONG_KEYWORD_SCORE = 12.0
GROUP_WEIGHT = 0.25
VECTORS_KEPT_S = 30 * 86400


async def search(gate: Gate, text: str, limit: int, retrieval: Retrieval) -> list[ToolInfo]:
    """The tools that an agent would be offered for `text`, best first."""
    await gate.refresh()
    usable = [tool for tool in map(gate.describe, gate.names()) if is_usable(tool, lambda _: True)]
    return (await rank(retrieval, usable, text))[0][:limit]


def is_usable(tool: ToolInfo, may: Callable[[str], bool]) -> bool:
    return tool.state != "down" and (not tool.permission or may(tool.permission))


async def rank(
    retrieval: Retrieval, tools: Sequence[ToolInfo], text: str, *, use_vectors: bool = True
) -> tuple[list[ToolInfo], str]:
    """Return all the tools, best first, and a description of the search method."""
    found = keyword_scores(text, [_index(_summary(tool), _argument_text(tool.input_schema)) for tool in tools])
    try:
        wanted = await retrieval.query_vector(text, current_attempt.get(), use_vectors=use_vectors)
        near = await _similarities(retrieval, wanted, [_summary(tool) for tool in tools])
        scale = KEYWORD_WEIGHT / max([STRONG_KEYWORD_SCORE, *found])
        found, how = [cosine + scale * score for cosine, score in zip(near, found, strict=True)], BOTH
    except NoVectors as reason:
        how = f"keywords only: {reason}"
    lifted = _lift_groups(tools, found)
    return [tools[index] for index in sorted(range(len(tools)), key=lambda index: -lifted[index])], how


def _lift_groups(tools: Sequence[ToolInfo], found: Sequence[float]) -> list[float]:
    """Move each score toward the best in the tool's group, since a task often needs several tools of one group."""
    scored = list(zip(tools, found, strict=True))
    best: dict[str | None, float] = {}
    for tool, score in scored:
        best[tool.group] = max(score, best.get(tool.group, score))
    return [score + GROUP_WEIGHT * (best[tool.group] - score) if tool.group else score for tool, score in scored]


def _summary(tool: ToolInfo) -> str:
    name = tool.name.replace("_", " ").replace(".", " ")
    return f"{tool.group or ''} {name}: {tool.description}".strip()


def _argument_text(schema: Json) -> str:
    """Return the names, descriptions and allowed values of a tool's arguments."""
    if not isinstance(schema, dict):
        return ""
    nested = [f"{name} {_argument_text(field)}" for name, field in schema.get("properties", {}).items()]
    choices = map(str, schema.get("enum", ()))
    return " ".join([str(schema.get("description", "")), *choices, *nested, _argument_text(schema.get("items"))])


@functools.lru_cache(maxsize=8192)
def _index(summary: str, details: str) -> list[str]:
    return 2 * terms(summary) + terms(details)


async def _similarities(retrieval: Retrieval, wanted: bytes, texts: list[str]) -> list[float]:
    """The vectors are cached in the store, because embedding hundreds of tools takes a new process seconds."""
    from hames.retrieval.vectors import similarities  # Whoever has a vector has NumPy.

    key = f"tool:vectors:{hashlib.sha256(encode([retrieval.embedder.name_for(wanted), texts])).hexdigest()}"
    if kept := await retrieval.store.shared.get(key):
        return similarities(wanted, [base64.b64decode(vector) for vector in kept])
    made = await retrieval.embedder.embed(texts)
    await retrieval.store.shared.put(key, [base64.b64encode(vector).decode() for vector in made], VECTORS_KEPT_S)
    return similarities(wanted, made)
