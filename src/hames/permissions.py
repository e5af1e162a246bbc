"""A permission is text such as `orders:read`. A grant may be a glob, such as `orders:*`."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

EVERYTHING = "*"


def allows(granted: Iterable[str], permission: str) -> bool:
    return any(grant == EVERYTHING or fnmatchcase(permission, grant) for grant in granted)
