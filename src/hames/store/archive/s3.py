"""A bucket on S3, or on a service that speaks its protocol."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from obstore.exceptions import BaseError
from obstore.store import S3Store

from hames.definitions.settings import ArchiveSettings
from hames.errors import ArchiveError

RETRIES = 4


class S3Bucket:
    def __init__(self, settings: ArchiveSettings) -> None:
        assert settings.url
        self._url = settings.url
        bucket, _, prefix = settings.url.removeprefix("s3://").partition("/")
        # With no keys, obstore asks the instance's metadata service. The settings require an explicit opt-in for that.
        given = ("endpoint", "region", "access_key_id", "secret_access_key", "session_token")
        config: Any = {name: value for name in given if (value := getattr(settings, name))}
        with self._as_archive_errors():
            self._store = S3Store(
                bucket,
                prefix=prefix.strip("/") or None,
                config=config,
                client_options={"allow_http": (settings.endpoint or "").startswith("http://"), "timeout": "120s"},
                retry_config={"max_retries": RETRIES, "retry_timeout": timedelta(seconds=60)},
            )

    async def put(self, key: str, data: bytes) -> None:
        with self._as_archive_errors():  # An interrupted multipart upload would leave parts that no listing shows.
            await self._store.put_async(key, data, use_multipart=False)

    async def get(self, key: str) -> bytes:
        with self._as_archive_errors():
            return bytes(await (await self._store.get_async(key)).bytes_async())

    async def delete_under(self, prefix: str) -> None:
        with self._as_archive_errors():
            async for found in self._store.list(prefix):
                await self._store.delete_async([each["path"] for each in found])

    @contextmanager
    def _as_archive_errors(self) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError) as error:
            reason = str(error).partition("\n\nDebug source")[0]
            raise ArchiveError(f"the archive {self._url} failed: {reason}") from error
