"""How a file is refused before any model sees it."""

from hames.errors import StepError
from hames.journal.values import File


def bad_file(file: File, fault: str) -> StepError:
    return StepError(f"{file.name} {fault}", code="bad_file")


def check_size(file: File, max_bytes: int) -> None:
    if not file.data:
        raise bad_file(file, "is empty")
    if len(file.data) > max_bytes:
        raise bad_file(file, f"has {len(file.data):,} bytes; the limit is {max_bytes:,}")
