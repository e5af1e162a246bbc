"""Ranks tools by how well they suit what a user asked for."""

import base64
import functools
import hashlib
from collections.abc import Callable, Sequence

from hames.journal.values import Json, encode
from hames.kernel.host import Host
from hames.retrieval import keywords, vectors
from hames.store.tables.thread_blocks import similarities
from hames.tools.contract import ToolInfo
from hames.tools.gate import Gate

# Meaning leads and keywords break near ties. Fusing the two as equals does worse than meaning alone on loose wording.
KEYWORD_WEIGHT = 0.2
# Below this score a keyword match is weak, however it compares with the others.
STRONG_KEYWORD_SCORE = 12.0
GROUP_WEIGHT = 0.25
VECTORS_KEPT_S = 30 * 86400


async def search(gate: Gate, text: str, limit: int, may: Callable[[str], bool] = lambda _: True) -> list[ToolInfo]:
    """The tools that an agent would be offered for `text`, best first."""
    await gate.refresh()
    usable = [tool for tool in map(gate.describe, gate.names()) if is_usable(tool, may)]
    return (await rank(gate.hub.host, usable, text))[0][:limit]


def is_usable(tool: ToolInfo, may: Callable[[str], bool]) -> bool:
    return tool.state != "down" and (not tool.permission or may(tool.permission))


async def rank(
    host: Host, tools: Sequence[ToolInfo], text: str, *, use_vectors: bool = True
) -> tuple[list[ToolInfo], str]:
    """All the tools, best first, and how they were searched."""
    found = keywords.scores(text, [_index(_gist(tool), _details(tool.input_schema)) for tool in tools])
    try:
        wanted = await vectors.embed_query(host, text, enabled=use_vectors)
        near = similarities(wanted, await _vectors_of(host, [_gist(tool) for tool in tools]))
        scale = KEYWORD_WEIGHT / max([STRONG_KEYWORD_SCORE, *found])
        found, how = [cosine + scale * score for cosine, score in zip(near, found, strict=True)], "keywords and vectors"
    except vectors.NoVectors as reason:
        how = f"keywords only: {reason}"
    lifted = _lift_groups(tools, found)
    return [tools[index] for index in sorted(range(len(tools)), key=lambda index: -lifted[index])], how


def _lift_groups(tools: Sequence[ToolInfo], found: Sequence[float]) -> list[float]:
    """A tool moves towards the best of its group, since a task that needs one tends to need the others."""
    best: dict[str | None, float] = {}
    for tool, score in zip(tools, found, strict=True):
        best[tool.group] = max(score, best.get(tool.group, score))
    pairs = zip(tools, found, strict=True)
    return [score + GROUP_WEIGHT * (best[tool.group] - score) if tool.group else score for tool, score in pairs]


def _gist(tool: ToolInfo) -> str:
    name = tool.name.replace("_", " ").replace(".", " ")
    return f"{tool.group or ''} {name}: {tool.description}".strip()


def _details(schema: Json) -> str:
    """The names, descriptions and choices of the arguments."""
    if not isinstance(schema, dict):
        return ""
    nested = [f"{name} {_details(field)}" for name, field in schema.get("properties", {}).items()]
    choices = map(str, schema.get("enum", ()))
    return " ".join([str(schema.get("description", "")), *choices, *nested, _details(schema.get("items"))])


@functools.lru_cache(maxsize=8192)
def _index(gist: str, details: str) -> str:
    return 2 * keywords.index_terms(gist) + keywords.index_terms(details)


async def _vectors_of(host: Host, texts: list[str]) -> list[bytes]:
    """Kept in the store, since embedding hundreds of tools takes a new process seconds."""
    key = f"tool:vectors:{hashlib.sha256(encode(texts)).hexdigest()}"
    if kept := await host.store.shared.get(key):
        return [base64.b64decode(vector) for vector in kept]
    made = await vectors.embed(host, texts)
    await host.store.shared.put(key, [base64.b64encode(vector).decode() for vector in made], VECTORS_KEPT_S)
    return made
