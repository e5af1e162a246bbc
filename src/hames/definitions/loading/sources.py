"""Reads a project's files from disk or from a run's snapshot, and defines the fields that name another file."""

import posixpath
import shlex
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from pydantic import BeforeValidator, PlainValidator, ValidationInfo

from hames.definitions.loading.documents import Document, parse_document, value_at
from hames.definitions.loading.environment import Environment
from hames.definitions.templates.render import checked
from hames.errors import DefinitionError, Problem

MAX_FILE_BYTES = 4 * 2**20
MAX_DOCUMENT_BYTES = 20 * 2**20


class Sources:
    """Paths are relative to the project. With a `snapshot`, the disk is not read."""

    def __init__(self, folder: Path, snapshot: Mapping[str, str] | None = None) -> None:
        self.texts = dict(snapshot or {})
        self.attached: set[str] = set()  # The files that definitions refer to.
        self._folder = folder if snapshot is None else None
        self._documents: dict[str, Document] = {}

    def read(self, path: str, max_bytes: int = MAX_FILE_BYTES) -> str:
        if path not in self.texts:
            if self._folder is None:
                raise DefinitionError([Problem(path, "", "the run's stored definitions do not hold this file")])
            self.texts[path] = _read_text(self._folder, path, max_bytes)
        return self.texts[path]

    def paths_under(self, folder: str) -> list[str]:
        """The files inside a folder, at any depth, except hidden ones. A snapshot has only those that were read."""
        if self._folder is None:
            return sorted(path for path in self.texts if path.startswith(f"{folder}/"))
        root = self._folder / folder
        inside = (path.relative_to(root) for path in root.rglob("*") if path.is_file())
        return sorted(f"{folder}/{path.as_posix()}" for path in inside if not any(p[0] == "." for p in path.parts))

    def parse(self, path: str, max_bytes: int = MAX_FILE_BYTES) -> Document:
        if path not in self._documents:
            self._documents[path] = parse_document(path, self.read(path, max_bytes))
        return self._documents[path]


@dataclass(frozen=True, slots=True)
class Origin:
    """The context of `model_validate`: the file that a definition comes from."""

    path: str
    sources: Sources

    @property
    def folder(self) -> str:
        """The file's folder, relative to the project."""
        return posixpath.dirname(self.path) or "."

    def resolve(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self.folder, path))


def read_environment(folder: Path, *, for_replay: bool = False) -> Environment:
    # A directory named .env is a Python virtual environment, so it is ignored.
    dotenv = _read_text(folder, ".env", MAX_FILE_BYTES) if (folder / ".env").is_file() else ""
    return Environment(dotenv, for_replay=for_replay)


def _read_text(folder: Path, path: str, max_bytes: int) -> str:
    try:
        if not (folder / path).is_file():
            reason = "there is no such file"
        elif (size := (folder / path).stat().st_size) > max_bytes:
            reason = f"the file is too large: {size:,} bytes, and the limit is {max_bytes:,}"
        else:
            return (folder / path).read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        reason = f"byte {error.start} is not UTF-8; save the file as UTF-8"
    except OSError as error:
        reason = f"cannot read it: {error.strerror}"
    raise DefinitionError([Problem(path, "", reason)])


def _locate(path: Any, info: ValidationInfo) -> tuple[Sources, str]:
    if not isinstance(info.context, Origin):
        raise ValueError("only a file of the project can name another file")
    if not isinstance(path, str):
        raise ValueError("must be the path of a file")
    sources, path = info.context.sources, info.context.resolve(path)
    sources.attached.add(path)
    return sources, path


def _read_template(path: Any, info: ValidationInfo) -> Any:
    sources, path = _locate(path, info)
    try:
        return checked(sources.read(path))
    except DefinitionError as error:
        raise ValueError(error.message) from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _read_document(path: Any, info: ValidationInfo) -> Document:
    sources, path = _locate(path, info)
    try:
        return sources.parse(path, MAX_DOCUMENT_BYTES)
    except DefinitionError as error:
        raise ValueError(error.message) from None


# Users write a path, and the field holds that file's content. `${NAME}` is not expanded in the content.
FileTemplate: TypeAlias = Annotated[str, BeforeValidator(_read_template)]
FileDocument: TypeAlias = Annotated[Document, PlainValidator(_read_document, json_schema_input_type=str)]


def command_scripts(folder: Path, definitions: Iterable[str]) -> set[Path]:
    """The paths that the commands in these tool files mention. Errors are ignored, since loading reports them."""
    sources, named = Sources(folder), set()
    for path in definitions:
        with suppress(DefinitionError, ValueError):
            if path.startswith("tools/") and ".py" in sources.read(path):
                named |= {folder / Origin(path, sources).resolve(word) for word in _words(sources.parse(path).content)}
    return named


def _words(content: object) -> list[str]:
    commands = [value_at(content, (key,)) for key in ("command", "mcp")]
    lists = [shlex.split(command) if isinstance(command, str) else command for command in commands]
    return [word for words in lists if isinstance(words, list) for word in words if isinstance(word, str)]
