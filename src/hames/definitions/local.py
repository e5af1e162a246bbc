"""The `[models.NAME.local]` table: how the embedded llama.cpp runs a model."""

from typing import Literal, Self, TypeAlias

from pydantic import Field, model_validator

from hames.definitions.base import Spec

Quantization: TypeAlias = Literal["q4_0", "q8_0", "f16"]


class LocalOptions(Spec):
    quantization: Quantization = Field("q4_0", description="For weights that Hames converts to GGUF")
    threads: int | None = Field(None, gt=0, description="By default half of the logical cores, at most 8")
    parallel: int = Field(1, gt=0, le=64, description="Requests answered at once, each with a whole context window")
    projector: str | None = Field(None, description="The mmproj GGUF that lets a GGUF model see pictures")
    speculative: Literal["ngram", "draft"] | None = Field(
        None, description="Guess tokens ahead, and check them at once"
    )
    draft: str | None = Field(None, description="The small model that guesses; it needs the same vocabulary")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.speculative == "draft") != (self.draft is not None):
            raise ValueError('speculative = "draft" and draft go together')
        return self
