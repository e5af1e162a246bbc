"""What an embedded model's process is asked to do, and the default model for each kind of work."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Literal, TypeAlias

from hames.definitions.base import Spec
from hames.definitions.models import EMBEDDED_MODEL, LocalOptions, ModelSpec

Report: TypeAlias = Callable[[str], None]
Service: TypeAlias = Literal["chat", "transcription", "speech", "embedding"]
Work: TypeAlias = Literal["chat", "vision", "transcription", "speech", "text embedding", "image embedding"]

VOICE_NAME = re.compile(r"(?P<locale>(?P<language>[a-z]+)_[A-Z]+)-(?P<name>\w+)-(?P<quality>\w+)", re.ASCII)
_MAX_DEFAULT_THREADS = 8
DEFAULTS: dict[Work, tuple[Service, str]] = {
    "chat": ("chat", EMBEDDED_MODEL),
    "vision": ("chat", "HuggingFaceTB/SmolVLM-256M-Instruct"),
    "transcription": ("transcription", "openai/whisper-base"),
    "speech": ("speech", "en_US-ljspeech-medium"),
    "text embedding": ("embedding", "Xenova/all-MiniLM-L6-v2"),
    "image embedding": ("embedding", "facebook/dinov2-small"),
}


class Job(Spec):
    service: Service
    model: str
    folder: Path
    context_window: int
    options: LocalOptions

    @property
    def threads(self) -> int:
        """Use half the cores by default. Threads sync at every layer, so one on a shared core slows them all."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return self.options.threads or max(1, min(cores // 2, _MAX_DEFAULT_THREADS))


def suited_to(work: Work, spec: ModelSpec, *, was_named: bool) -> ModelSpec:
    """Swap an embedded chat model for the default model for `work`. `was_named` is whether the task chose the entry."""
    if work == "chat" or spec.provider != "local" or (was_named and spec.model != EMBEDDED_MODEL):
        return spec
    if work == "vision" and (spec.local.projector or "smolvlm" in spec.model.lower()):
        return spec
    options = spec.local.model_copy(update={"speculative": None, "draft": None})  # Both suit only the old model.
    return spec.model_copy(update={"model": DEFAULTS[work][1], "local": options})
