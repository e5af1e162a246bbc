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

VOICE_NAME = re.compile(r"(?P<locale>(?P<language>[a-z]+)_[A-Z]+)-(?P<name>\w+)-(?P<quality>\w+)", re.ASCII)
_MAX_DEFAULT_THREADS = 8


class Job(Spec):
    service: Service
    model: str
    folder: Path
    context_window: int
    options: LocalOptions

    @property
    def threads(self) -> int:
        """Threads wait for each other at every layer, so one that has to share its core slows them all."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return self.options.threads or max(1, min(cores // 2, _MAX_DEFAULT_THREADS))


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
