"""The example projects that ship with Hames: each folder of `hames/examples` that has a hames.toml."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from hames.errors import Conflict, UsageError

DEMO = "sales_report"
_FOLDER = Path(__file__).parent.parent / "examples"
_LEFT_BY_RUNS = {"__pycache__", ".hames", "outbox"}


@dataclass(frozen=True, slots=True)
class Example:
    folder: Path

    @property
    def summary(self) -> str:
        """The first paragraph of the example's README."""
        return next((" ".join(part.split()) for part in self._readme().split("\n\n") if not part.startswith("#")), "")

    @property
    def first_commands(self) -> list[str]:
        """The first block of shell commands in the example's README."""
        block = re.search(r"```sh\n(.*?)```", self._readme(), re.DOTALL)
        return block[1].splitlines() if block else []

    def copy_to(self, target: Path) -> list[Path]:
        """Copy the files and return their relative paths. If one would replace a different file, write nothing."""
        paths = sorted(path.relative_to(self.folder) for path in self.folder.rglob("*") if path.is_file())
        paths = [path for path in paths if _LEFT_BY_RUNS.isdisjoint(path.parts)]
        if conflicts := [path.as_posix() for path in paths if _differs(target / path, self.folder / path)]:
            raise Conflict(f"{target} already has {', '.join(conflicts)}. Nothing was written; name another folder")
        try:
            # hames.toml is copied last, so that a folder that has one is complete.
            for path in sorted(paths, key=lambda path: path.name == "hames.toml"):
                (target / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self.folder / path, target / path)
        except OSError as error:
            raise UsageError(f"cannot write to {target}: {error.strerror}") from None
        return paths

    def _readme(self) -> str:
        readme = self.folder / "README.md"
        return readme.read_text(encoding="utf-8") if readme.exists() else ""


def examples() -> dict[str, Example]:
    return {settings.parent.name: Example(settings.parent) for settings in sorted(_FOLDER.glob("*/hames.toml"))}


def find_example(name: str) -> Example:
    known = examples()
    if example := known.get(name.replace("-", "_")):
        return example
    listed = "".join(f"\n  {name}: {example.summary}" for name, example in known.items())
    raise UsageError(f"unknown example {name!r}. There are:{listed}")


def _differs(existing: Path, original: Path) -> bool:
    if existing.is_symlink() or existing.is_dir():
        return True
    return existing.exists() and existing.read_bytes() != original.read_bytes()
