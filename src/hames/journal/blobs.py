"""Large event fields are moved into content-addressed blobs, so each is stored once and read only on demand."""

import hashlib
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from hames.journal.chat_form import SUFFIX, chat_form
from hames.journal.secrets import MARKER
from hames.journal.values import File, Json, JsonObject, copy, decode, encode, refuse, to_json

INLINE_BYTES = 2048
REFERENCES = "$blobs"
# Up to this size, hashing or compressing takes a few milliseconds at worst, and stays on the event loop.
LARGE_BYTES = 256 * 1024

# `RunState` reads none of these fields, so it never needs a blob.
_SPILLABLE = ("request", "output", "detail", "data")
_MASKING_FIELDS = (MARKER, "masked")


@dataclass(frozen=True, slots=True)
class Blob:
    digest: str
    data: bytes = field(repr=False)
    content_type: str
    compressed: bytes | None = field(default=None, repr=False, compare=False)  # Set if compressed before the commit.

    @classmethod
    def of(cls, data: bytes, content_type: str = "application/json") -> "Blob":
        return cls(hashlib.sha256(data).hexdigest(), data, content_type)


def file_to_blob(file: File) -> tuple[JsonObject, Blob]:
    """Return the JSON value that stands for a file, and the blob that the value refers to."""
    blob = Blob.of(file.data, file.content_type)
    return {"file": blob.digest, "name": file.name, "content_type": file.content_type, "size": len(file.data)}, blob


class TooLargeToHash(Exception):
    """The files in a value exceed the `max_bytes` given to `to_json_with_files`."""


def to_json_with_files(
    value: object, field: str, files: list[Blob], max_bytes: float = math.inf, *, shares_frozen: bool = False
) -> Json:
    """Like `to_json`, but each `File` or bytes becomes a file value, and its blob is appended to `files`."""

    def keep(part: object, field: str) -> Json:
        nonlocal max_bytes
        if not isinstance(part, File | bytes):
            return refuse(part, field)
        file = part if isinstance(part, File) else File(part)
        if (max_bytes := max_bytes - len(file.data)) < 0:
            raise TooLargeToHash
        described, blob = file_to_blob(file)
        files.append(blob)
        return described

    return to_json(value, field, keep, shares_frozen=shares_frozen)


def spill(data: JsonObject) -> tuple[JsonObject, list[Blob]]:
    """Replace large fields by references."""
    small = dict(data)
    references: JsonObject = dict(data.get(REFERENCES, {}))
    blobs: list[Blob] = []
    for name in _SPILLABLE:
        if name in small and len(body := encode(small[name])) > INLINE_BYTES:
            del small[name]
            blobs.append(Blob.of(body))
            references[name] = blobs[-1].digest
    if references:
        small[REFERENCES] = references
    return small, blobs


def referenced(data: JsonObject) -> Iterator[str]:
    for target in data.get(REFERENCES, {}).values():
        yield from [target] if isinstance(target, str) else (page for page in target if isinstance(page, str))


def restore(data: JsonObject, contents: Mapping[str, bytes]) -> JsonObject:
    """Undo `spill` and `pages.split`, given the contents of every referenced blob."""
    whole = dict(data)
    references = whole.pop(REFERENCES, {})
    whole |= {name: decode(contents[digest]) for name, digest in references.items() if isinstance(digest, str)}
    for name, pages in references.items():
        if isinstance(pages, list):
            holder, _, key = name.removesuffix(SUFFIX).partition(".")
            lists = (decode(contents[page]) if isinstance(page, str) else copy(page) for page in pages)
            items = itertools.chain.from_iterable(lists)
            whole[holder] = whole[holder] | {key: list(map(chat_form, items) if name.endswith(SUFFIX) else items)}
    return whole


def only(data: JsonObject, *names: str) -> JsonObject:
    """Keep only the named fields, so that restoring the result loads no other field's blob."""
    kept = {name: data[name] for name in (*names, *_MASKING_FIELDS) if name in data}
    references = {name: target for name, target in data.get(REFERENCES, {}).items() if name.partition(".")[0] in names}
    return kept | {REFERENCES: references} if references else kept
