"""Fetches files from the Hugging Face hub.

The hub client's own download restarts from zero after an interruption, which is too slow for files of gigabytes.
"""

import hashlib
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING

import httpx2
from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]  # Public, but not in __all__.
from rich.filesize import decimal

from hames.embedded.cache import DownloadProgress, cache_folder, check_room, publish
from hames.embedded.job import Report
from hames.errors import ModelError

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_METADATA_TIMEOUT_S = 60
_MIN_REPORTED_BYTES = 100_000
_REFUSALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)


@dataclass(frozen=True, slots=True)
class _Download:
    url: str
    size: int
    etag: str
    target: Path

    @property
    def partial(self) -> Path:
        """The name includes the file's version, so that parts of two versions are never joined."""
        return self.target.with_name(f"{self.target.name}.{hashlib.sha256(self.etag.encode()).hexdigest()[:16]}.part")

    @property
    def done_bytes(self) -> int:
        return self.partial.stat().st_size if self.partial.exists() else 0


def find_cached(repo: str, names: Sequence[str], folder: Path) -> dict[str, Path]:
    """Return the files that are in `folder` or in the hub client's own cache, without using the network."""
    found = {name: folder / name if (folder / name).exists() else try_to_load_from_cache(repo, name) for name in names}
    return {name: Path(path) for name, path in found.items() if isinstance(path, str | Path)}


def fetch(repo: str, names: Sequence[str], folder: Path, report: Report) -> dict[str, Path]:
    """Return the files by name, and download missing ones into `folder`. The caller must hold the folder's lock."""
    cached = find_cached(repo, names, folder)
    downloads = [_plan(repo, name, folder) for name in names if name not in cached]
    total_bytes = sum(download.size for download in downloads)
    done_bytes = sum(download.done_bytes for download in downloads)
    check_room(folder, total_bytes - done_bytes)
    say: Report = report if total_bytes >= _MIN_REPORTED_BYTES else lambda line: None
    resumed = f", of which {decimal(done_bytes)} are here already" if done_bytes else ""
    say(f"Downloading {repo}: {decimal(total_bytes)}{resumed}. This happens once; models are kept in {cache_folder()}")
    progress = DownloadProgress("downloaded", total_bytes, say, done_bytes)
    for download in downloads:
        with _as_model_errors(repo, download.target.name):
            _download(download, progress)
    return {name: cached.get(name, folder / name) for name in names}


def _plan(repo: str, name: str, folder: Path) -> _Download:
    url = hf_hub_url(repo, name)
    with _as_model_errors(repo, name):
        metadata = get_hf_file_metadata(url, timeout=_METADATA_TIMEOUT_S)
    if metadata.size is None or metadata.etag is None:
        raise ModelError(f"{url} did not answer as a model hub does; is a proxy in the way?", code="model_download")
    return _Download(url, metadata.size, metadata.etag, folder / name)


def _download(download: _Download, progress: DownloadProgress) -> None:
    download.target.parent.mkdir(parents=True, exist_ok=True)
    with _CountedFile(download.partial, progress) as file:
        http_get(download.url, file, resume_size=file.tell(), headers=build_hf_headers(), expected_size=download.size)
    if not _is_intact(download):
        download.partial.unlink()
        message = f"{download.url} arrived damaged: its checksum is wrong. The next try downloads it again"
        raise ModelError(message, code="model_download", retryable=True)
    publish(download.partial, download.target)


def _is_intact(download: _Download) -> bool:
    """A large file's ETag is its SHA-256. Small files have other ETags, so only their size is checked."""
    if not re.fullmatch(r"[0-9a-f]{64}", download.etag):
        return True
    with download.partial.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == download.etag


class _CountedFile(io.BufferedWriter):
    def __init__(self, path: Path, progress: DownloadProgress) -> None:
        super().__init__(io.FileIO(path, "a"))
        self._progress = progress

    def write(self, data: "ReadableBuffer", /) -> int:
        written = super().write(data)
        self._progress.advance(written)
        return written


@contextmanager
def _as_model_errors(repo: str, name: str) -> Iterator[None]:
    try:
        yield
    except (httpx2.HTTPError, OfflineModeIsEnabled) as error:
        if isinstance(error, HfHubHTTPError) and error.response.status_code in _REFUSALS:
            raise ModelError(
                f"{repo} is not on this machine, and the hub has no {name} in it (HTTP {error.response.status_code}). "
                "Check the model's name; a gated or private one needs HF_TOKEN",
                code="model_not_found",
            ) from error
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise ModelError(
            f"{repo} is not cached and could not be downloaded: {cause}. What arrived is kept for the next try",
            code="model_download",
            retryable=not isinstance(error, OfflineModeIsEnabled),
        ) from error
