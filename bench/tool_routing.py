"""How often the right tool is among the ten offered, with all of a data set's tools in one pool.

    python bench/tool_routing.py FOLDER

FOLDER holds the `multiple` set of the Berkeley Function Calling Leaderboard, as questions.jsonl and answers.jsonl.
"""

import asyncio
import json
import sys
from pathlib import Path

from hames.agents.routing import rank
from hames.runtime.engine import Engine
from hames.tools.contract import ToolInfo

OFFERED = 10


def read(file: Path) -> list[dict]:
    return [json.loads(line) for line in file.read_text("utf-8").splitlines()]


async def hit_rate(folder: Path, use_vectors: bool) -> float:
    questions = read(folder / "questions.jsonl")
    right = {answer["id"]: next(iter(answer["ground_truth"][0])) for answer in read(folder / "answers.jsonl")}
    pool = {function["name"]: function for question in questions for function in question["function"]}
    tools = [
        ToolInfo(name, None, each["description"], each["parameters"], "read", None, None, False, "healthy")
        for name, each in pool.items()
    ]
    hits = 0
    async with Engine(None) as engine:
        for question in questions:
            ranked, how = await rank(
                engine.retrieval, tools, question["question"][0][0]["content"], use_vectors=use_vectors
            )
            assert how.startswith("keywords only") != use_vectors, how
            hits += right[question["id"]] in [tool.name for tool in ranked[:OFFERED]]
    return hits / len(questions)


if __name__ == "__main__":
    for label, use_vectors in (("keywords", False), ("keywords and vectors", True)):
        print(f"{label}: {asyncio.run(hit_rate(Path(sys.argv[1]), use_vectors)):.1%}")
