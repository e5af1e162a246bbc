"""Reading through to the archive. The store is always asked first, so the cache never shows an erased run."""

import functools
from collections import OrderedDict
from collections.abc import Callable

from hames.journal.events import Event
from hames.store.archive.buckets import ArchiveError, Bucket
from hames.store.archive.bundles import Bundle, key_of
from hames.store.database import Database

CACHE_BYTES = 64 * 2**20
MAX_HOLDERS_TRIED = 10


class Archive:
    def __init__(self, database: Database) -> None:
        self.open_bucket: Callable[[], Bucket] | None = None  # None: the project has no archive
        self._database = database
        self._cache: OrderedDict[str, Bundle] = OrderedDict()
        self._cached_bytes = 0

    @functools.cached_property
    def bucket(self) -> Bucket:
        if self.open_bucket is None:
            raise ArchiveError("this needs the archive, and hames.toml has no url under [archive]", code="no_archive")
        return self.open_bucket()

    async def events(self, uid: str, start_seq: int, end_seq: int) -> list[Event]:
        """Those of these events that were archived."""
        rows = await self._database.read(
            "SELECT archived_seq FROM runs WHERE uid = $1 AND archived_seq > $2", uid, start_seq
        )
        return (await self._bundle(uid, rows[0][0])).events()[start_seq:end_seq] if rows else []

    async def blobs(self, tenant: str, digests: set[str]) -> dict[str, bytes]:
        """Blobs that have left the store, from the bundles of runs that hold them."""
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
            if self._cache.setdefault(key, fetched) is fetched:  # another reader may have been quicker
                self._cached_bytes += fetched.size
        self._cache.move_to_end(key)
        while self._cached_bytes > CACHE_BYTES and len(self._cache) > 1:
            self._cached_bytes -= self._cache.popitem(last=False)[1].size
        return self._cache[key]
