"""Sentence vectors from all-MiniLM-L6-v2. Importing this needs the `memory` extra."""

import functools

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from tokenizers import Tokenizer

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256
CACHED_TEXTS = 4096


class Embedder:
    def __init__(self) -> None:
        self._tokenizer = Tokenizer.from_file(_fetch("tokenizer.json"))
        self._tokenizer.enable_truncation(MAX_TOKENS)
        self._tokenizer.no_padding()
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # more would spin against the worker on a busy machine
        self._session = onnxruntime.InferenceSession(_fetch("onnx/model_quantized.onnx"), options)
        self.embed = functools.lru_cache(CACHED_TEXTS)(self._embed)

    def _embed(self, text: str) -> bytes:
        """A unit vector of little-endian float32. One text at a time: in a batch, quantising makes them interfere."""
        ids = np.array([self._tokenizer.encode(text.encode(errors="replace").decode()).ids], dtype=np.int64)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        mean = self._session.run(None, inputs)[0][0].mean(axis=0)
        return bytes((mean / np.linalg.norm(mean)).astype("<f4").tobytes())


def _fetch(name: str) -> str:
    cached = try_to_load_from_cache(REPOSITORY, name)
    return cached if isinstance(cached, str) else hf_hub_download(REPOSITORY, name)
