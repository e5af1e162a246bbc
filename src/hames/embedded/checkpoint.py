"""Reads a published model checkpoint: its JSON files, and its safetensors weights a few rows at a time."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf.utility import SafetensorsLocal
from numpy.typing import NDArray

from hames.errors import ModelError

WEIGHTS = "model.safetensors"
_STORED_AS = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}


@dataclass(frozen=True, slots=True)
class Tensor:
    file: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[np.float32]:
        """Read rows `start` to `stop`. The file is not memory-mapped, so only what the caller keeps uses memory."""
        rows = len(range(self.shape[0])[start:stop])
        stored, row_length = np.dtype(_STORED_AS[self.dtype]), math.prod(self.shape[1:])
        values = np.fromfile(
            self.file, stored, rows * row_length, offset=self.offset + start * row_length * stored.itemsize
        )
        if self.dtype == "BF16":  # A bfloat16 is the upper half of a float32.
            values = (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32, copy=False).reshape(rows, *self.shape[1:])


def read_tensors(file: Path) -> dict[str, Tensor]:
    try:
        tensors = SafetensorsLocal(file).tensors
    except (ValueError, KeyError, TypeError) as error:
        raise bad_model(f"{file} is not a safetensors file: {error}") from error
    if any(tensor.data_range.offset + tensor.data_range.size > file.stat().st_size for tensor in tensors.values()):
        raise bad_model(f"{file} is cut short")
    # BERT saves the numbers 0, 1, 2 and so on beside its weights.
    tensors = {name: tensor for name, tensor in tensors.items() if not name.endswith("embeddings.position_ids")}
    if others := {tensor.dtype for tensor in tensors.values()} - set(_STORED_AS):
        raise bad_model(f"{file} holds {', '.join(sorted(others))} weights; only {', '.join(_STORED_AS)} are converted")
    return {
        name: Tensor(file, tensor.data_range.offset, tensor.dtype, tensor.shape) for name, tensor in tensors.items()
    }


def read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise bad_model(f"{file} is not JSON: {error}") from error


def bad_model(message: str) -> ModelError:
    return ModelError(message, code="bad_model")
