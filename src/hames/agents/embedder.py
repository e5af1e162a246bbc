"""Sentence vectors from all-MiniLM-L6-v2. Importing this needs the `memory` extra."""

import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download, try_to_load_from_cache

from hames.models.local.sentences import SentenceModel

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256
CACHED_TEXTS = 4096


def load_embedder() -> Callable[[str], bytes]:
    """It gives a unit vector of little-endian float32."""
    files = _fetch("onnx/model_quantized.onnx"), _fetch("tokenizer.json")
    # More threads would spin against the worker on a busy machine.
    model = SentenceModel(*files, threads=1, max_tokens=MAX_TOKENS)

    @functools.lru_cache(CACHED_TEXTS)
    def embed(text: str) -> bytes:
        mean = model.embed(text)
        return bytes((mean / np.linalg.norm(mean)).astype("<f4").tobytes())

    return embed


def _fetch(name: str) -> Path:
    cached = try_to_load_from_cache(REPOSITORY, name)
    return Path(cached if isinstance(cached, str) else hf_hub_download(REPOSITORY, name))
