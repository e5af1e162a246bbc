"""A step's path, such as `review[3]/turn#2/tool#1:approval`.

`/` enters a scope, `[n]` is an item of one, `#n` counts a name used again, and `:part` is one of the steps that
together make what a user thinks of as a single task or call.
"""

import re
from collections.abc import Collection, Iterator

OWN_TURN = re.compile(r"turn#\d+")  # A model call by the run's own agent, not by a sub-agent or for a summary.
REDO = ":redo"  # Ends the path of an approval to repeat an effect that may already have happened.
UNDO = "undo "  # Begins the name of a step's undo, which goes on with that step's own path.

_BOUNDARY = re.compile(r"[/\[:]")
_RESERVED = re.compile(r"[/\[\]:#%\x00-\x1f\ud800-\udfff]")
_ITEM = re.compile(r"\[\d+\]")
_TRAILING_PARTS = re.compile(r"(:[^/\[:]*)+$")


def escape(name: str) -> str:
    """Escape a user's text so that it is a single name in a path."""
    return _RESERVED.sub(lambda found: f"%{ord(found[0]):02X}", name)


def join(path: str, name: str) -> str:
    """Append a name to a path. An empty name gives the path itself."""
    return path + name if not path or name[:1] in "[:" else f"{path}/{name}"


def is_inside(path: str, scope: str) -> bool:
    return not scope or (path.startswith(scope) and _BOUNDARY.match(path, len(scope)) is not None)


def is_at_or_inside_any(path: str, scopes: Collection[str]) -> bool:
    return path in scopes or any(scope in scopes for scope in ancestors(path))


def ancestors(path: str) -> Iterator[str]:
    """The enclosing scopes, outermost first."""
    return (path[: found.start()] for found in _BOUNDARY.finditer(path))


def parent(path: str) -> str:
    return max(ancestors(path), key=len, default="")


def top(path: str) -> str:
    found = _BOUNDARY.search(path)
    return path[: found.start()] if found else path


def in_any_item(path: str) -> str:
    """Remove the item indexes, so that the same step in different items gets the same path."""
    return _ITEM.sub("[]", path)


def shown(path: str) -> str:
    """The path that users see: that of the task or call which this step is a part of."""
    return _TRAILING_PARTS.sub("", path)
