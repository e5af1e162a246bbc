"""Definitions by name and version."""

import re
from collections.abc import Iterable, Iterator
from typing import Generic, Protocol, TypeVar


class Versioned(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def version(self) -> str | None: ...


Entry = TypeVar("Entry", bound=Versioned)


def label_of(name: str, version: str | None) -> str:
    return f"{name}@{version}" if version else name


class Registry(Generic[Entry]):
    """Iterating gives the highest version of each name."""

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self._by_name: dict[str, list[Entry]] = {}
        for entry in sorted(entries, key=lambda entry: (entry.name, _rank(entry.version))):
            self._by_name.setdefault(entry.name, []).append(entry)

    def __iter__(self) -> Iterator[Entry]:
        return (versions[-1] for versions in self._by_name.values())

    def __len__(self) -> int:
        return len(self._by_name)

    def get(self, ref: str) -> Entry | None:
        """By `name`, which means the highest version, or by `name@version`."""
        name, at, version = ref.partition("@")
        return next((entry for entry in reversed(self.versions(name)) if not at or entry.version == version), None)

    def versions(self, name: str) -> list[Entry]:
        """Lowest first."""
        return self._by_name.get(name, [])


def _rank(version: str | None) -> tuple[object, ...]:
    """No version < 1.9 < 1.10.0-rc.1 < 1.10.0."""
    release, _, prerelease = (version or "").partition("+")[0].removeprefix("v").partition("-")
    return _naturally(release), not prerelease, _naturally(prerelease)


def _naturally(text: str) -> list[tuple[int, str]]:
    return [(int(digits or -1), letters) for digits, letters in re.findall(r"(\d+)|([^\d.]+)", text)]
