"""Arithmetic on vectors. Importing this needs NumPy, from the `memory` extra.

A passage's vector is stored twice. Its signs, one bit for each of 512 fixed directions, find the likely matches in a
fast scan: the angle between two vectors shows in how many of their signs differ. Its 8-bit form then ranks those.
"""

import functools
import hashlib
import math
from collections.abc import AsyncIterator, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hames.store.search.collections import PAGE_ROWS, Embedding

Vector: TypeAlias = NDArray[np.float32]

SIGN_BITS = 64 * (PAGE_ROWS - 1)
CENTRE_DAMPING = 10  # The mean of a few vectors says little about what all texts share, so it counts for less.


def compress(values: ArrayLike) -> bytes:
    vector = np.asarray(values, np.float32)
    return bytes(np.rint(vector * (127 / (np.abs(vector).max() or 1))).astype(np.int8).tobytes())


def embedding_of(vector: bytes) -> Embedding:
    signs = _dot(_directions(len(vector)), _matrix([vector])[0]) > 0
    return Embedding(np.packbits(signs).tobytes(), vector)


def similarities(wanted: bytes, vectors: Sequence[bytes]) -> list[float]:
    rows = _unit(_matrix([wanted, *vectors]))
    found: list[float] = _dot(rows[1:], rows[0]).tolist()
    return found


def centre_of(vectors: Sequence[bytes]) -> Vector:
    """The direction that these texts have in common, such as their language and their speakers."""
    mean = _unit(_unit(_matrix(vectors)).sum(axis=0, keepdims=True))[0]
    return np.asarray(mean * math.sqrt(len(vectors) / (len(vectors) + CENTRE_DAMPING)))


def contrasts(wanted: bytes, vectors: Sequence[bytes], centre: Vector) -> list[float]:
    """Similarities without what all the texts share. Unlike plain ones, they have about one scale for every model."""
    rows = _matrix([wanted, *vectors])
    # Subtracting the centre itself would make all texts that are far from it look alike.
    rows = _unit(rows - np.outer(_dot(rows, centre), centre))
    found: list[float] = _dot(rows[1:], rows[0]).tolist()
    return found


async def nearest(wanted: bytes, pages: AsyncIterator[list[bytes]], before: int, limit: int) -> list[int]:
    """The numbers below `before` whose signs differ least from those of `wanted`. On a tie, the latest wins."""
    signs = np.frombuffer(embedding_of(wanted).signs or b"", "<u8")[:, None]
    best = np.empty(0, np.int64)  # Each holds a count of equal signs in its upper half, and a number in its lower.
    async for batch in pages:
        words = np.hstack([np.frombuffer(page, "<u8").reshape(PAGE_ROWS, -1) for page in batch])
        numbers, differing = words[0].view("<i8"), np.bitwise_count(words[1:] ^ signs).sum(axis=0, dtype=np.int16)
        best = np.concatenate([best, ((SIGN_BITS - differing).astype(np.int64) << 32 | numbers)[numbers < before]])
        if len(best) > limit:
            best = np.partition(best, -limit)[-limit:]
    found: list[int] = (best & 0xFFFFFFFF).tolist()
    return found


def _matrix(vectors: Sequence[bytes]) -> Vector:
    return np.frombuffer(b"".join(vectors), np.int8).reshape(len(vectors), -1).astype(np.float32)


def _dot(rows: Vector, vector: Vector) -> Vector:
    """`@` would start threads, which cost more than they save at this size and stall on a busy machine."""
    return np.asarray(np.einsum("ij,j->i", rows, vector))


def _unit(rows: Vector) -> Vector:
    return np.asarray(rows / (np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None] + 1e-9))


@functools.lru_cache(maxsize=2)
def _directions(dimensions: int) -> Vector:
    """Stored signs depend on these, so they come from a hash. NumPy's random numbers may change with its version."""
    noise = np.frombuffer(hashlib.shake_128(b"hames").digest(SIGN_BITS * dimensions), np.int8)
    return noise.reshape(SIGN_BITS, dimensions).astype(np.float32) + 0.5
