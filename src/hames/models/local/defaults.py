"""The embedded model for each kind of work, used where an entry with `provider = "local"` names none."""

from typing import Literal, TypeAlias

from hames.definitions.models import EMBEDDED_MODEL, ModelSpec
from hames.models.local.job import Service

Work: TypeAlias = Literal["chat", "vision", "transcription", "speech", "text embedding", "image embedding"]

DEFAULTS: dict[Work, tuple[Service, str]] = {
    "chat": ("chat", EMBEDDED_MODEL),
    "vision": ("chat", "HuggingFaceTB/SmolVLM-256M-Instruct"),
    "transcription": ("transcription", "openai/whisper-base"),
    "speech": ("speech", "en_US-ljspeech-medium"),
    "text embedding": ("embedding", "Xenova/all-MiniLM-L6-v2"),
    "image embedding": ("embedding", "facebook/dinov2-small"),
}


def suited_to(work: Work, spec: ModelSpec, *, was_named: bool) -> ModelSpec:
    """`was_named` is false where a task names no entry, and so gets one that was meant for chat."""
    if work == "chat" or spec.provider != "local" or (was_named and spec.model != EMBEDDED_MODEL):
        return spec
    if work == "vision" and (spec.local.projector or "smolvlm" in spec.model.lower()):
        return spec
    options = spec.local.model_copy(update={"speculative": None, "draft": None})  # these were for the other model
    return spec.model_copy(update={"model": DEFAULTS[work][1], "local": options})
