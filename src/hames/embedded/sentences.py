"""Embeds text with a sentence model in ONNX format."""

from pathlib import Path

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from tokenizers import Tokenizer

from hames.journal.values import Json


class SentenceModel:
    def __init__(self, model: Path, tokenizer: Path, *, threads: int, max_tokens: int) -> None:
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        self._tokenizer = Tokenizer.from_file(str(tokenizer))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(max_tokens)

    def embed(self, text: Json) -> NDArray[np.float32]:
        """Return the mean token vector. Texts are not batched, since quantization would let them affect each other."""
        if not isinstance(text, str):
            raise ValueError("this model embeds text, not pictures")
        tokens = self._tokenizer.encode(text.encode(errors="replace").decode())
        known = {"input_ids": tokens.ids, "attention_mask": tokens.attention_mask, "token_type_ids": tokens.type_ids}
        inputs = {each.name: np.array([known[each.name]], np.int64) for each in self._session.get_inputs()}
        return np.asarray(self._session.run(None, inputs)[0][0].mean(axis=0))
