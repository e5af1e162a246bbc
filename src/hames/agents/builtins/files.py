"""The tools of `files` and `shell`. They change only the workspace, so they are reads: a crash just repeats them."""

import asyncio
import codecs
import itertools
import posixpath
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from hames.agents.builtins.contract import OPEN_STEP, TEXT, AgentTurn, Feature, builtin_tool
from hames.agents.workspace.shell import run_command
from hames.agents.workspace.state import Draft, workspace_step
from hames.agents.workspace.tree import checked_path
from hames.definitions.wording import suggest
from hames.errors import ToolError
from hames.journal.secrets import shorten
from hames.journal.values import Json, JsonObject, files_in
from hames.kernel.scope import Scope
from hames.tools.contract import Tool

MAX_EDITED_CHARS = 2**28  # Checked before an edit is made, since replacing many matches can fill the memory.
MAX_MATCHES = 200
MATCH_CHARS = 300
_FOLDER = {"type": "string", "description": "A folder; by default, the whole workspace"}


async def open_feature(turn: AgentTurn) -> Feature:
    await _open_workspace(turn)
    tools, builtins = _Tools(turn), turn.spec.agent.builtins
    return Feature(
        [*(tools.for_files() if "files" in builtins else ()), *([tools.shell] if "shell" in builtins else ())]
    )


async def _open_workspace(turn: AgentTurn) -> None:
    """Take over the thread's files before the first model call, so that a fork has them, and add the params' files."""
    scope = turn.scope.within(OPEN_STEP)
    is_after_handoff = not scope.path.endswith(OPEN_STEP)

    async def add_params(draft: Draft) -> None:
        for path, file in () if is_after_handoff else _paths_of_files(turn.params):
            await draft.write(checked_path(path), (await scope.run.read_file(file)).data)

    await workspace_step(scope, "workspace", {}, turn.spec.agent.workspace, add_params)


def _paths_of_files(params: JsonObject) -> Iterator[tuple[str, JsonObject]]:
    """A file goes under its name. Different files of one name go into the folders `PARAM` or `PARAM/N`."""
    digests = defaultdict(set)
    for file in files_in(params):
        digests[posixpath.basename(str(file["name"]))].add(file["file"])
    for param, value in params.items():
        files = list(files_in(value))
        for number, file in enumerate(files, 1):
            name, folder = posixpath.basename(str(file["name"])), param if len(files) == 1 else f"{param}/{number}"
            yield name if len(digests[name]) == 1 else f"{folder}/{name}", file


@dataclass(frozen=True, slots=True)
class _Tools:
    turn: AgentTurn

    def for_files(self) -> list[Tool]:
        edit = {"path": TEXT, "old_text": {"type": "string", "minLength": 1}, "new_text": TEXT}
        return [
            self._tool("write_file", "Write a text file in the workspace.", _write, {"path": TEXT, "content": TEXT}),
            self._tool("read_file", "Read a file of the workspace. It returns the text.", _read, {"path": TEXT}),
            self._tool(
                "edit_file",
                "Replace `old_text` in a file. It must occur exactly once, unless `all` is true.",
                _edit,
                edit,
                {"all": {"type": "boolean"}},
            ),
            self._tool("list_files", "List the workspace's files, as {path, size}.", _list, {}, {"path": _FOLDER}),
            self._tool(
                "search_files",
                "Find the lines that match a regular expression, as {path, line, text}.",
                _search,
                {"pattern": TEXT},
                {"path": _FOLDER},
            ),
        ]

    @property
    def shell(self) -> Tool:
        agent, hub, run = self.turn.spec.agent, self.turn.services.tools.hub, self.turn.scope.run

        async def work(args: JsonObject, draft: Draft) -> Json:
            async with hub.capacity(tool).slots.held_by(run.record.tenant):
                return await run_command(
                    hub.processes, run, draft, args["command"], agent.workspace, agent.skills or {}
                )

        description = (
            "Run a shell command in the workspace, with no network. It returns {exit_code, output}. "
            "Only the workspace's files last from one command to the next."
        )
        tool = replace(self._tool("shell", description, work, {"command": TEXT}), blocking=True)
        return tool

    def _tool(
        self,
        name: str,
        description: str,
        work: Callable[[JsonObject, Draft], Awaitable[Json]],
        required: JsonObject,
        optional: JsonObject | None = None,
    ) -> Tool:
        async def perform(scope: Scope, args: JsonObject) -> Json:
            request = {"tool": name, "args": args}
            return await workspace_step(scope, "tool", request, self.turn.spec.agent.workspace, partial(work, args))

        return builtin_tool(name, description, required, optional, perform=perform)


async def _write(args: JsonObject, draft: Draft) -> Json:
    path, data = checked_path(args["path"]), args["content"].encode(errors="replace")
    await draft.write(path, data)
    return {"path": path, "size": len(data)}


async def _read(args: JsonObject, draft: Draft) -> Json:
    """A file that is not text comes back as a file value, which a model can look at or hand to a tool."""
    file, data = await _load(draft, checked_path(args["path"]))
    text = _as_text(data)
    return file if text is None else text


async def _edit(args: JsonObject, draft: Draft) -> Json:
    path, old, new = checked_path(args["path"]), args["old_text"], args["new_text"]
    _, data = await _load(draft, path)
    if (text := _as_text(data)) is None:
        raise ToolError(f"{path} is not UTF-8 text", code="bad_arguments")
    if "\r\n" in text and "\r" not in old + new and text.count("\n") == text.count("\r\n"):  # Models write LF.
        old, new = old.replace("\n", "\r\n"), new.replace("\n", "\r\n")
    count = text.count(old)
    if count == 0 or (count > 1 and not args.get("all")):
        advice = "give more of the text around it, or set all" if count else "read the file, and copy the text exactly"
        raise ToolError(f"old_text occurs {count} times in {path}; {advice}", code="bad_arguments")
    if len(text) + count * (len(new) - len(old)) > MAX_EDITED_CHARS:
        raise ToolError(f"the edit would make {path} too large, so nothing was changed", code="workspace_full")
    await draft.write(
        path, text.replace(old, new).encode("utf-8-sig" if data.startswith(codecs.BOM_UTF8) else "utf-8", "replace")
    )
    return {"path": path, "replaced": count}


async def _list(args: JsonObject, draft: Draft) -> Json:
    return [{"path": path, "size": file["size"]} for path, file in _files_under(draft, args).items()]


async def _search(args: JsonObject, draft: Draft) -> Json:
    import re2  # Its time is linear, so no pattern can hang the worker.

    options = re2.Options()
    options.log_errors = False
    try:
        pattern = re2.compile(args["pattern"].encode(errors="replace").decode(), options)
    except re2.error as error:
        raise ToolError(
            f"the pattern is not valid: {error.args[0].decode(errors='replace')}", code="bad_arguments"
        ) from None
    files = _files_under(draft, args)
    contents = await draft.read(files.values())

    def matches() -> Iterator[JsonObject]:
        for path, file in files.items():
            for number, line in enumerate((_as_text(contents[file["file"]]) or "").splitlines(), 1):
                if pattern.search(line):
                    yield {"path": path, "line": number, "text": shorten(line, MATCH_CHARS)}

    found = await asyncio.to_thread(list, itertools.islice(matches(), MAX_MATCHES + 1))
    return found if len(found) <= MAX_MATCHES else [*found[:-1], {"path": "", "line": 0, "text": "[There are more.]"}]


async def _load(draft: Draft, path: str) -> tuple[JsonObject, bytes]:
    files = draft.tree.files
    if path not in files:
        raise ToolError(f"there is no file {path!r}{suggest(path, files)}", code="not_found")
    return files[path], (await draft.read([files[path]]))[files[path]["file"]]


def _files_under(draft: Draft, args: JsonObject) -> dict[str, JsonObject]:
    folder = checked_path(args.get("path", ""), may_be_root=True)
    return {path: file for path, file in draft.tree.files.items() if not folder or f"{path}/".startswith(f"{folder}/")}


def _as_text(data: bytes) -> str | None:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return None
