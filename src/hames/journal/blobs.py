"""Large fields leave their event and become content-addressed blobs, so each is stored once and read on demand."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from hames.journal.values import File, Json, JsonObject, decode, encode, refuse, to_json

INLINE_BYTES = 2048
REFERENCES = "$blobs"

# The fold reads none of these, so it never needs a blob.
_SPILLABLE = ("request", "output", "detail", "data", "waits")


@dataclass(frozen=True, slots=True)
class Blob:
    digest: str
    data: bytes = field(repr=False)
    content_type: str

    @classmethod
    def of(cls, data: bytes, content_type: str = "application/json") -> "Blob":
        return cls(hashlib.sha256(data).hexdigest(), data, content_type)


def file_to_blob(file: File) -> tuple[JsonObject, Blob]:
    """A file's value, and the blob that it names."""
    blob = Blob.of(file.data, file.content_type)
    return {"file": blob.digest, "name": file.name, "content_type": file.content_type, "size": len(file.data)}, blob


def to_json_with_files(value: object, field: str, files: list[Blob]) -> Json:
    """As `to_json`, with each `File` or bytes turned into a file's value and added to `files`."""

    def keep(part: object, field: str) -> Json:
        if not isinstance(part, File | bytes):
            return refuse(part, field)
        described, blob = file_to_blob(part if isinstance(part, File) else File(part))
        files.append(blob)
        return described

    return to_json(value, field, keep)


def spill(data: JsonObject, itemized: Sequence[str] = ()) -> tuple[JsonObject, list[Blob]]:
    """Replace large fields by references.

    `itemized` names lists in the request that mostly repeat from step to step, such as a conversation's messages.
    Each of their items becomes a blob of its own.
    """
    small = dict(data)
    references: JsonObject = dict(data.get(REFERENCES, {}))
    blobs: list[Blob] = []
    for name in itemized if "request" in small else ():
        if small["request"].get(name):
            small["request"] = dict(small["request"])
            items = [Blob.of(encode(item)) for item in small["request"].pop(name)]
            references[name] = [item.digest for item in items]
            blobs += items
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
        yield from [target] if isinstance(target, str) else target


def restore(data: JsonObject, contents: Mapping[str, bytes]) -> JsonObject:
    """Undo `spill`, given the contents of every referenced blob."""
    whole = dict(data)
    references = whole.pop(REFERENCES, {})
    whole |= {name: decode(contents[digest]) for name, digest in references.items() if isinstance(digest, str)}
    for name, digests in references.items():
        if isinstance(digests, list):
            whole["request"] = whole["request"] | {name: [decode(contents[digest]) for digest in digests]}
    return whole


def only(data: JsonObject, *names: str) -> JsonObject:
    """The named fields alone, so that restoring them loads no other field's blob."""
    kept = {name: data[name] for name in names if name in data}
    references = {
        name: target
        for name, target in data.get(REFERENCES, {}).items()
        if (name if isinstance(target, str) else "request") in names
    }
    return kept | {REFERENCES: references} if references else kept
