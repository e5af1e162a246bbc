"""Adds cases to the datasets in a project's `evals` folder. Every function here blocks on the disk."""

import json
import os
import re
from pathlib import Path

from pydantic import ValidationError

from hames.definitions.keywords import explain_invalid
from hames.errors import Conflict, UsageError
from hames.evals.datasets import Case
from hames.evals.recording import read_text
from hames.extras import needs_extra
from hames.journal.values import JsonObject, encode

FOLDER = "evals"
SUFFIX = ".jsonl"
LOCK_WAIT_S = 10
_NAME = re.compile(r"\w[\w .-]{0,79}")


def dataset_names(project: Path) -> list[str]:
    return sorted(path.stem for path in (project / FOLDER).glob(f"*{SUFFIX}") if _NAME.fullmatch(path.stem))


def dataset_file(name: str) -> str:
    """The dataset's path inside the project."""
    if not _NAME.fullmatch(stem := name.removesuffix(SUFFIX)):
        message = "a dataset's name has up to 80 letters, digits, spaces, dots and hyphens, and is not a path"
        raise UsageError(message, code="bad_dataset")
    return f"{FOLDER}/{stem}{SUFFIX}"


def add_case(project: Path, file: str, case: JsonObject) -> bool:
    """Return False if the dataset already has this very case. Another case with the same id is a conflict."""
    with needs_extra("server", "Saving a case"):
        from filelock import FileLock

    try:
        Case.model_validate(case)
    except ValidationError as error:
        raise UsageError(f"the case cannot be saved: {explain_invalid(error)}", code="bad_case") from None
    path = project / file
    try:
        path.parent.mkdir(exist_ok=True)
        # A server may have several processes, and one repeated id would make the whole dataset unusable.
        with FileLock(project / ".hames" / "evals.lock", timeout=LOCK_WAIT_S):
            text = read_text(path) if path.exists() else ""
            if (known := _cases_by_id(text, file).get(case["id"])) is not None:
                if known != case:
                    raise Conflict(f"{file} already has another case with the id {case['id']!r}")
                return False
            _append(path, (b"\n" if text and not text.endswith("\n") else b"") + encode(case) + b"\n")
    except OSError as error:
        raise Conflict(f"the server cannot write {file}: {error.strerror or 'it is locked'}") from None
    return True


def _cases_by_id(text: str, file: str) -> dict[str, JsonObject]:
    """A case with no id has its line's number."""
    cases = {}
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                case = json.loads(line)
                cases[str(case.get("id", number))] = case
            except (ValueError, AttributeError):
                message = f"line {number} of {file} is not a JSON object, so nothing was added"
                raise UsageError(message, code="bad_dataset") from None
    return cases


def _append(path: Path, data: bytes) -> None:
    with path.open("ab") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
