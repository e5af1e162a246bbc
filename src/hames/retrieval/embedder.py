"""Sentence vectors from all-MiniLM-L6-v2. Importing this needs the `memory` extra."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np

from hames.embedded.cache import cache_folder
from hames.embedded.sentences import SentenceModel
from hames.embedded.sources import find_file

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256
CACHED_TEXTS = 4096

log = logging.getLogger("hames.agents")


def load_embedder() -> Callable[[str], bytes]:
    """Return a function that embeds a text as a unit vector of little-endian float32 values."""
    files = _fetch("onnx/model_quantized.onnx"), _fetch("tokenizer.json")
    # More threads would busy-wait and compete with the worker for the CPU.
    model = SentenceModel(*files, threads=1, max_tokens=MAX_TOKENS)

    @functools.lru_cache(CACHED_TEXTS)
    def embed(text: str) -> bytes:
        mean = model.embed(text)
        return bytes((mean / np.linalg.norm(mean)).astype("<f4").tobytes())

    return embed


def _fetch(name: str) -> Path:
    return find_file(f"{REPOSITORY}/{name}", cache_folder(), log.info, lambda _: ())
