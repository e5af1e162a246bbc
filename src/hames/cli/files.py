"""Reads the files that go into a run, and saves the files in its output."""

import mimetypes
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from hames.errors import UsageError
from hames.journal.values import File, Json, JsonObject, is_file
from hames.runs.interface import Runs

MAX_INPUT_BYTES = 100 * 2**20
MAX_NAME_BYTES = 200


def read_file(path: Path) -> File:
    try:
        with path.open("rb") as stream:
            data = stream.read(MAX_INPUT_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}", code="bad_params") from None
    if len(data) > MAX_INPUT_BYTES:
        raise UsageError(f"{path} is larger than the limit of {MAX_INPUT_BYTES:,} bytes", code="bad_params")
    return File(data, path.name, mimetypes.guess_type(path.name)[0] or "application/octet-stream")


def make_folder(folder: Path | None) -> None:
    """Call this before the run starts, so that a bad --out fails before any work is done."""
    try:
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make the folder {folder}: {error.strerror}") from None


def files_in(value: Json) -> Iterator[JsonObject]:
    if is_file(value):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from files_in(item)


async def save_files(runs: Runs, output: Json, folder: Path) -> list[Path]:
    """Save the output's files. Their names are untrusted, so none may leave `folder` or replace a different file."""
    saved = []
    for file in files_in(output):
        data = await runs.download(file)
        path = next(path for path in _candidate_paths(folder, str(file["name"])) if _is_free_for(path, data))
        path.write_bytes(data)
        saved.append(path)
    return list(dict.fromkeys(saved))


def _candidate_paths(folder: Path, name: str) -> Iterator[Path]:
    plain = re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", "_", re.split(r"[/\\]", name)[-1]).lstrip(".")
    first = PurePosixPath(plain.encode()[-MAX_NAME_BYTES:].decode(errors="ignore") or "file")
    yield folder / first
    for number in range(2, 2**62):
        yield folder / f"{first.stem}-{number}{first.suffix}"


def _is_free_for(path: Path, data: bytes) -> bool:
    return not path.is_symlink() and (not path.exists() or (path.is_file() and path.read_bytes() == data))
