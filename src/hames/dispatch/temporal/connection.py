"""How to reach and prove oneself to a Temporal server."""

from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from temporalio.client import Client
from temporalio.service import TLSConfig

from hames.definitions.settings import TemporalSettings
from hames.errors import UsageError


def connector(settings: TemporalSettings, folder: Path) -> Callable[[], Awaitable[Client]]:
    """Reads the certificates now, so that a wrong path stops the process at its start."""
    tls = _tls(settings, folder)
    return partial(Client.connect, settings.address, namespace=settings.namespace, api_key=settings.api_key, tls=tls)


def _tls(settings: TemporalSettings, folder: Path) -> TLSConfig | bool:
    implied = settings.api_key or settings.tls_ca or settings.tls_cert or settings.tls_server_name
    if not (implied if settings.tls is None else settings.tls):
        return False

    def read(key: str, path: str | None) -> bytes | None:
        try:
            return None if path is None else (folder / path).read_bytes()
        except OSError as error:
            raise UsageError(f"hames.toml: temporal.{key}: cannot read {path}: {error.strerror}") from error

    return TLSConfig(
        server_root_ca_cert=read("tls_ca", settings.tls_ca),
        client_cert=read("tls_cert", settings.tls_cert),
        client_private_key=read("tls_key", settings.tls_key),
        domain=settings.tls_server_name,
    )
