"""Optional dependencies are imported on first use. If one is missing, the error says how to install it."""

from collections.abc import Iterator
from contextlib import contextmanager

from hames.errors import UsageError


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Wrap the import of something that only `extra` installs."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{purpose} needs the package {error.name}. Install the '{extra}' extra: "
            f'pip install ".[{extra}]" in the Hames checkout, or add [{extra}] to the wheel or URL that you installed',
            code="missing_extra",
        ) from error
