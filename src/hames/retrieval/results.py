"""What indexing, searching and remembering give to their callers."""

from typing_extensions import TypedDict


class Found(TypedDict):
    id: str  # How an answer cites it, such as "leave.md#2".
    knowledge: str  # The name of its base.
    source: str  # The file's path inside the folder.
    page: int | None
    heading: str | None
    text: str


class Unread(TypedDict):
    source: str
    reason: str


class IndexReport(TypedDict):
    files: int  # The documents in the folder.
    checked: int  # Those of them that have been compared with the index so far.
    indexed: int  # Those that were new or had changed.
    removed: int
    passages: int
    to_embed: int  # Passages that only keywords find so far.
    unreadable: list[Unread]
    skipped: list[str]  # Files of other kinds.
    done: bool


class Fact(TypedDict):
    id: str
    text: str
    at: str
