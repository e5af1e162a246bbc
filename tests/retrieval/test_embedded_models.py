"""Real models, downloaded on first use."""

import os
import runpy
from pathlib import Path
from statistics import mean

import pytest

import hames

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]

MODELS = """
    [retrieval]
    model = "vectors"
    [models.vectors]
    provider = "local"
    model = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    [knowledge.handbook]
    path = "docs"
"""
DOCS = {
    "docs/a.md": "Staff get 28 days of paid holiday a year.",
    "docs/b.md": "Report a lost computer to the help desk.",
    "docs/c.md": "Take the train for short journeys.",
}


async def test_the_multilingual_model_finds_english_from_other_scripts(project):
    project.write({"hames.toml": MODELS} | DOCS)
    async with hames.Runtime(project.folder) as runtime:
        for question, source in [("我有几天假期？", "a.md"), ("Я потерял ноутбук", "b.md"), ("السفر بالقطار", "c.md")]:
            assert (await runtime.knowledge("handbook").search(question))[0]["source"] == source


async def test_the_cross_encoder_prefers_the_passage_that_answers(project):
    reranker = MODELS.replace('model = "vectors"', 'reranker = "vectors"').replace(
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
    )
    texts = {
        "docs/a.md": "How many people live in Berlin, the tourists ask.",
        "docs/b.md": "Berlin has 3.7 million inhabitants.",
    }
    found = []
    for settings in ('[knowledge.handbook]\npath = "docs"', reranker):
        project.write({"hames.toml": settings} | texts)
        async with hames.Runtime(project.folder) as runtime:
            found.append((await runtime.knowledge("handbook").search("How many people live in Berlin?"))[0]["source"])
    assert found == ["a.md", "b.md"]


async def test_most_of_the_evidence_is_recalled_from_a_long_conversation(tmp_path):
    data = Path(os.environ.get("HAMES_TEST_DATA", ""), "conversations.jsonl")
    if not data.is_file():
        pytest.skip("HAMES_TEST_DATA has no conversations.jsonl")
    (first := tmp_path / "first.jsonl").write_bytes(data.read_bytes().splitlines()[0])
    evidence_found = runpy.run_path(str(Path(__file__).parents[2] / "bench" / "retrieval_quality.py"))["evidence_found"]
    assert mean((await evidence_found(first))[0]) >= 0.81
