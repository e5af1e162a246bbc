"""Runs a shell command on a workspace, under bubblewrap.

The files go into the sandbox's own memory as a tar stream, and come back as one. They never touch this machine's disk,
so no path or link can lead anywhere, and a command that is cut off leaves nothing behind.
"""

import asyncio
import io
import tarfile
from collections.abc import Mapping

from hames.agents.workspace.state import Draft, too_large
from hames.agents.workspace.tree import MOUNT, Entry, checked_path, folders_of
from hames.definitions.agents import WorkspaceSpec
from hames.definitions.skills import Skill
from hames.definitions.tools import Sandbox
from hames.errors import ToolError
from hames.journal.values import JsonObject
from hames.kernel.view import RunView
from hames.tools.contract import UnusableReply
from hames.tools.transports.processes import SCRATCH, Processes

SKILLS_FOLDER = f"{SCRATCH}/skills"
OUTPUT_END_BYTES = 50_000  # Of a longer output, this much of its start and of its end is kept.
BYTES_PER_FILE = 8192  # What a file may take beyond its size, in a tar stream or in memory.
MAX_LISTED = 20
_COMMAND, _OUTPUT, _STATUS = (f"{SCRATCH}/.hames/{name}" for name in ("command", "output", "status"))

# tar ends with 1 if a file changed while it was read, as it may under a process that was left running.
_WRAPPER = f"""
tar -xof - -C / && cd {MOUNT} || exit 2
exec 3>{_OUTPUT}.all 4<{_OUTPUT}.all
"$(command -v bash || echo sh)" {_COMMAND} >&3 2>&3 3>&- 4<&- </dev/null
status=$?
rm -rf {SCRATCH}/.hames; mkdir {SCRATCH}/.hames; echo $status >{_STATUS}
{{ head -c {OUTPUT_END_BYTES}; tail -c {OUTPUT_END_BYTES}; }} <&4 >{_OUTPUT}
chmod -R u+rwX {MOUNT}
tar -cf - -C / {_STATUS[1:]} {_OUTPUT[1:]} {MOUNT[1:]}
[ $? -le 1 ]
"""


async def run_command(
    processes: Processes, run: RunView, draft: Draft, command: str, limits: WorkspaceSpec, skills: Mapping[str, Skill]
) -> JsonObject:
    """Return {exit_code, output}. The command's changes are kept whatever its exit code."""
    tree, contents = draft.tree, await draft.read(draft.tree.files.values())
    archive = await asyncio.to_thread(_pack, tree.entries, contents, command, skills, run.clock.now())
    max_bytes = max(limits.max_mb * 2**20, tree.size)
    # The sandbox has room beyond the limit, so that a command which overfills the workspace is noticed and undone.
    room = 2 * max_bytes + BYTES_PER_FILE * max(limits.max_files, len(tree.entries)) + 2**20
    try:
        async with run.clock.timeout(limits.timeout):
            sandbox = Sandbox.model_validate({"memory_mb": limits.memory_mb})
            returned = await processes.run_confined(["/bin/sh", "-c", _WRAPPER], sandbox, MOUNT, room, archive)
    except TimeoutError:
        message = f"the command was stopped after {limits.timeout:g} s (workspace.timeout), and nothing was changed"
        raise ToolError(message, code="timeout") from None
    except UnusableReply:
        raise too_large(limits) from None
    try:
        return await asyncio.to_thread(_unpack, returned, draft, max_bytes, limits)
    except (tarfile.TarError, KeyError, ValueError):
        raise ToolError("the command broke its sandbox, so nothing was changed", code="command_failed") from None


def _pack(
    entries: Mapping[str, Entry], contents: Mapping[str, bytes], command: str, skills: Mapping[str, Skill], now: float
) -> bytes:
    members: list[tuple[str, bytes | None, bool]] = [(_COMMAND, command.encode(errors="replace"), False)]
    for skill in skills.values():
        members += [(f"{SKILLS_FOLDER}/{skill.name}/{path}", text.encode(), True) for path, text in skill.files.items()]
    for path, entry in entries.items():
        data = contents[entry["content"]["file"]] if entry["content"] else None
        members.append((f"{MOUNT}/{path}", data, data is None or "executable" in entry))
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w", encoding="utf-8") as archive:
        for path, data, executable in members:
            member = tarfile.TarInfo(path[1:])
            member.type, member.size = (tarfile.DIRTYPE, 0) if data is None else (tarfile.REGTYPE, len(data))
            member.mode, member.mtime = 0o755 if executable else 0o644, int(now) - 1
            archive.addfile(member, io.BytesIO(data or b""))
    return stream.getvalue()


def _unpack(returned: bytes, draft: Draft, max_bytes: int, limits: WorkspaceSpec) -> JsonObject:
    """The command could have written this archive itself, so nothing in it is believed."""
    read: dict[str, bytes] = {}
    entries: dict[str, Entry] = {}
    dropped = []
    with tarfile.open(fileobj=io.BytesIO(returned), mode="r:", encoding="utf-8") as archive:
        for member in archive:
            name = f"/{member.name}"
            if member.isreg() or member.islnk():  # A hard link becomes a copy.
                read[name] = (
                    read[f"/{member.linkname}"]
                    if member.islnk()
                    else returned[member.offset_data : member.offset_data + member.size]
                )
            if not name.startswith(f"{MOUNT}/"):
                continue
            if (path := _usable_path(name)) and member.isdir():
                entries[path] = {"path": path, "content": None}
            elif path and name in read:
                if (max_bytes := max_bytes - len(read[name])) < 0:
                    raise too_large(limits)
                entries[path] = draft.entry_for(path, read[name], executable=bool(member.mode & 0o100))
            else:
                dropped.append(ascii(name.removeprefix(f"{MOUNT}/")))
    filled = {folder for path in entries for folder in folders_of(path)}
    draft.tree.entries = {path: entry for path, entry in entries.items() if path not in filled}
    result: JsonObject = {"exit_code": int(read[_STATUS]), "output": _as_text(read[_OUTPUT])}
    if dropped:
        result["not_kept"] = (
            f"Only files and folders with plain names are kept, so not {', '.join(dropped[:MAX_LISTED])}"
        )
    return result


def _usable_path(name: str) -> str | None:
    try:
        return checked_path(name)
    except ToolError:
        return None


def _as_text(output: bytes) -> str:
    if len(output) >= 2 * OUTPUT_END_BYTES:
        output = b"%b\n[...]\n%b" % (output[:OUTPUT_END_BYTES], output[-OUTPUT_END_BYTES:])
    return output.decode(errors="replace")
