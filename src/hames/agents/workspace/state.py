"""How a workspace is kept: as changes in the run's journal, whose files are blobs that the run holds.

- A step that changes the workspace adds a note of type `workspace`, with {set, removed, upload}, before its outcome.
- A note counts only if its step succeeded, and it is that step's last. So a change commits with its step.
- A run's first change copies in the files of earlier generations or turns. So a fork or an export needs nothing else.
- The steps of one run take turns at the workspace, and each keeps its turn until its outcome is recorded.
"""

import asyncio
import hashlib
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack
from functools import partial

from hames.agents.generations import generations_before
from hames.agents.workspace.tree import Entry, Tree, file_value
from hames.definitions.agents import WorkspaceSpec
from hames.errors import ToolError
from hames.journal import blobs
from hames.journal.events import Event, Kind, stored_data
from hames.journal.secrets import Secrets
from hames.journal.state import RunState
from hames.journal.values import File, Json, JsonObject
from hames.kernel.scope import Scope
from hames.kernel.steps import Attempt, Step
from hames.store.records import RunRecord
from hames.store.store import Store
from hames.store.tables.threads import ThreadUploads
from hames.tools import untrusted

NOTE = "workspace"
TURNS_PER_READ = 20


class Draft:
    """The workspace as one step sees and changes it."""

    def __init__(self, scope: Scope, tree: Tree) -> None:
        self.tree = tree
        self._run = scope.run
        self._new: dict[str, bytes] = {}  # The contents that this step has made, by their digests.

    async def read(self, files: Iterable[JsonObject]) -> dict[str, bytes]:
        """The contents of these files, by their digests."""
        stored = {file["file"] for file in files} - self._new.keys()
        return self._new | (await self._run.store.blobs.get_many(self._run.record.tenant, stored) if stored else {})

    def entry_for(self, path: str, data: bytes, *, executable: bool = False) -> Entry:
        """Hashing takes a while, and this may be called on a thread."""
        digest = hashlib.sha256(data).hexdigest()
        self._new[digest] = data
        entry: Entry = {"path": path, "content": file_value(path, digest, len(data))}
        return entry | {"executable": True} if executable else entry

    async def write(self, path: str, data: bytes) -> None:
        self.tree.require_room_for(path)
        executable = path in self.tree.entries and "executable" in self.tree.entries[path]
        make = partial(self.entry_for, path, data, executable=executable)
        self.tree.entries[path] = await asyncio.to_thread(make) if len(data) > blobs.LARGE_BYTES else make()

    def stage(self, change: JsonObject) -> None:
        """Have the new contents stored with the run's next event."""
        for content in (entry["content"] for entry in change["set"]):
            if content and (data := self._new.pop(content["file"], None)) is not None:
                self._run.to_json(File(data, content["name"], content["content_type"]), "a file")


class _Folded:
    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.tree: Tree | None = None  # It is None until the run has opened its workspace.
        self.last_seq = -1


_folded: "weakref.WeakKeyDictionary[RunState, _Folded]" = weakref.WeakKeyDictionary()


async def workspace_step(
    scope: Scope, type: str, request: JsonObject, limits: WorkspaceSpec, work: Callable[[Draft], Awaitable[Json]]
) -> Json:
    """Take the step at the scope's own path. If `work` fails, none of its changes are kept."""
    run = scope.run
    folded = _folded.setdefault(run.state, _Folded())

    async def execute(_: Attempt) -> Json:
        await turn.enter_async_context(folded.lock)
        new_notes = (note for note in run.state.notes.get(NOTE, ()) if note.seq > folded.last_seq)
        for note in _counting(new_notes, run.state.outcomes):
            change = await _change_in(note, run.store, run.secrets, run.record.tenant)
            folded.tree, folded.last_seq = folded.tree or Tree(), note.seq
            folded.tree.apply(change)
        draft = Draft(scope, folded.tree.copy() if folded.tree else await _inherited(scope))
        await _take_uploads(scope, draft)
        before = draft.tree.copy()
        output = await work(draft)
        _require_within(limits, before, draft.tree)
        # An attempt that died may have left a note here, which only a later note overrules.
        has_stale_note = any(note.path == scope.path for note in run.state.notes.get(NOTE, ()))
        if draft.tree != folded.tree or has_stale_note:
            change = draft.tree.change_from(folded.tree or Tree())
            draft.stage(change)
            scope.note({"type": NOTE, "data": change})
        return output

    async with AsyncExitStack() as turn:
        return await scope.step("", Step(type, request, execute, error_class=ToolError))


async def tree_of(store: Store, secrets: Secrets, run: RunRecord, end_seq: int) -> Tree | None:
    """The workspace after a run's events before `end_seq`, or None if it has not opened one by then."""
    async for events in generations_before(store, run.uid, end_seq):
        outcomes = {event.path: event for event in events if event.kind in (Kind.STEP_DONE, Kind.STEP_FAILED)}
        notes = (event for event in events if event.kind == Kind.NOTE and event.data["type"] == NOTE)
        if counting := _counting(notes, outcomes):
            tree = Tree()
            for note in counting:
                tree.apply(await _change_in(note, store, secrets, run.tenant))
            return tree
    return None


async def tree_of_thread(
    store: Store, secrets: Secrets, tenant: str, thread: str, before_turn: int
) -> tuple[Tree, RunRecord | None]:
    """The workspace as the latest turn that used it left it, and that turn. Later uploads are not in it."""
    while earlier := await store.runs.turns_before(tenant, thread, before_turn, TURNS_PER_READ):
        for run in earlier:
            if tree := await tree_of(store, secrets, run, run.next_seq):
                return tree, run
            before_turn = run.turn or 0
    return Tree(), None


def _counting(notes: Iterable[Event], outcomes: Mapping[str, Event]) -> list[Event]:
    last = {note.path: note for note in notes}
    done = (note for path, note in last.items() if path in outcomes and outcomes[path].kind == Kind.STEP_DONE)
    return sorted(done, key=lambda note: note.seq)


async def _change_in(note: Event, store: Store, secrets: Secrets, tenant: str) -> JsonObject:
    change: JsonObject = secrets.unmask(await store.blobs.restore(tenant, blobs.only(stored_data(note), "data")))[
        "data"
    ]
    return change


async def _inherited(scope: Scope) -> Tree:
    run, record = scope.run, scope.run.record
    tree = await tree_of(run.store, run.secrets, record, run.state.started.seq)
    if tree is None and record.thread is not None:
        tree, turn = await tree_of_thread(run.store, run.secrets, record.tenant, record.thread, record.turn or 0)
        if turn:  # Its files may hold untrusted text.
            untrusted.add_mark(scope, untrusted.as_read(untrusted.mark_in(await run.store.journals.current(turn))))
    if tree is None:
        return Tree()
    if not await run.hold_files(list(tree.files.values())):
        raise ToolError("the files of this thread's workspace were erased while it was opened", code="not_found")
    return tree


async def _take_uploads(scope: Scope, draft: Draft) -> None:
    store, record = scope.run.store, scope.run.record
    if record.thread is None:
        return
    uploads = ThreadUploads(store.database, store.commits, record.tenant, record.thread)
    for upload in await uploads.after(draft.tree.upload):
        data = await uploads.content(upload.path)
        entry = None if data is None else await asyncio.to_thread(draft.entry_for, upload.path, data)
        draft.tree.replace(upload.path, entry["content"] if entry else None)
        draft.tree.upload = upload.number


def _require_within(limits: WorkspaceSpec, before: Tree, after: Tree) -> None:
    """A workspace that a user has filled past a limit may still shrink."""
    if after.size > max(limits.max_mb * 2**20, before.size):
        raise too_large(limits)
    if len(after.entries) > max(limits.max_files, len(before.entries)):
        message = f"the workspace may hold {limits.max_files:,} files (workspace.max_files), so nothing was changed"
        raise ToolError(message, code="workspace_full")


def too_large(limits: WorkspaceSpec) -> ToolError:
    message = f"the workspace may hold {limits.max_mb:,} MB (workspace.max_mb), so nothing was changed"
    return ToolError(message, code="workspace_full")
