"""Tools that run in their own process (commands and sandboxed Python), and the bubblewrap sandbox around them."""

import asyncio
import inspect
import itertools
import os
import shutil
import signal
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from hames.definitions.tools import NamedTool, Sandbox
from hames.errors import OutcomeUnknown, ToolError
from hames.journal.values import File, JsonObject, decode, encode
from hames.kernel.steps import Attempt
from hames.tools.contract import (
    KEY_VARIABLE,
    BadArguments,
    Transport,
    UnusableReply,
    describe_call,
    preparing_to_send,
    reply_too_large,
)
from hames.tools.python import PythonTool
from hames.tools.transports import sandboxed_python
from hames.tools.transports.http import json_or_text
from hames.typed_call import load_files

STDERR_TAIL_BYTES = 2000
CHUNK_BYTES = 2**16
SCRATCH = "/scratch"
SEARCH_PATH = f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin"
NO_BUBBLEWRAP = "the sandbox needs bubblewrap, on Linux. Install it (apt-get install bubblewrap)"
OPT_OUT = "or set sandbox = false on the tool to run it with this process's own rights"
_SANDBOX_ENV = {"PATH": SEARCH_PATH, "HOME": SCRATCH, "TMPDIR": SCRATCH}
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
_SYSTEM_SETTINGS = ("/etc/alternatives", "/etc/fonts", "/etc/ld.so.cache", "/etc/localtime", "/etc/mime.types")
# bubblewrap sets no memory limit, and Python cannot safely set one between fork and exec in a process with threads.
_LIMIT_MEMORY = 'ulimit -d "$0" && ulimit -c 0 && exec "$@"'
# These errors keep their class, because UnusableReply counts as done and BadArguments does not affect a tool's health.
_ERROR_KINDS = {kind.code: kind for kind in (UnusableReply, BadArguments)}


class Processes:
    def __init__(self, project: Path, store_url: str, max_output_bytes: int) -> None:
        self._project = project
        self._store = project / store_url.removeprefix("sqlite:///") if store_url.startswith("sqlite:") else None
        self._max_output_bytes = max_output_bytes

    def command(self, spec: NamedTool, words: Sequence[str], folder: Path) -> Transport:
        """Run a command. A word that names a file in the definition's `folder` is replaced by that file's path."""

        async def send(attempt: Attempt, args: JsonObject) -> object:
            files = {word: _join_path(folder, word) for word in words if os.path.isfile(folder / word)}  # noqa: PTH113
            command = [str(files.get(word, word)) for word in words]
            readable = [folder, *files.values()]
            output = await self._run(attempt, spec, command, folder, readable, encode(args))
            try:
                text = output.decode("utf-8-sig").strip()
            except UnicodeDecodeError:
                return File(output, "output")
            return json_or_text(text) if text else None

        return send

    def python(self, tool: PythonTool) -> Transport:
        spec, source = tool.spec, Path(inspect.getfile(inspect.unwrap(tool.function))).absolute()
        package = Path(__file__).parents[2]
        libraries = [Path(entry) for entry in sys.path if entry.endswith("-packages")]
        root = self._project if source.is_relative_to(self._project) else source.parent
        module = ".".join(source.relative_to(root).with_suffix("").parts)
        search = [str(path) for path in (root, package.parent, *libraries)]
        start = f"import sys; sys.path += {search!r}; from {sandboxed_python.__name__} import main; main()"
        command = [sys.executable, "-I", "-B", "-c", start]

        async def send(attempt: Attempt, args: JsonObject) -> object:
            with preparing_to_send():
                values = await load_files(args, attempt.run.read_file) if tool.signature.takes_files else args
            call = vars(describe_call(attempt.run, spec.name, args)) | {"deps": None}
            job = {"root": str(root), "module": module, "name": tool.function.__name__, "values": values, "call": call}
            readable = [source.parent, package, *libraries]
            reply = await self._run(attempt, spec, command, source.parent, readable, sandboxed_python.pack(job))
            try:
                outcome = sandboxed_python.unpack(decode(reply))
            except ValueError:
                raise ToolError(f"{spec.name} ended without a result") from None
            if error := outcome.get("error"):
                raise _ERROR_KINDS.get(error["code"], ToolError)(**error)
            return outcome["output"]

        return send

    async def run_confined(
        self, command: list[str], limits: Sandbox, folder: str, room_bytes: int, stdin: bytes
    ) -> bytes:
        """Run a model's command in the sandbox, with a writable `folder` of this size."""
        if shutil.which("bwrap") is None:
            raise ToolError(NO_BUBBLEWRAP, code="no_sandbox")
        wrapped = sandboxed(command, limits, [], self._secret_paths(), {folder: room_bytes})
        env = {"LANG": "C.UTF-8", **_SANDBOX_ENV}
        status, output, errors = await _run_process(wrapped, env, Path("/"), stdin, room_bytes)
        if errors.startswith("bwrap:"):
            raise ToolError(
                f"the sandbox cannot start ({errors}). Allow unprivileged user namespaces", code="no_sandbox"
            )
        if status:
            message = f"the sandbox ended with status {status}, and nothing was changed: {errors}".removesuffix(": ")
            raise ToolError(message, code="command_failed")
        return output

    async def _run(
        self, attempt: Attempt, spec: NamedTool, command: list[str], folder: Path, readable: list[Path], stdin: bytes
    ) -> bytes:
        env = {"LANG": "C.UTF-8", **spec.env} | ({KEY_VARIABLE: attempt.key} if attempt.key else {})
        if spec.sandbox:
            readable += [_join_path(folder, path) for path in spec.sandbox.read]
            command = sandboxed(command, spec.sandbox, readable, self._secret_paths())
            env = _SANDBOX_ENV | env
        else:
            env = {name: os.environ[name] for name in ("PATH", "HOME", "TMPDIR") if name in os.environ} | env
        status, output, errors = await _run_process(command, env, folder, stdin, self._max_output_bytes)
        if status == 0:
            return output
        if spec.sandbox and errors.startswith("bwrap:"):
            message = f"the sandbox cannot start ({errors}). Allow unprivileged user namespaces, {OPT_OUT}"
            raise ToolError(message, code="no_sandbox")
        message = f"{spec.name} exited with status {status}: {errors}".removesuffix(": ")
        # Only in a sandbox does a failure prove that nothing changed, because a sandbox leaves nothing behind.
        raise (ToolError if spec.sandbox else OutcomeUnknown)(message, code="command_failed", details={"exit": status})

    def _secret_paths(self) -> list[Path]:
        paths = [self._project / name for name in (".env", ".hames", "hames.toml")]
        if self._store:
            paths += [Path(f"{self._store}{suffix}") for suffix in ("", "-wal", "-shm", "-workers")]
        return paths


async def _run_process(
    command: list[str], env: Mapping[str, str], folder: Path, stdin: bytes, max_output_bytes: int
) -> tuple[int, bytes, str]:
    """Return the exit status, stdout and the end of stderr. The whole process group is always killed afterwards."""
    pipe = asyncio.subprocess.PIPE
    try:
        process = await asyncio.create_subprocess_exec(
            *command, stdin=pipe, stdout=pipe, stderr=pipe, env=env, cwd=folder, start_new_session=True
        )
    except (OSError, ValueError) as error:
        raise ToolError(f"cannot start {command[0]}: {error}", code="command_failed") from None
    assert process.stdin and process.stdout and process.stderr
    errors = asyncio.ensure_future(_read_tail(process.stderr))
    try:
        process.stdin.write(stdin)
        process.stdin.close()
        output = bytearray()
        while chunk := await process.stdout.read(CHUNK_BYTES):
            output += chunk
            if len(output) > max_output_bytes:
                raise reply_too_large(max_output_bytes)
        return await process.wait(), bytes(output), await errors
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL) if hasattr(os, "killpg") else process.kill()
        errors.cancel()
        with suppress(TimeoutError):  # A child that left the process group may hold the pipes open.
            await asyncio.wait_for(asyncio.gather(process.stdout.read(), process.wait()), 1)


async def _read_tail(stream: asyncio.StreamReader) -> str:
    tail = b""
    while chunk := await stream.read(CHUNK_BYTES):
        tail = (tail + chunk)[-STDERR_TAIL_BYTES - 1 :]
    text = tail.decode("utf-8", "replace").strip()
    return f"...{text}" if len(tail) > STDERR_TAIL_BYTES else text


def _join_path(folder: Path, path: str) -> Path:
    """Join the paths without resolving symlinks, because a virtual environment's Python is identified by its link."""
    return Path(os.path.normpath(folder / path))


def sandboxed(
    command: Sequence[str],
    limits: Sandbox,
    readable: Iterable[Path],
    secret: Iterable[Path],
    writable: Mapping[str, int] | None = None,
) -> list[str]:
    """Wrap `command` in bubblewrap. It can read the system, this Python and `readable`, but nothing in `secret`.

    `writable` gives the sizes in bytes of further empty folders, which live in the sandbox's memory.
    """
    bwrap = shutil.which("bwrap")
    if bwrap is None:
        raise ToolError(f"{NO_BUBBLEWRAP}, {OPT_OUT}", code="no_sandbox")
    python = (sys.prefix, sys.base_prefix, str(Path(sys.base_prefix).resolve()))
    hidden = _outermost(path.resolve() for path in secret)
    wanted = [*map(Path, (*_SYSTEM, *_SYSTEM_SETTINGS, *python)), *readable]
    roots = _outermost(path for path in wanted if not any(map(path.resolve().is_relative_to, hidden)))
    return [
        *(bwrap, "--unshare-all", "--cap-drop", "ALL", "--die-with-parent"),
        *(word for root in roots for word in ("--ro-bind", str(root), str(root))),
        *_masks(roots, hidden),
        *("--proc", "/proc", "--dev", "/dev", "--size", str(limits.scratch_mb * 2**20), "--tmpfs", SCRATCH),
        *(word for folder, size in (writable or {}).items() for word in ("--size", str(size), "--tmpfs", folder)),
        *("--remount-ro", "/proc", "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", SCRATCH),
        *("/bin/sh", "-c", _LIMIT_MEMORY, str(limits.memory_mb * 1024), *command),
    ]


def _outermost(paths: Iterable[Path]) -> list[Path]:
    kept: list[Path] = []
    for path in sorted(set(paths)):
        if path.exists() and not any(path.is_relative_to(root) for root in kept):
            kept.append(path)
    return kept


def _masks(roots: list[Path], hidden: list[Path]) -> Iterator[str]:
    """The arguments that hide secret paths inside readable folders, as for a project in /usr/src/app."""
    for path, root in itertools.product(hidden, roots):
        if path.is_relative_to(real := root.resolve()):
            inside = str(root / path.relative_to(real))
            if path.is_dir():
                yield from ("--tmpfs", inside, "--remount-ro", inside)
            else:
                yield from ("--ro-bind", "/dev/null", inside)
