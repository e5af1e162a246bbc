"""Embeds text with a sentence-transformers model of the BERT family, straight from its safetensors weights."""

from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from hames.embedded.checkpoint import WEIGHTS, read_json, read_tensors
from hames.embedded.transformer import Array, Layers, gelu
from hames.journal.values import Json

POOLING = "1_Pooling/config.json"
POOLING_COPY = "pooling.json"  # The model's files are copied into one flat folder.
TRAINING = "sentence_bert_config.json"
_WORDS = "embeddings.word_embeddings.weight"


class Bert:
    def __init__(self, folder: Path) -> None:
        self._config = read_json(folder / "config.json")
        self._pools_first_token = read_json(folder / POOLING_COPY)["pooling_mode_cls_token"]
        tensors = read_tensors(folder / WEIGHTS)
        self._words = tensors.pop(_WORDS)  # This is most of a multilingual model, so it stays on disk.
        self._weights = {name: tensor.read() for name, tensor in tensors.items()}
        self._layers = Layers(self._config, self._weights)
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(read_json(folder / TRAINING)["max_seq_length"])

    def embed(self, text: Json) -> Array:
        """A text that is longer than those the model was trained on is read in pieces, which are then averaged."""
        if not isinstance(text, str):
            raise ValueError("this model embeds text, not pictures")
        first = self._tokenizer.encode(text.encode(errors="replace").decode())
        pieces = [self._encode(piece.ids) for piece in (first, *first.overflowing)]
        pooled = [tokens[0] if self._pools_first_token else tokens.mean(axis=0) for tokens in pieces]
        return np.asarray(np.average(pooled, axis=0, weights=list(map(len, pieces))))

    def _encode(self, ids: list[int]) -> Array:
        layers, tokens = self._layers, np.vstack([self._words.read(id, id + 1) for id in ids])
        tokens += self._weights["embeddings.position_embeddings.weight"][: len(ids)]
        tokens = layers.norm(
            "embeddings.LayerNorm", tokens + self._weights["embeddings.token_type_embeddings.weight"][0]
        )
        for number in range(self._config["num_hidden_layers"]):
            layer = f"encoder.layer.{number}"
            attended = layers.linear(
                f"{layer}.attention.output.dense", layers.attend(f"{layer}.attention.self", tokens)
            )
            tokens = layers.norm(f"{layer}.attention.output.LayerNorm", tokens + attended)
            widened = gelu(layers.linear(f"{layer}.intermediate.dense", tokens))
            tokens = layers.norm(f"{layer}.output.LayerNorm", tokens + layers.linear(f"{layer}.output.dense", widened))
        return tokens
