"""DINOv2's forward pass in NumPy."""

import base64
import io
import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from hames.embedded.checkpoint import WEIGHTS, read_json, read_tensors
from hames.embedded.transformer import Array, Layers, gelu
from hames.journal.values import Json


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
        layers = Layers(self._config, self._weights)
        patches = layers.linear("embeddings.patch_embeddings.projection", self._patches(item["image"]))
        tokens: Array = np.vstack([self._weights["embeddings.cls_token"][0], patches]) + self._positions()
        for number in range(self._config["num_hidden_layers"]):
            layer = f"encoder.layer.{number}"
            attended = layers.attend(f"{layer}.attention.attention", layers.norm(f"{layer}.norm1", tokens))
            attended = layers.linear(f"{layer}.attention.output.dense", attended)
            tokens = tokens + attended * self._weights[f"{layer}.layer_scale1.lambda1"]
            widened = gelu(layers.linear(f"{layer}.mlp.fc1", layers.norm(f"{layer}.norm2", tokens)))
            tokens = (
                tokens + layers.linear(f"{layer}.mlp.fc2", widened) * self._weights[f"{layer}.layer_scale2.lambda1"]
            )
        return layers.norm("layernorm", tokens[0])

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
