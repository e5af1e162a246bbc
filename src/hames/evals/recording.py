"""A recording is a run with everything needed to replay it without a store. Its file is a stored format."""

import base64
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from hames.definitions.keywords import explain_invalid
from hames.errors import NotFound, UsageError
from hames.journal.blobs import Blob
from hames.journal.events import FORMAT, Event, Kind
from hames.journal.state import RunState
from hames.journal.values import Json, JsonObject, decode, files_in
from hames.store.records import RunRecord
from hames.store.store import Store
from hames.store.tables.thread_blocks import ThreadBlocks

MAX_FILE_BYTES = 512 * 2**20


@dataclass
class Recording:
    run: RunRecord
    events: list[Event]  # Their large fields are loaded.
    discovered: JsonObject = field(default_factory=dict)  # The tools that MCP servers offered.
    files: list[Blob] = field(default_factory=list)
    blocks: list[JsonObject] = field(default_factory=list)  # The earlier turns in an agent's memory.

    @cached_property
    def state(self) -> RunState:
        return RunState(self.events)

    def current_generation(self) -> "Recording":
        """The recording of a run that began where this one last continued as new."""
        if not (started := self.state.started).seq:
            return self
        kept = [started, *(self.events[seq] for seq in started.data["unread"]), *self.events[started.seq + 1 :]]
        renumbered = {event.seq: seq for seq, event in enumerate(kept)}
        events = []
        for event in kept:
            mail = {name: renumbered.get(event.data[name], -1) for name in ("mail", "returns") if name in event.data}
            events.append(replace(event, seq=renumbered[event.seq], data=event.data | mail))
        events[0].kind, events[0].data["generation"] = Kind.RUN_STARTED, 1
        return replace(self, events=events)

    def steps(self) -> Iterator[tuple[str, JsonObject, Event]]:
        """Yield the type, request and outcome of each finished step and wait, in the order in which they ended."""
        for outcome in sorted(self.state.outcomes.values(), key=lambda event: event.seq):
            if (asked := self.state.requests.get(outcome.path)) and "request" in asked.data:
                yield asked.data["type"], asked.data["request"], outcome

    def memory(self) -> JsonObject | None:
        """For a conversation turn, return its `thread` and the `head` of the memory that it started with."""
        carried = self.state.outcomes.get(":memory")
        return carried.data.get("output") if carried else None

    def memories(self) -> list[JsonObject]:
        """Like `memory`, for each agent of the run that took a turn in its thread, in order."""
        steps = (each.data for each in self.events if each.kind == Kind.STEP_DONE and each.data["type"] == "memory")
        return [step["output"] for step in steps if "head" in step["output"]]

    def to_json(self) -> JsonObject:
        return {
            "hames_recording": FORMAT,
            "run": {name: getattr(self.run, name) for name in _StoredRun.model_fields},
            "events": [asdict(event) | {"data": without_detail(event.data)} for event in self.events],
            "discovered": self.discovered,
            "blocks": self.blocks,
            "files": [
                {"content_type": file.content_type, "base64": base64.b64encode(file.data).decode()}
                for file in self.files
            ],
        }


async def record(store: Store, run: RunRecord, events: list[Event], discovered: JsonObject) -> Recording:
    recording = Recording(run, events, discovered)
    recording.files = await load_files(store, run.tenant, [event.data for event in events])
    if memories := recording.memories():
        filed = ThreadBlocks(store.database, store.commits, run.tenant, memories[0]["thread"])
        recording.blocks = await filed.read(memories[0]["head"]["start"], memories[-1]["head"]["end"])
    return recording


async def load_files(store: Store, tenant: str, value: Json) -> list[Blob]:
    """Load the files that `value` refers to and that exist in the store."""
    found = []
    for digest, content_type in {file["file"]: str(file["content_type"]) for file in files_in(value)}.items():
        with suppress(NotFound):  # A tool or a model may return a value that only looks like a file.
            found.append(Blob(digest, await store.blobs.get(tenant, digest), content_type))
    return found


class _Checked(BaseModel, defer_build=True):
    """Most processes read no recording, so they need not build these validators."""


class _StoredRun(_Checked):
    uid: str
    tenant: str
    id: str
    name: str
    kind: str
    version: str | None
    username: str
    created_at: float


class _StoredFile(_Checked):
    content_type: str
    base64: str


class _Stored(_Checked):
    hames_recording: Literal[1, 2]
    run: _StoredRun
    events: list[Event] = Field(min_length=1)
    discovered: JsonObject
    blocks: list[JsonObject]
    files: list[_StoredFile]


def read_recording(path: Path) -> Recording:
    try:
        stored = _Stored.model_validate(decode(read_text(path).encode()))
        run = RunRecord(**stored.run.model_dump(), snapshot="", request_digest="")
        files = [Blob.of(base64.b64decode(file.base64), file.content_type) for file in stored.files]
        recording = Recording(run, stored.events, stored.discovered, files, stored.blocks)
        if stored.events[0].kind != Kind.RUN_STARTED or "request" not in recording.state.started.data:
            raise ValueError("its first event is not a run's start")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        reason = explain_invalid(error) if isinstance(error, ValidationError) else f"{type(error).__name__}: {error}"
        message = f"{path} is not a run as this version of `hames export` writes it ({reason[:300]})"
        raise UsageError(message, code="bad_recording") from None
    return recording


def require_readable(path: Path) -> None:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UsageError(f"{path} is larger than the limit of {MAX_FILE_BYTES:,} bytes")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def read_text(path: Path) -> str:
    require_readable(path)
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it in that encoding") from None


def without_detail(data: JsonObject) -> JsonObject:
    """Drop an event's `detail`, except what a program reads on resume. The rest is most of a journal."""
    kept = {name: value for name, value in data.items() if name != "detail"}
    read = {name: data["detail"][name] for name in ("display", "asides") if name in data.get("detail", ())}
    return kept | {"detail": read} if read else kept


def contains(actual: Json, expected: Json) -> bool:
    """Whether `actual` matches `expected`. An object may have extra fields, and space around text is ignored."""
    if isinstance(expected, dict):
        return isinstance(actual, dict) and all(
            key in actual and contains(actual[key], expected[key]) for key in expected
        )
    if isinstance(expected, list):
        return isinstance(actual, list) and len(actual) == len(expected) and all(map(contains, actual, expected))
    if isinstance(expected, str):
        return isinstance(actual, str) and actual.strip() == expected.strip()
    return bool(actual == expected) and isinstance(actual, bool) == isinstance(expected, bool)
