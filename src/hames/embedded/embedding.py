"""Serves /embeddings for text (ONNX or BERT) or pictures (DINOv2), or /rerank if the model is a cross-encoder."""

import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
from aiohttp import web
from numpy.typing import NDArray

from hames.embedded.bert import POOLING, POOLING_COPY, TRAINING, CrossEncoder, SentenceBert
from hames.embedded.checkpoint import WEIGHTS, read_json
from hames.embedded.job import Job, Report
from hames.embedded.sentences import SentenceModel
from hames.embedded.sources import Fetch, converted
from hames.embedded.web import serve_route
from hames.errors import ModelError
from hames.journal.values import Json

_MAX_TOKENS = 512


def serve(job: Job, report: Report, announce: Report) -> None:
    folder = converted(job.model, job.folder, "embedding", report, _copy_model_files)
    if _is_cross_encoder(read_json(folder / "config.json")):
        _serve_reranking(CrossEncoder(folder), announce)
    else:
        _serve_embeddings(folder, job.threads, announce)


def _serve_embeddings(folder: Path, threads: int, announce: Report) -> None:
    embed: Callable[[Json], NDArray[np.float32]]
    if (folder / TRAINING).exists():
        embed = SentenceBert(folder).embed
    elif (folder / WEIGHTS).exists():
        from hames.embedded.dinov2 import Dinov2  # Only pictures need Pillow.

        embed = Dinov2(folder).embed
    else:
        files = folder / "model.onnx", folder / "tokenizer.json"
        embed = SentenceModel(*files, threads=threads, max_tokens=_MAX_TOKENS).embed

    async def answer(request: web.Request) -> web.Response:
        vectors = map(embed, (await request.json())["input"])
        return web.json_response({"data": [{"embedding": vector.tolist()} for vector in vectors]})

    serve_route("/embeddings", answer, announce)


def _serve_reranking(model: CrossEncoder, announce: Report) -> None:
    async def answer(request: web.Request) -> web.Response:
        asked = await request.json()
        scores = enumerate(model.relevance(asked["query"], document) for document in asked["documents"])
        return web.json_response({"results": [{"index": index, "relevance_score": score} for index, score in scores]})

    serve_route("/rerank", answer, announce)


def _is_cross_encoder(config: Json) -> bool:
    return "BertForSequenceClassification" in (config.get("architectures") or ())


def _copy_model_files(fetch: Fetch, target: Path) -> None:
    config = read_json(fetch(["config.json"])["config.json"])
    if config.get("model_type") == "dinov2":
        names = ["preprocessor_config.json", WEIGHTS]
    else:
        names = ["tokenizer.json", WEIGHTS if _is_cross_encoder(config) else "onnx/model.onnx"]
    try:
        files = fetch(["config.json", *names])
    except ModelError as error:
        if error.code != "model_not_found" or config.get("model_type") != "bert" or WEIGHTS in names:
            raise
        files = fetch(["config.json", "tokenizer.json", POOLING, TRAINING, WEIGHTS])  # It has no ONNX form.
    for name, file in files.items():
        shutil.copyfile(file, target / (POOLING_COPY if name == POOLING else Path(name).name))
