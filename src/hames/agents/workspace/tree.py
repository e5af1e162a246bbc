"""A workspace's files at one moment, and the rules for their paths. This module does no I/O."""

import mimetypes
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NotRequired, TypedDict

from hames.errors import ToolError
from hames.journal.secrets import shorten
from hames.journal.values import JsonObject

MOUNT = "/workspace"  # Where a shell command finds the files.
MAX_PATH_BYTES = 1024
MAX_NAME_BYTES = 255
_UNUSABLE = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")


class Entry(TypedDict):
    """This is a stored format."""

    path: str
    content: JsonObject | None  # A file value, or None for a folder that is empty.
    executable: NotRequired[bool]


@dataclass(slots=True)
class Tree:
    entries: dict[str, Entry] = field(default_factory=dict)
    upload: int = 0  # The number of the last upload to the thread that it has taken in.

    @property
    def files(self) -> dict[str, JsonObject]:
        """Each file's value, in the order of their paths."""
        return {path: content for path in sorted(self.entries) if (content := self.entries[path]["content"])}

    @property
    def size(self) -> int:
        return sum(entry["content"]["size"] for entry in self.entries.values() if entry["content"])

    def apply(self, change: JsonObject) -> None:
        for path in change["removed"]:
            self.entries.pop(path, None)
        self.entries |= {entry["path"]: entry for entry in change["set"]}
        self.upload = change["upload"]

    def change_from(self, earlier: "Tree") -> JsonObject:
        return {
            "set": [entry for path, entry in self.entries.items() if earlier.entries.get(path) != entry],
            "removed": [path for path in earlier.entries if path not in self.entries],
            "upload": self.upload,
        }

    def copy(self) -> "Tree":
        return Tree(dict(self.entries), self.upload)

    def in_the_way_of(self, path: str) -> list[str]:
        """The entries that a file at `path` cannot exist beside: a file above it, or a folder of that name."""
        above = [folder for folder in folders_of(path) if folder in self.entries and self.entries[folder]["content"]]
        same = [path] if path in self.entries and not self.entries[path]["content"] else []
        return [*above, *same, *(other for other in self.entries if other.startswith(f"{path}/"))]

    def require_room_for(self, path: str) -> None:
        if in_the_way := self.in_the_way_of(path):
            cause = f"{in_the_way[0]} is a file" if len(in_the_way[0]) < len(path) else "it is a folder"
            raise ToolError(f"{path} cannot be written, because {cause}", code="bad_path")

    def replace(self, path: str, content: JsonObject | None) -> None:
        """Put a user's file in, or with None take it out. Whatever is in its way gives way."""
        for other in self.in_the_way_of(path) if content else [path]:
            self.entries.pop(other, None)
        if content:
            self.entries[path] = {"path": path, "content": content}


def checked_path(given: str, *, may_be_root: bool = False) -> str:
    """The plain form of a path inside the workspace. The root's is empty."""
    path = posixpath.normpath(given.removeprefix(f"{MOUNT}/") if given != MOUNT else "")
    if _UNUSABLE.search(path):
        reason = "it holds a control character, or is not valid Unicode"
    elif path.startswith("/") or path.split("/")[0] == "..":
        reason = "it is outside the workspace. Give a relative path, such as notes/plan.md"
    elif len(path.encode()) > MAX_PATH_BYTES or any(len(name.encode()) > MAX_NAME_BYTES for name in path.split("/")):
        reason = f"a path may have {MAX_PATH_BYTES:,} bytes, and each name in it {MAX_NAME_BYTES}"
    elif path == "." and not may_be_root:
        reason = "it names no file"
    else:
        return "" if path == "." else path
    raise ToolError(f"the path {shorten(given, 200)!r} cannot be used: {reason}", code="bad_path")


def folders_of(path: str) -> Iterator[str]:
    while path := posixpath.dirname(path):
        yield path


def content_type_of(path: str) -> str:
    return mimetypes.guess_type(f"/{path}")[0] or "application/octet-stream"


def file_value(path: str, digest: str, size: int) -> JsonObject:
    return {"file": digest, "name": posixpath.basename(path), "content_type": content_type_of(path), "size": size}
