"""Where archived objects are kept."""

import asyncio
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

from hames.errors import ArchiveError
from hames.extras import needs_extra

if TYPE_CHECKING:
    from hames.definitions.settings import ArchiveSettings

T = TypeVar("T")


class Bucket(Protocol):
    async def put(self, key: str, data: bytes) -> None:
        """Store the object atomically. It is durable once this returns."""

    async def get(self, key: str) -> bytes: ...

    async def delete_under(self, prefix: str) -> None: ...


def open_bucket(settings: "ArchiveSettings", folder: Path) -> Bucket:
    assert settings.url
    if not settings.is_s3:
        return FolderBucket(folder / settings.url)
    with needs_extra("s3", "An archive on S3"):
        from hames.store.archive.s3 import S3Bucket
    return S3Bucket(settings)


class FolderBucket:
    def __init__(self, root: Path) -> None:
        self._root = root.resolve()

    async def put(self, key: str, data: bytes) -> None:
        await self._in_thread(lambda: self._write(self._root / key, data))

    async def get(self, key: str) -> bytes:
        return await self._in_thread((self._root / key).read_bytes)

    async def delete_under(self, prefix: str) -> None:
        await self._in_thread(lambda: self._remove(self._root / prefix))

    def _write(self, path: Path, data: bytes) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(descriptor)
            Path(partial).replace(path)
        finally:  # Otherwise each retry on a full disk would leave another partial file.
            Path(partial).unlink(missing_ok=True)
        for folder in path.parents:
            if folder.is_relative_to(self._root.parent):
                sync_folder(folder)

    def _remove(self, folder: Path) -> None:
        if folder.exists():
            shutil.rmtree(folder)
            sync_folder(folder.parent)

    async def _in_thread(self, action: Callable[[], T]) -> T:
        try:
            return await asyncio.to_thread(action)
        except OSError as error:
            raise ArchiveError(f"the archive in {self._root} failed: {error}") from error


def sync_folder(folder: Path) -> None:
    """Flush a folder. A new file's name is durable only once its folder is on disk."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
