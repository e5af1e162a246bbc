"""The bubblewrap command line: no network, a read-only system, one scratch folder and no secrets."""

import itertools
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from hames.definitions.tools import Sandbox
from hames.errors import ToolError

SCRATCH = "/scratch"
SEARCH_PATH = f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin"
OPT_OUT = "or set sandbox = false on the tool to run it with this process's own rights"
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
_SYSTEM_SETTINGS = ("/etc/alternatives", "/etc/fonts", "/etc/ld.so.cache", "/etc/localtime", "/etc/mime.types")
# bubblewrap sets no memory limit, and Python cannot safely set one between fork and exec in a process with threads.
_LIMIT_MEMORY = 'ulimit -d "$0" && ulimit -c 0 && exec "$@"'


def sandboxed(command: Sequence[str], limits: Sandbox, readable: Iterable[Path], secret: Iterable[Path]) -> list[str]:
    """`command`, wrapped. It sees the system, this Python and `readable`, less whatever is `secret`."""
    bwrap = shutil.which("bwrap")
    if bwrap is None:
        message = f"the sandbox needs bubblewrap, on Linux. Install it (apt-get install bubblewrap), {OPT_OUT}"
        raise ToolError(message, code="no_sandbox")
    python = (sys.prefix, sys.base_prefix, str(Path(sys.base_prefix).resolve()))
    hidden = _outermost(path.resolve() for path in secret)
    wanted = [*map(Path, (*_SYSTEM, *_SYSTEM_SETTINGS, *python)), *readable]
    roots = _outermost(path for path in wanted if not any(map(path.resolve().is_relative_to, hidden)))
    return [
        *(bwrap, "--unshare-all", "--cap-drop", "ALL", "--die-with-parent"),
        *(word for root in roots for word in ("--ro-bind", str(root), str(root))),
        *_masks(roots, hidden),
        *("--proc", "/proc", "--dev", "/dev", "--size", str(limits.scratch_mb * 2**20), "--tmpfs", SCRATCH),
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
    """A project may lie inside what is readable, as /usr/src/app does."""
    for path, root in itertools.product(hidden, roots):
        if path.is_relative_to(real := root.resolve()):
            inside = str(root / path.relative_to(real))
            if path.is_dir():
                yield from ("--tmpfs", inside, "--remount-ro", inside)
            else:
                yield from ("--ro-bind", "/dev/null", inside)
