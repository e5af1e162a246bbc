"""Serves /embeddings: of text with a sentence model in ONNX form, or of pictures with DINOv2."""

import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
from aiohttp import web
from numpy.typing import NDArray
from tokenizers import Tokenizer

from hames.journal.values import Json
from hames.models.local.checkpoint import WEIGHTS, read_json
from hames.models.local.dinov2 import Dinov2
from hames.models.local.job import Job, Report
from hames.models.local.sources import Fetch, converted
from hames.models.local.web import serve_route

_MAX_TOKENS = 512


def serve(job: Job, report: Report, announce: Report) -> None:
    folder = converted(job.model, job.folder, "embedding", report, _gather)
    embed: Callable[[Json], NDArray[np.float32]]
    embed = Dinov2(folder).embed if (folder / WEIGHTS).exists() else _SentenceModel(folder, job.threads).embed

    async def answer(request: web.Request) -> web.Response:
        vectors = map(embed, (await request.json())["input"])
        return web.json_response({"data": [{"embedding": vector.tolist()} for vector in vectors]})

    serve_route("/embeddings", answer, announce)


def _gather(fetch: Fetch, target: Path) -> None:
    sees = read_json(fetch(["config.json"])["config.json"]).get("model_type") == "dinov2"
    names = ["preprocessor_config.json", WEIGHTS] if sees else ["tokenizer.json", "onnx/model.onnx"]
    for name, file in fetch(["config.json", *names]).items():
        shutil.copyfile(file, target / Path(name).name)


class _SentenceModel:
    def __init__(self, folder: Path, threads: int) -> None:
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self._session = onnxruntime.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(_MAX_TOKENS)

    def embed(self, text: Json) -> NDArray[np.float32]:
        """The mean of the tokens' vectors."""
        if not isinstance(text, str):
            raise ValueError("this model embeds text, not pictures")
        tokens = self._tokenizer.encode(text.encode(errors="replace").decode())
        known = {"input_ids": tokens.ids, "attention_mask": tokens.attention_mask, "token_type_ids": tokens.type_ids}
        inputs = {each.name: np.array([known[each.name]], np.int64) for each in self._session.get_inputs()}
        return np.asarray(self._session.run(None, inputs)[0][0].mean(axis=0))
