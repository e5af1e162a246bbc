"""Packing a run into a bundle, and reading archived runs back through a cache of bundles.

A bundle is a stored format: a zip file with `run.json`, `events.jsonl`, and `blobs/DIGEST` for each blob of the run.
"""

import dataclasses
import functools
import io
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence

from hames.errors import ArchiveError
from hames.journal.events import Event
from hames.journal.values import decode, encode
from hames.store.archive.buckets import Bucket
from hames.store.drivers.database import Database
from hames.store.records import RunRecord

CACHE_BYTES = 64 * 2**20
MAX_HOLDERS_TRIED = 10
_DAMAGE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, ValueError, OverflowError)


def prefix_of(uid: str) -> str:
    # The uid's end is random, and spreads runs over 256 folders.
    return f"runs/{uid[-2:]}/{uid}/"


def key_of(uid: str, event_count: int) -> str:
    """A retried run gets a second object, so that a slow archiver can never overwrite a newer one."""
    return f"{prefix_of(uid)}{event_count}.zip"


def pack(
    run: RunRecord, events: Sequence[Event], blobs: Mapping[str, bytes], more: Mapping[str, bytes] | None = None
) -> bytes:
    record = dataclasses.asdict(run) | {"summary": run.summary and decode(run.summary)}
    lines = (encode({name: getattr(event, name) for name in Event.__slots__}) + b"\n" for event in events)
    files = {"run.json": encode(record), "events.jsonl": b"".join(lines), **(more or {})}
    files |= {f"blobs/{digest}": blobs[digest] for digest in sorted(blobs)}
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as bundle:
        for name, data in files.items():  # Entries have no date, so that two archivers produce the same bytes.
            bundle.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


class Bundle:
    def __init__(self, key: str, packed: bytes) -> None:
        self.size = len(packed)
        self._key = key
        try:
            self._zip = zipfile.ZipFile(io.BytesIO(packed))
        except _DAMAGE_ERRORS as error:
            raise self._damaged(error) from error
        self.unpacked_size = sum(entry.file_size for entry in self._zip.infolist())
        self.digests = {name.removeprefix("blobs/") for name in self._zip.namelist() if name.startswith("blobs/")}

    def events(self) -> list[Event]:
        return [Event(**decode(line)) for line in self.read("events.jsonl").splitlines()]

    def blob(self, digest: str) -> bytes:
        return self.read(f"blobs/{digest}")

    def read(self, name: str) -> bytes:
        """Unpack at most the entry's stated size. zipfile limits its output only on request, and only for deflate."""
        try:
            entry = self._zip.getinfo(name)
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(f"{name} has an unknown compression")
            with self._zip.open(entry) as file:
                return file.read(entry.file_size + 1)  # Reading to the end verifies the checksum.
        except _DAMAGE_ERRORS as error:
            raise self._damaged(error) from error

    def _damaged(self, error: Exception) -> ArchiveError:
        return ArchiveError(f"the archived object {self._key} is damaged: {error}", code="archive_damaged")


class Archive:
    def __init__(self, database: Database) -> None:
        self.open_bucket: Callable[[], Bucket] | None = None  # It is None if the project has no archive.
        self._database = database
        self._cache: OrderedDict[str, Bundle] = OrderedDict()
        self._cached_bytes = 0

    @functools.cached_property
    def bucket(self) -> Bucket:
        if self.open_bucket is None:
            raise ArchiveError("this needs the archive, and hames.toml has no url under [archive]", code="no_archive")
        return self.open_bucket()

    async def events(self, uid: str, start_seq: int, end_seq: int) -> list[Event]:
        """The archived events of a run in this range of sequence numbers."""
        rows = await self._database.read(
            "SELECT archived_seq FROM runs WHERE uid = $1 AND archived_seq > $2", uid, start_seq
        )
        return (await self._bundle(uid, rows[0][0])).events()[start_seq:end_seq] if rows else []

    async def blobs(self, tenant: str, digests: set[str]) -> dict[str, bytes]:
        """Read blobs whose contents have left the store, from the bundles of the runs that hold them."""
        found: dict[str, bytes] = {}
        for digest in digests:
            if digest not in found:
                bundle = await self._bundle_with(tenant, digest)
                found |= {each: bundle.blob(each) for each in digests & bundle.digests}
        return found

    async def _bundle_with(self, tenant: str, digest: str) -> Bundle:
        holders = await self._database.read(
            "SELECT uid, archived_seq FROM blob_holders JOIN runs ON uid = holder "
            "WHERE blob_holders.tenant = $1 AND digest = $2 AND archived_seq > 0 ORDER BY holder LIMIT $3",
            *(tenant, digest, MAX_HOLDERS_TRIED),
        )
        for uid, archived_seq in holders:
            if digest in (bundle := await self._bundle(uid, archived_seq)).digests:
                return bundle
        raise ArchiveError(f"no archived run has the file {digest}", code="archive_damaged")

    async def _bundle(self, uid: str, event_count: int) -> Bundle:
        key = key_of(uid, event_count)
        if key not in self._cache:
            fetched = Bundle(key, await self.bucket.get(key))
            if self._cache.setdefault(key, fetched) is fetched:  # Another reader may have cached it in the meantime.
                self._cached_bytes += fetched.size
        self._cache.move_to_end(key)
        while self._cached_bytes > CACHE_BYTES and len(self._cache) > 1:
            self._cached_bytes -= self._cache.popitem(last=False)[1].size
        return self._cache[key]
