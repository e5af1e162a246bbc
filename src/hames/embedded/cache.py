"""Where models are kept. A file appears under its name only when it is whole, and one process makes it at a time."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from rich.filesize import decimal

from hames.embedded.job import Report
from hames.errors import ModelError


def cache_folder() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("HAMES_CACHE") or user_cache / "hames").expanduser() / "models"


@contextmanager
def exclusively(folder: Path, model: str, report: Report) -> Iterator[None]:
    """Be the only one who writes in `folder`. The lock is the system's, so a killed process leaves none behind."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            report(f"Waiting for another process that is preparing {model}")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()
    except OSError as error:
        message = f"could not prepare {model} in {folder}: {error}. Set HAMES_CACHE to use another folder"
        raise ModelError(message, code="model_unavailable") from error


def publish(partial: Path, whole: Path) -> None:
    """Give a finished file or folder its name. It is synced first, or a power cut could leave half of it named."""
    for path in partial.iterdir() if partial.is_dir() else [partial]:
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    partial.replace(whole)


def check_room(folder: Path, needed_bytes: int) -> None:
    if (free_bytes := shutil.disk_usage(folder).free) < needed_bytes:
        raise OSError(f"{decimal(needed_bytes)} are needed and {decimal(free_bytes)} are free")


class DownloadProgress:
    """Reports each tenth of a job once."""

    def __init__(self, label: str, total_bytes: int, report: Report, done_bytes: int = 0) -> None:
        self._label = label
        self._total_bytes = max(total_bytes, 1)
        self._report = report
        self._done_bytes = done_bytes
        self._tenths = 10 * done_bytes // self._total_bytes

    def advance(self, size_bytes: int) -> None:
        self._done_bytes += size_bytes
        if (tenths := min(10, 10 * self._done_bytes // self._total_bytes)) > self._tenths:
            self._tenths = tenths
            self._report(f"  {self._label} {10 * tenths}% of {decimal(self._total_bytes)}")
