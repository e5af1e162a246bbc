"""`WorkspaceService`: what one caller may do with the files of runs and threads. Rights are those over their owner."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from hames.errors import NotFound, ToolError, UsageError
from hames.journal.blobs import Blob
from hames.journal.secrets import Secrets
from hames.journal.values import JsonObject, require_label
from hames.runs.caller import Caller
from hames.runs.threads import ThreadService
from hames.runtime.engine import Engine
from hames.store.records import RunRecord
from hames.store.tables.threads import ThreadUploads

if TYPE_CHECKING:  # Most processes run no agent, so the methods import that package when they are called.
    from hames.agents.workspace.tree import Tree

# Which agent will use a thread is not known here, so uploads have limits of their own.
MAX_BYTES = 256 * 2**20
MAX_FILES = 10_000
LAST_TURN = 2**62
_NO_SECRETS = Secrets()  # A secret in a path stays masked, as in a run's output.


class WorkspaceService:
    """It implements `Workspaces`."""

    def __init__(self, engine: Engine, caller: Caller, find_run: Callable[[str], Awaitable[RunRecord]]) -> None:
        self._store = engine.store
        self._caller = caller
        self._threads = ThreadService(engine, caller)
        self._find_run = find_run

    async def of_run(self, id: str) -> dict[str, JsonObject]:
        from hames.agents.workspace.state import tree_of

        run = await self._find_run(id)
        tree = await tree_of(self._store, _NO_SECRETS, run, run.next_seq)
        return tree.files if tree else {}

    async def of_thread(self, id: str) -> dict[str, JsonObject]:
        return (await self._tree(id))[0].files

    async def read(self, thread: str, path: str) -> bytes:
        path, (tree, uploaded) = _checked(path), await self._tree(thread)
        if path in uploaded and (data := await self._uploads(thread).content(path)) is not None:
            return data
        if file := tree.files.get(path):
            return await self._store.blobs.get(self._caller.tenant, file["file"])
        raise NotFound(f"the workspace of thread {thread!r} has no file {path!r}")

    async def write(self, thread: str, path: str, data: bytes | None) -> None:
        path, owner = _checked(path), await self._threads.required_owner(thread)
        tree, _ = await self._tree(thread)
        if data is None:
            if path not in tree.files:
                raise NotFound(f"the workspace of thread {thread!r} has no file {path!r}")
        else:
            _require_room(tree, path, len(data))
        content = None if data is None else await asyncio.to_thread(Blob.of, data)
        await self._uploads(thread).put(path, content, user=self._caller.user, expected_owner=owner)

    async def _tree(self, thread: str) -> tuple["Tree", set[str]]:
        """The workspace as an agent would find it now, and the paths of the uploads that no run has taken yet."""
        from hames.agents.workspace.state import tree_of_thread
        from hames.agents.workspace.tree import file_value

        tenant = self._caller.tenant
        owner = await self._store.owners.of_thread(tenant, require_label(thread, "a thread's name"))
        if owner and not self._caller.sees(owner):
            raise NotFound(f"there is no thread {thread!r}")
        tree, _ = await tree_of_thread(self._store, _NO_SECRETS, tenant, thread, LAST_TURN)
        uploads = await self._uploads(thread).after(tree.upload)
        for path, _number, digest, size in uploads:
            tree.replace(path, file_value(path, digest, size) if digest else None)
        return tree, {upload.path for upload in uploads}

    def _uploads(self, thread: str) -> ThreadUploads:
        return ThreadUploads(self._store.database, self._store.commits, self._caller.tenant, thread)


def _checked(path: str) -> str:
    from hames.agents.workspace.tree import checked_path

    try:
        return checked_path(str(path))
    except ToolError as error:
        raise UsageError(error.message, code=error.code) from None


def _require_room(tree: "Tree", path: str, size: int) -> None:
    try:
        tree.require_room_for(path)
    except ToolError as error:
        raise UsageError(error.message, code=error.code) from None
    others = [file["size"] for other, file in tree.files.items() if other != path]
    if sum(others) + size > MAX_BYTES or len(others) >= MAX_FILES:
        message = f"uploads may fill a workspace to {MAX_BYTES // 2**20} MB and {MAX_FILES:,} files"
        raise UsageError(message, code="workspace_full")
