"""A step's path, such as `review[3]/turn#2/tool#1:approval`.

`/` enters a scope, `[n]` is an item of one, `#n` counts a name used again, and `:part` is one of the steps that
together make what a user thinks of as a single task or call.
"""

import re
from collections.abc import Iterator

OWN_TURN = re.compile(r"turn#\d+")  # a model call of the run's agent, and not a sub-agent's or a summary

REDO = ":redo"  # ends the path of an approval to do an effect that may have been done before

_BOUNDARY = re.compile(r"[/\[:]")
_RESERVED = re.compile(r"[/\[\]:#%\x00-\x1f\ud800-\udfff]")
_ITEM = re.compile(r"\[\d+\]")
_TRAILING_PARTS = re.compile(r"(:[^/\[:]*)+$")


def escape(name: str) -> str:
    """Make a user's text safe as one name in a path."""
    return _RESERVED.sub(lambda found: f"%{ord(found[0]):02X}", name)


def join(path: str, name: str) -> str:
    """The empty name is the scope's own path."""
    return path + name if not path or name[:1] in "[:" else f"{path}/{name}"


def is_inside(path: str, scope: str) -> bool:
    return not scope or (path.startswith(scope) and _BOUNDARY.match(path, len(scope)) is not None)


def ancestors(path: str) -> Iterator[str]:
    """The enclosing scopes, outermost first."""
    return (path[: found.start()] for found in _BOUNDARY.finditer(path))


def parent(path: str) -> str:
    return max(ancestors(path), key=len, default="")


def top(path: str) -> str:
    found = _BOUNDARY.search(path)
    return path[: found.start()] if found else path


def in_any_item(path: str) -> str:
    """The same for a step in each item of a scope."""
    return _ITEM.sub("[]", path)


def shown(path: str) -> str:
    """The task or call that a step is a part of."""
    return _TRAILING_PARTS.sub("", path)
