"""What a model's process is asked to do."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Literal, TypeAlias

from hames.definitions.base import Spec
from hames.definitions.local import LocalOptions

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
