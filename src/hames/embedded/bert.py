"""Runs models of the BERT family straight from their safetensors weights: sentence embedders and cross-encoders."""

from pathlib import Path

import numpy as np
from tokenizers import Encoding, Tokenizer

from hames.embedded.checkpoint import WEIGHTS, read_json, read_tensors
from hames.embedded.transformer import Array, Layers, gelu
from hames.journal.values import Json

POOLING = "1_Pooling/config.json"
POOLING_COPY = "pooling.json"  # The model's files are copied into one flat folder.
TRAINING = "sentence_bert_config.json"
MAX_PAIR_TOKENS = 320


class _Bert:
    def __init__(self, folder: Path, max_tokens: int) -> None:
        self._config = read_json(folder / "config.json")
        tensors = {name.removeprefix("bert."): tensor for name, tensor in read_tensors(folder / WEIGHTS).items()}
        # This is most of a multilingual model, so it stays on disk.
        self._words = tensors.pop("embeddings.word_embeddings.weight")
        self._weights = {name: tensor.read() for name, tensor in tensors.items()}
        self._layers = Layers(self._config, self._weights)
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(max_tokens)

    def _tokenize(self, *texts: Json) -> Encoding:
        if not all(isinstance(text, str) for text in texts):
            raise ValueError("this model reads text, not pictures")
        return self._tokenizer.encode(*(text.encode(errors="replace").decode() for text in texts))

    def _encode(self, piece: Encoding) -> Array:
        layers, tokens = self._layers, np.vstack([self._words.read(id, id + 1) for id in piece.ids])
        tokens += self._weights["embeddings.position_embeddings.weight"][: len(tokens)]
        tokens += self._weights["embeddings.token_type_embeddings.weight"][piece.type_ids]
        tokens = layers.norm("embeddings.LayerNorm", tokens)
        for number in range(self._config["num_hidden_layers"]):
            layer = f"encoder.layer.{number}"
            attended = layers.attend(f"{layer}.attention.self", tokens)
            attended = layers.linear(f"{layer}.attention.output.dense", attended)
            tokens = layers.norm(f"{layer}.attention.output.LayerNorm", tokens + attended)
            widened = gelu(layers.linear(f"{layer}.intermediate.dense", tokens))
            tokens = layers.norm(f"{layer}.output.LayerNorm", tokens + layers.linear(f"{layer}.output.dense", widened))
        return tokens


class SentenceBert(_Bert):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, read_json(folder / TRAINING)["max_seq_length"])
        self._pools_first_token = read_json(folder / POOLING_COPY)["pooling_mode_cls_token"]

    def embed(self, text: Json) -> Array:
        """A text that is longer than those the model was trained on is read in pieces, which are then averaged."""
        first = self._tokenize(text)
        pieces = list(map(self._encode, (first, *first.overflowing)))
        pooled = [tokens[0] if self._pools_first_token else tokens.mean(axis=0) for tokens in pieces]
        return np.asarray(np.average(pooled, axis=0, weights=list(map(len, pieces))))


class CrossEncoder(_Bert):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, MAX_PAIR_TOKENS)

    def relevance(self, query: str, document: str) -> float:
        pooled = np.tanh(self._layers.linear("pooler.dense", self._encode(self._tokenize(query, document))[0]))
        return float(self._layers.linear("classifier", pooled)[-1])
