"""How often search finds the right passage, on public data and with the settings that users get.

    python bench/retrieval_quality.py conversations FILE [RERANKER]
    python bench/retrieval_quality.py paragraphs FOLDER [MODEL]

FILE has one `{messages, questions}` a line, where a question's `evidence` holds the positions of the messages that
answer it. FOLDER holds XQuAD as `xquad.LANGUAGE.json`. MODEL and RERANKER name embedded models.
"""

import asyncio
import json
import sys
import tempfile
from pathlib import Path
from statistics import mean

import hames


def settings_with(key: str, model: str | None) -> str:
    return f'[retrieval]\n{key} = "m"\n[models.m]\nprovider = "local"\nmodel = "{model}"\n' if model else ""


async def evidence_found(file: Path, reranker: str | None = None) -> list[list[float]]:
    """For each conversation and each question, the share of its evidence that is among the best 10 messages."""
    shares = []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "hames.toml").write_text(settings_with("reranker", reranker))
        async with hames.Runtime(folder) as runtime:
            for number, conversation in enumerate(map(json.loads, file.read_text("utf-8").splitlines())):
                thread = runtime.thread(str(number))
                await thread.append(conversation["messages"])
                shares.append([])
                for question in conversation["questions"]:
                    found = {message["index"] for message in await thread.search(question["question"], limit=10)}
                    shares[-1].append(mean(position in found for position in question["evidence"]))
    return shares


def read_paragraphs(file: Path) -> list[dict]:
    return [paragraph for article in json.loads(file.read_bytes())["data"] for paragraph in article["paragraphs"]]


async def paragraphs_found(data: Path, model: str | None = None) -> None:
    """Each paragraph is a document. A question counts if its paragraph is among the best 3 passages."""
    languages = {file.name.split(".")[1]: read_paragraphs(file) for file in sorted(data.glob("xquad.*.json"))}
    settings = settings_with("model", model)
    with tempfile.TemporaryDirectory() as folder:
        for language, paragraphs in languages.items():
            settings += f'[knowledge.{language}]\npath = "{language}"\n'
            Path(folder, language).mkdir()
            for number, paragraph in enumerate(paragraphs):
                Path(folder, language, f"{number}.txt").write_text(paragraph["context"], "utf-8")
        Path(folder, "hames.toml").write_text(settings)
        async with hames.Runtime(folder) as runtime:
            across = [(language, "en") for language in languages if language != "en" and model]
            for asked_in, written_in in [*zip(languages, languages, strict=True), *across]:
                knowledge, hits = runtime.knowledge(written_in), []
                await knowledge.index()
                for number, paragraph in enumerate(languages[asked_in]):
                    for question in paragraph["qas"]:
                        found = await knowledge.search(question["question"], limit=3)
                        hits.append(f"{number}.txt" in [passage["source"] for passage in found])
                print(f"{asked_in} questions, {written_in} paragraphs: {mean(hits):.1%}", flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "conversations":
        found = asyncio.run(evidence_found(Path(sys.argv[2]), *sys.argv[3:]))
        each = ", ".join(f"{mean(shares):.1%}" for shares in found)
        print(f"evidence in the best 10: {mean(share for shares in found for share in shares):.1%} ({each})")
    else:
        asyncio.run(paragraphs_found(Path(sys.argv[2]), *sys.argv[3:]))
