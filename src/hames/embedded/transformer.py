"""The layers that transformer encoders share, in NumPy. Some models are published only for PyTorch, a gigabyte more."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


class Layers:
    """Each method applies the layer whose weights have the given name in the checkpoint."""

    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, Array]) -> None:
        self._config = config
        self._weights = weights

    def attend(self, name: str, tokens: Array) -> Array:
        by_head = (len(tokens), self._config["num_attention_heads"], -1)
        query, key, value = (
            self.linear(f"{name}.{part}", tokens).reshape(by_head).swapaxes(0, 1) for part in ("query", "key", "value")
        )
        scores = query @ key.swapaxes(1, 2) / math.sqrt(query.shape[-1])
        shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
        mixed = shares / shares.sum(axis=-1, keepdims=True) @ value
        return np.asarray(mixed.swapaxes(0, 1).reshape(tokens.shape))

    def linear(self, name: str, values: Array) -> Array:
        weight = self._weights[f"{name}.weight"]
        return np.asarray(values @ weight.reshape(len(weight), -1).T + self._weights[f"{name}.bias"])

    def norm(self, name: str, values: Array) -> Array:
        spread = np.sqrt(values.var(axis=-1, keepdims=True) + self._config["layer_norm_eps"])
        standard = (values - values.mean(axis=-1, keepdims=True)) / spread
        return np.asarray(standard * self._weights[f"{name}.weight"] + self._weights[f"{name}.bias"])


def gelu(values: Array) -> Array:
    return np.asarray(values / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * values * (1 + 0.044715 * values * values))))
