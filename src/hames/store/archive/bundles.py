"""A run as one zip file: `run.json`, `events.jsonl`, and `blobs/DIGEST` for each blob it holds. A stored format."""

import dataclasses
import io
import zipfile
import zlib
from collections.abc import Mapping, Sequence

from hames.journal.events import Event
from hames.journal.values import decode, encode
from hames.store.archive.buckets import ArchiveError
from hames.store.records import RunRecord

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, ValueError, OverflowError)


def prefix_of(uid: str) -> str:
    # The uid's end is random, and spreads runs over 256 folders.
    return f"runs/{uid[-2:]}/{uid}/"


def key_of(uid: str, event_count: int) -> str:
    """A retried run gets a second object, so that a slow archiver can never overwrite a newer one."""
    return f"{prefix_of(uid)}{event_count}.zip"


def pack(
    run: RunRecord, events: Sequence[Event], blobs: Mapping[str, bytes], more: Mapping[str, bytes] | None = None
) -> bytes:
    about = dataclasses.asdict(run) | {"summary": run.summary and decode(run.summary)}
    lines = (encode({name: getattr(event, name) for name in Event.__slots__}) + b"\n" for event in events)
    files = {"run.json": encode(about), "events.jsonl": b"".join(lines), **(more or {})}
    files |= {f"blobs/{digest}": blobs[digest] for digest in sorted(blobs)}
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as bundle:
        for name, data in files.items():  # undated, so that two archivers make the same bytes
            bundle.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


class Bundle:
    def __init__(self, key: str, packed: bytes) -> None:
        self.size = len(packed)
        self._key = key
        try:
            self._zip = zipfile.ZipFile(io.BytesIO(packed))
        except _DAMAGE as error:
            raise self._damaged(error) from error
        self.unpacked_size = sum(entry.file_size for entry in self._zip.infolist())
        self.digests = {name.removeprefix("blobs/") for name in self._zip.namelist() if name.startswith("blobs/")}

    def events(self) -> list[Event]:
        return [Event(**decode(line)) for line in self.read("events.jsonl").splitlines()]

    def blob(self, digest: str) -> bytes:
        return self.read(f"blobs/{digest}")

    def read(self, name: str) -> bytes:
        """Unpacks no more than the entry's stated size. zipfile keeps to that only if asked, and only for deflate."""
        try:
            entry = self._zip.getinfo(name)
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(f"{name} has an unknown compression")
            with self._zip.open(entry) as file:
                return file.read(entry.file_size + 1)  # the end is where its checksum is checked
        except _DAMAGE as error:
            raise self._damaged(error) from error

    def _damaged(self, error: Exception) -> ArchiveError:
        return ArchiveError(f"the archived object {self._key} is damaged: {error}", code="archive_damaged")
