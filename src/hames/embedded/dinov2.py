"""DINOv2's forward pass in NumPy. The model is published only for PyTorch, which would add a gigabyte to install."""

import base64
import io
import math
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from hames.embedded.checkpoint import WEIGHTS, read_json, read_tensors
from hames.journal.values import Json

Array: TypeAlias = NDArray[Any]


class Dinov2:
    def __init__(self, folder: Path) -> None:
        self._config = read_json(folder / "config.json")
        self._preparation = read_json(folder / "preprocessor_config.json")
        self._weights = {name: tensor.read() for name, tensor in read_tensors(folder / WEIGHTS).items()}
        self._side = self._preparation["crop_size"]["height"] // self._config["patch_size"]  # Measured in patches.

    def embed(self, item: Json) -> Array:
        """Return the class token's vector for an item of the form {image: data URL}."""
        if isinstance(item, str):
            raise ValueError("this model embeds pictures, not text")
        patches = self._linear("embeddings.patch_embeddings.projection", self._patches(item["image"]))
        tokens: Array = np.vstack([self._weights["embeddings.cls_token"][0], patches]) + self._positions()
        for number in range(self._config["num_hidden_layers"]):
            layer = f"encoder.layer.{number}"
            attended = self._attend(f"{layer}.attention", self._norm(f"{layer}.norm1", tokens))
            tokens = tokens + attended * self._weights[f"{layer}.layer_scale1.lambda1"]
            widened = _gelu(self._linear(f"{layer}.mlp.fc1", self._norm(f"{layer}.norm2", tokens)))
            tokens = tokens + self._linear(f"{layer}.mlp.fc2", widened) * self._weights[f"{layer}.layer_scale2.lambda1"]
        return self._norm("layernorm", tokens[0])

    def _patches(self, url: str) -> Array:
        side, patch, edge = self._side, self._config["patch_size"], self._preparation["size"]["shortest_edge"]
        picture = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).convert("RGB")
        middle = ImageOps.crop(ImageOps.fit(picture, (edge, edge)), (edge - side * patch) // 2)
        pixels: Array = (np.asarray(middle) / 255 - self._preparation["image_mean"]) / self._preparation["image_std"]
        patches = pixels.reshape(side, patch, side, patch, 3).transpose(0, 2, 4, 1, 3)
        return patches.reshape(side * side, -1).astype(np.float32)

    def _positions(self) -> Array:
        """Resize the position embeddings, which were trained on a finer grid of patches."""
        learnt = self._weights["embeddings.position_embeddings"][0]
        side = math.isqrt(len(learnt) - 1)
        resize = _bicubic(side, self._side)
        grid = np.einsum("ai,ijd,bj->abd", resize, learnt[1:].reshape(side, side, -1), resize, optimize=True)
        return np.vstack([learnt[:1], grid.reshape(self._side**2, -1)])

    def _attend(self, name: str, tokens: Array) -> Array:
        by_head = (len(tokens), self._config["num_attention_heads"], -1)
        query, key, value = (
            self._linear(f"{name}.attention.{part}", tokens).reshape(by_head).swapaxes(0, 1)
            for part in ("query", "key", "value")
        )
        scores = query @ key.swapaxes(1, 2) / math.sqrt(query.shape[-1])
        shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
        mixed = shares / shares.sum(axis=-1, keepdims=True) @ value
        return self._linear(f"{name}.output.dense", mixed.swapaxes(0, 1).reshape(tokens.shape))

    def _linear(self, name: str, values: Array) -> Array:
        weight = self._weights[f"{name}.weight"]
        return np.asarray(values @ weight.reshape(len(weight), -1).T + self._weights[f"{name}.bias"])

    def _norm(self, name: str, values: Array) -> Array:
        spread = np.sqrt(values.var(axis=-1, keepdims=True) + self._config["layer_norm_eps"])
        standard = (values - values.mean(axis=-1, keepdims=True)) / spread
        return np.asarray(standard * self._weights[f"{name}.weight"] + self._weights[f"{name}.bias"])


def _gelu(values: Array) -> Array:
    return np.asarray(values / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * values * (1 + 0.044715 * values * values))))


def _bicubic(old: int, new: int) -> Array:
    """Return the matrix that resamples a row as PyTorch does. Pillow would blur the row first."""
    matrix = np.zeros((new, old), np.float32)
    for row in range(new):
        centre = (row + 0.5) * old / new - 0.5
        for column in range(math.floor(centre) - 1, math.floor(centre) + 3):
            gap = abs(centre - column)
            weight = (1.25 * gap - 2.25) * gap**2 + 1 if gap <= 1 else -0.75 * (gap - 1) * (gap - 2) ** 2
            matrix[row, min(max(column, 0), old - 1)] += weight
    return matrix
