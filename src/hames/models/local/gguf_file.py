"""Writes a GGUF file tensor by tensor, so that converting takes little memory whatever the model's size."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter, quant_shape_to_byte_shape, quantize
from numpy.typing import NDArray

from hames.models.local.cache import Progress, check_room
from hames.models.local.checkpoint import Tensor
from hames.models.local.job import Report

BLOCK_LENGTH = 32  # quantized values share a scale in blocks of this many
_VALUES_AT_ONCE = 2**18  # small enough to stay in the processor's cache


@dataclass(frozen=True, slots=True)
class Planned:
    source: Tensor
    stored_as: GGMLQuantizationType
    # Set for rotary query and key weights, whose rows llama.cpp wants in another order within each head.
    rows_per_head: int | None = None

    @property
    def size_bytes(self) -> int:
        return math.prod(quant_shape_to_byte_shape(self.source.shape, self.stored_as))


def write_gguf(writer: GGUFWriter, tensors: Mapping[str, Planned], target: Path, report: Report) -> None:
    """Write the metadata that `writer` holds, then the tensors."""
    total_bytes = sum(tensor.size_bytes for tensor in tensors.values())
    check_room(target.parent, total_bytes)
    progress = Progress("converted", total_bytes, report)
    for name, tensor in tensors.items():
        writer.add_tensor_info(name, tensor.source.shape, np.dtype(np.float32), tensor.size_bytes, tensor.stored_as)
    writer.write_header_to_file(target)
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors.values():
        writer.write_tensor_data(_encode(tensor))
        progress.advance(tensor.size_bytes)
    writer.close()


def _encode(tensor: Planned) -> NDArray[np.generic]:
    rows, *row_shape = tensor.source.shape
    step = tensor.rows_per_head or max(1, _VALUES_AT_ONCE // math.prod(row_shape))
    pieces = (tensor.source.read(start, start + step) for start in range(0, rows, step))
    if tensor.rows_per_head:
        pieces = (_interleave_halves(head) for head in pieces)
    return np.concatenate([quantize(piece, tensor.stored_as) for piece in pieces])


def _interleave_halves(head: NDArray[np.float32]) -> NDArray[np.float32]:
    """Checkpoints rotate row i with row i + n/2; llama.cpp rotates neighbours."""
    return np.stack(np.split(head, 2), axis=1).reshape(head.shape)
