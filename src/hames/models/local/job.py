"""What a model's process is asked to do."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

from hames.definitions.base import Spec
from hames.definitions.local import LocalOptions

Report: TypeAlias = Callable[[str], None]


class Job(Spec):
    model: str
    folder: Path
    context_window: int
    options: LocalOptions
