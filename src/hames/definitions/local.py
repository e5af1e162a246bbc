"""The `[models.NAME.local]` table: how the embedded llama.cpp runs a model."""

from typing import Literal, TypeAlias

from pydantic import Field

from hames.definitions.base import Spec

Quantization: TypeAlias = Literal["q4_0", "q8_0", "f16"]


class LocalOptions(Spec):
    quantization: Quantization = Field("q4_0", description="For weights that Hames converts to GGUF")
    threads: int | None = Field(None, gt=0, description="By default half of the logical cores, at most 8")
    parallel: int = Field(1, gt=0, le=64, description="Requests answered at once, each with a whole context window")
