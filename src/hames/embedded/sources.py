"""Turns what `model` names (a file, a folder, a hub file or a hub repository) into files on this machine."""

import hashlib
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from hames.embedded import hub
from hames.embedded.cache import cache_folder, exclusively, publish
from hames.embedded.job import Report
from hames.errors import ModelError

# Returns files by name. They are fetched together, so that their total size is announced first.
Fetch: TypeAlias = Callable[[Sequence[str]], Mapping[str, Path]]

_SEGMENT = r"\w[\w.+-]*"
_HUB_NAME = re.compile(rf"(?P<repo>{_SEGMENT}/{_SEGMENT})(?P<file>(?:/{_SEGMENT})*)", re.ASCII)


def find_file(model: str, folder: Path, report: Report, companions: Callable[[str], Sequence[str]]) -> Path:
    """Find or download a file that needs no conversion. `companions` lists other hub files that it needs beside it."""
    if (path := folder / Path(model).expanduser()).is_file():
        return path
    named = _HUB_NAME.fullmatch(model)
    if not named or not named["file"]:
        raise _not_found(model, path, "OWNER/REPOSITORY/FILE")
    repo, name = named["repo"], named["file"].removeprefix("/")
    names, downloads = [name, *companions(name)], _home(repo)
    # Check before locking, so that a cache on a read-only disk still works.
    if len(files := hub.find_cached(repo, names, downloads)) < len(names):
        with exclusively(downloads, repo, report):
            files = hub.fetch(repo, names, downloads, report)
    return files[name]


def converted(model: str, folder: Path, form: str, report: Report, convert: Callable[[Fetch, Path], None]) -> Path:
    """Return the folder that `convert` fills from a checkpoint. Each `form` is converted only once."""
    path = folder / Path(model).expanduser()
    named = _HUB_NAME.fullmatch(model)
    if not path.is_dir() and (not named or named["file"]):
        raise _not_found(model, path, "OWNER/REPOSITORY")
    home = _home(f"{path.name}/{_fingerprint(path)}" if path.is_dir() else model)
    whole, partial, downloads = home / form, home / f"{form}.part", home / "checkpoint"

    def fetch(names: Sequence[str]) -> Mapping[str, Path]:
        if path.is_dir():
            return _read_folder(path, names)
        downloads.mkdir(exist_ok=True)
        return hub.fetch(model, names, downloads, report)

    if not whole.exists():
        with exclusively(home, model, report):
            if not whole.exists():
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                convert(fetch, partial)
                publish(partial, whole)
                shutil.rmtree(downloads, ignore_errors=True)
    return whole


def _home(repo: str) -> Path:
    return cache_folder() / repo.replace("/", "--")


def _fingerprint(folder: Path) -> str:
    files = sorted((str(file.resolve()), file.stat().st_mtime_ns) for file in folder.iterdir() if file.is_file())
    return hashlib.sha256(repr(files).encode()).hexdigest()[:16]


def _read_folder(folder: Path, names: Sequence[str]) -> dict[str, Path]:
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise ModelError(f"the model folder {folder} lacks {', '.join(missing)}", code="model_not_found")
    return {name: folder / name for name in names}


def _not_found(model: str, path: Path, hub_form: str) -> ModelError:
    message = f"there is no model at {path}, and {model!r} is not a name on the hub, which would be {hub_form}"
    return ModelError(message, code="model_not_found")
