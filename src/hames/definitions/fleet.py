"""The [temporal] and [archive] sections of hames.toml."""

from fnmatch import fnmatchcase
from typing import Annotated, Self

from pydantic import Field, model_validator

from hames.definitions.base import Duration, Spec

DEFAULT_POOL = "default"
Pool = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]


class TemporalSettings(Spec):
    address: str = Field(min_length=1, description="The Temporal server, as host:port")
    namespace: str = "default"
    task_queue: str = Field("hames", min_length=1, description="Starts every queue's and workflow's name")
    api_key: str | None = Field(None, repr=False)
    tls: bool | None = Field(None, description="By default, on if there is an API key or a certificate")
    tls_ca: str | None = Field(None, description="A PEM file with the authority that signed the server's certificate")
    tls_cert: str | None = Field(None, description="A PEM file with the client's certificate")
    tls_key: str | None = Field(None, description="A PEM file with the client's private key")
    tls_server_name: str | None = None
    pools: dict[Pool, list[str]] = Field({}, description="For each pool, the names or globs of what runs there")
    pool: Pool = Field(DEFAULT_POOL, description="The pool that this process works in")

    def pool_of(self, name: str) -> str:
        """The first pool that lists this workflow, agent or tool."""
        listing = (pool for pool, globs in self.pools.items() if any(fnmatchcase(name, glob) for glob in globs))
        return next(listing, DEFAULT_POOL)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.tls_cert) != bool(self.tls_key):
            raise ValueError("tls_cert and tls_key go together")
        if self.tls is False and (self.tls_ca or self.tls_cert or self.tls_server_name):
            raise ValueError("tls is false, but other tls_ keys are set")
        if self.pool not in (DEFAULT_POOL, *self.pools):
            raise ValueError(f"pool {self.pool!r} is not one of: {', '.join([DEFAULT_POOL, *self.pools])}")
        return self


class ArchiveSettings(Spec):
    url: str | None = Field(None, min_length=1, description="s3://bucket/prefix, or a folder")
    after: Duration = Field(24 * 3600, description="How long an ended run stays in the store")
    retention: Duration | None = Field(None, description="How long an ended run is kept at all; by default for good")
    interval: Duration = Field(600, gt=0, description="How often a worker archives in the background")
    endpoint: str | None = Field(None, description="For an S3 service other than Amazon's")
    region: str = "us-east-1"
    access_key_id: str | None = None
    secret_access_key: str | None = Field(None, repr=False)
    session_token: str | None = Field(None, repr=False)
    instance_credentials: bool = Field(False, description="Use the machine's own role in place of keys")

    @property
    def is_s3(self) -> bool:
        return self.url is not None and self.url.startswith("s3://")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.url and "://" in self.url and not self.is_s3:
            raise ValueError("url must be s3://bucket/prefix, or a folder's path")
        if self.is_s3 and not (self.instance_credentials or (self.access_key_id and self.secret_access_key)):
            raise ValueError("an S3 archive needs access_key_id and secret_access_key, or instance_credentials = true")
        return self
