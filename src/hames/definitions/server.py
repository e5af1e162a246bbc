"""The `[server]` table of hames.toml."""

from pydantic import Field

from hames.definitions.base import Duration, Spec

MEBIBYTE = 2**20


class ServerSettings(Spec):
    host: str = "127.0.0.1"
    port: int = Field(8700, ge=0, le=65535, description="0 picks a free port")
    workers: int = Field(1, ge=1, description="Processes, each serving HTTP and advancing runs")
    max_runs: int = Field(2000, ge=1, description="Runs that one process advances at once")
    max_runs_per_tenant: int = Field(1000, ge=1, description="Runs of one tenant that one process advances at once")
    max_queued_per_tenant: int = Field(10_000, ge=1, description="Past this many queued runs, a start gets 429")
    max_streams_per_tenant: int = Field(1000, ge=1, description="Open streams and waiting requests in one process")
    max_body_bytes: int = Field(4 * MEBIBYTE, ge=1)
    max_upload_bytes: int = Field(50 * MEBIBYTE, ge=1)
    max_sync_bytes: int = Field(256 * MEBIBYTE, ge=1, description="For one synced run with its files, unpacked")
    shutdown_grace: Duration = Field(25.0, description="How long steps in flight may take to finish after SIGTERM")
