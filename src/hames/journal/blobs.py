"""Large fields leave their event and become content-addressed blobs, so each is stored once and read on demand."""

import hashlib
import itertools
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from hames.journal.secrets import MARKER
from hames.journal.values import File, Json, JsonObject, decode, encode, refuse, to_json

INLINE_BYTES = 2048
REFERENCES = "$blobs"
# Up to this size, hashing or compressing takes a few milliseconds at worst, and stays on the event loop.
LARGE_BYTES = 256 * 1024
PAGE_BYTES = 64 * 1024
PAGE_LEVELS = 4

# The fold reads none of these, so it never needs a blob.
_SPILLABLE = ("request", "output", "detail", "data")
_ABOUT_MASKING = (MARKER, "masked")


@dataclass(frozen=True, slots=True)
class Blob:
    digest: str
    data: bytes = field(repr=False)
    content_type: str
    compressed: bytes | None = field(default=None, repr=False, compare=False)  # if that was done ahead of its commit

    @classmethod
    def of(cls, data: bytes, content_type: str = "application/json") -> "Blob":
        return cls(hashlib.sha256(data).hexdigest(), data, content_type)


def file_to_blob(file: File) -> tuple[JsonObject, Blob]:
    """A file's value, and the blob that it names."""
    blob = Blob.of(file.data, file.content_type)
    return {"file": blob.digest, "name": file.name, "content_type": file.content_type, "size": len(file.data)}, blob


class TooLargeToHash(Exception):
    """The files of a value are over the `max_bytes` of `to_json_with_files`."""


def to_json_with_files(value: object, field: str, files: list[Blob], max_bytes: float = math.inf) -> Json:
    """As `to_json`, with each `File` or bytes turned into a file's value and added to `files`."""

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

    return to_json(value, field, keep)


def spill(data: JsonObject, itemized: Sequence[str] = ()) -> tuple[JsonObject, list[Blob]]:
    """Replace large fields by references.

    `itemized` names lists in the request or the detail that mostly repeat from step to step, such as a conversation's
    messages. They are stored in pages, which the steps share.
    """
    small = dict(data)
    references: JsonObject = dict(data.get(REFERENCES, {}))
    blobs: list[Blob] = []
    for name, holder in itertools.product(itemized, ("request", "detail")):
        if small.get(holder, {}).get(name):
            small[holder] = dict(small[holder])
            pages = [Blob.of(b"[%b]" % page) for page in _paginate(small[holder].pop(name))]
            references[f"{holder}.{name}"] = [page.digest for page in pages]
            blobs += pages
    for name in _SPILLABLE:
        if name in small and len(body := encode(small[name])) > INLINE_BYTES:
            del small[name]
            blobs.append(Blob.of(body))
            references[name] = blobs[-1].digest
    if references:
        small[REFERENCES] = references
    return small, blobs


def _paginate(items: list[Json]) -> list[bytes]:
    """Older items share larger pages, so that a step names few however long its list is.

    The first item stands alone, since it is a system prompt that may change.
    """
    first, *pages = map(encode, items)
    newest: list[bytes] = []
    for _ in range(PAGE_LEVELS):
        *full, unfinished = _groups(pages)
        newest = unfinished + newest
        pages = [page for group in full for page in _joined(group)]
    return [first, *pages, *newest]


def _groups(pages: list[bytes]) -> list[list[bytes]]:
    """Content decides where a group ends, so a change to one page leaves the groups after it as they were."""
    groups: list[list[bytes]] = [[]]
    for page in pages:
        groups[-1].append(page)
        if len(groups[-1]) == 12 or (len(groups[-1]) >= 3 and zlib.crc32(page) % 3 == 0):
            groups.append([])
    return groups


def _joined(group: list[bytes]) -> list[bytes]:
    return [b",".join(group)] if sum(map(len, group)) <= PAGE_BYTES else group


def referenced(data: JsonObject) -> Iterator[str]:
    for target in data.get(REFERENCES, {}).values():
        yield from [target] if isinstance(target, str) else target


def restore(data: JsonObject, contents: Mapping[str, bytes]) -> JsonObject:
    """Undo `spill`, given the contents of every referenced blob."""
    whole = dict(data)
    references = whole.pop(REFERENCES, {})
    whole |= {name: decode(contents[digest]) for name, digest in references.items() if isinstance(digest, str)}
    for name, digests in references.items():
        if isinstance(digests, list):
            holder, _, key = name.partition(".")
            whole[holder] = whole[holder] | {key: [item for digest in digests for item in decode(contents[digest])]}
    return whole


def only(data: JsonObject, *names: str) -> JsonObject:
    """The named fields alone, so that restoring them loads no other field's blob."""
    kept = {name: data[name] for name in (*names, *_ABOUT_MASKING) if name in data}
    references = {name: target for name, target in data.get(REFERENCES, {}).items() if name.partition(".")[0] in names}
    return kept | {REFERENCES: references} if references else kept
