"""Serves /embeddings, for text with an ONNX sentence model or for pictures with DINOv2."""

import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
from aiohttp import web
from numpy.typing import NDArray

from hames.embedded.checkpoint import WEIGHTS, read_json
from hames.embedded.dinov2 import Dinov2
from hames.embedded.job import Job, Report
from hames.embedded.sentences import SentenceModel
from hames.embedded.sources import Fetch, converted
from hames.embedded.web import serve_route
from hames.journal.values import Json

_MAX_TOKENS = 512


def serve(job: Job, report: Report, announce: Report) -> None:
    folder = converted(job.model, job.folder, "embedding", report, _copy_model_files)
    embed: Callable[[Json], NDArray[np.float32]]
    if (folder / WEIGHTS).exists():
        embed = Dinov2(folder).embed
    else:
        files = folder / "model.onnx", folder / "tokenizer.json"
        embed = SentenceModel(*files, threads=job.threads, max_tokens=_MAX_TOKENS).embed

    async def answer(request: web.Request) -> web.Response:
        vectors = map(embed, (await request.json())["input"])
        return web.json_response({"data": [{"embedding": vector.tolist()} for vector in vectors]})

    serve_route("/embeddings", answer, announce)


def _copy_model_files(fetch: Fetch, target: Path) -> None:
    is_dinov2 = read_json(fetch(["config.json"])["config.json"]).get("model_type") == "dinov2"
    names = ["preprocessor_config.json", WEIGHTS] if is_dinov2 else ["tokenizer.json", "onnx/model.onnx"]
    for name, file in fetch(["config.json", *names]).items():
        shutil.copyfile(file, target / Path(name).name)
