"""The model cache on disk. One process at a time writes a model, and a file gets its name only when it is complete."""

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
    """Lock `folder` for writing. The operating system releases the lock if the process is killed."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock")
        try:
            held = lock.acquire(blocking=False)
        except Timeout:
            report(f"Waiting for another process that is preparing {model}")
            held = lock.acquire()
        with held:
            yield
    except OSError as error:
        message = f"could not prepare {model} in {folder}: {error}. Set HAMES_CACHE to use another folder"
        raise ModelError(message, code="model_unavailable") from error


def publish(partial: Path, whole: Path) -> None:
    """Rename a finished file or folder. It is synced first, so that a power cut cannot publish half of it."""
    for path in partial.iterdir() if partial.is_dir() else [partial]:
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    partial.replace(whole)


def check_room(folder: Path, needed_bytes: int) -> None:
    if (free_bytes := shutil.disk_usage(folder).free) < needed_bytes:
        raise OSError(f"{decimal(needed_bytes)} are needed and {decimal(free_bytes)} are free")


class DownloadProgress:
    """Reports progress once for every 10% of a download or conversion."""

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
