"""Serves /embeddings, for text with an ONNX or BERT sentence model, or for pictures with DINOv2."""

import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
from aiohttp import web
from numpy.typing import NDArray

from hames.embedded.bert import POOLING, POOLING_COPY, TRAINING, Bert
from hames.embedded.checkpoint import WEIGHTS, read_json
from hames.embedded.job import Job, Report
from hames.embedded.sentences import SentenceModel
from hames.embedded.sources import Fetch, converted
from hames.embedded.web import serve_route
from hames.errors import ModelError
from hames.journal.values import Json

_MAX_TOKENS = 512
_ONNX = "onnx/model.onnx"


def serve(job: Job, report: Report, announce: Report) -> None:
    folder = converted(job.model, job.folder, "embedding", report, _copy_model_files)
    embed: Callable[[Json], NDArray[np.float32]]
    if (folder / TRAINING).exists():
        embed = Bert(folder).embed
    elif (folder / WEIGHTS).exists():
        from hames.embedded.dinov2 import Dinov2  # Only pictures need Pillow.

        embed = Dinov2(folder).embed
    else:
        files = folder / "model.onnx", folder / "tokenizer.json"
        embed = SentenceModel(*files, threads=job.threads, max_tokens=_MAX_TOKENS).embed

    async def answer(request: web.Request) -> web.Response:
        vectors = map(embed, (await request.json())["input"])
        return web.json_response({"data": [{"embedding": vector.tolist()} for vector in vectors]})

    serve_route("/embeddings", answer, announce)


def _copy_model_files(fetch: Fetch, target: Path) -> None:
    kind = read_json(fetch(["config.json"])["config.json"]).get("model_type")
    try:
        files = fetch(["preprocessor_config.json", WEIGHTS] if kind == "dinov2" else ["tokenizer.json", _ONNX])
    except ModelError as error:
        if error.code != "model_not_found" or kind != "bert":
            raise
        files = fetch(["tokenizer.json", POOLING, TRAINING, WEIGHTS])  # It is published only for PyTorch.
    for name, file in {**fetch(["config.json"]), **files}.items():
        shutil.copyfile(file, target / (POOLING_COPY if name == POOLING else Path(name).name))
