"""`hames.Client`: a runtime's methods, against a server."""

import copy
from collections.abc import Sequence
from typing import Self, TypeVar

from hames.api.session import Session, StartRequest, checked_roles, for_a_tool
from hames.definitions.base import label_of
from hames.journal.values import require_label
from hames.runs.connection import Connection, Pool, require_usable
from hames.runs.interface import Started
from hames.runs.minted import DEFAULT_LIFE_S
from hames.runs.remote import RemoteRuns
from hames.runtime.python_workflow import PythonWorkflow
from hames.tools.python import PythonTool

T = TypeVar("T")


class Client(Session):
    """A workflow, agent or tool that is passed as an object stands for the server's one of that name.

    Inside `async with`, requests share their connections. It works without that too.
    """

    def __init__(self, url: str, key: str) -> None:
        require_usable(url, key, "url", "key")
        self._url = url
        self._key = key
        self._pool = Pool()
        self._acting: tuple[str, Sequence[str]] | tuple[()] = ()

    def __repr__(self) -> str:
        return f"Client({self._url!r})"

    async def __aenter__(self) -> Self:
        await self._pool.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._pool.__aexit__()

    def acting_as(self, user: str, roles: Sequence[str] = ()) -> Session:
        """An end user of the application, with some of the key's roles. The key needs the permission `users:act`."""
        acting = copy.copy(self)
        acting._acting = require_label(user, "a user's name"), checked_roles(roles)
        return acting

    async def mint_key(self, user: str, roles: Sequence[str], *, expires_in: float = DEFAULT_LIFE_S) -> str:
        """A key with which one end user's page may call the server, for so many seconds. It needs `users:act`."""
        asked = {"user": user, "roles": list(checked_roles(roles)), "expires_in": expires_in}
        http = Connection(self._pool, self._url, self._key, *self._acting)
        return str((await http.json("POST", ["keys"], asked))["key"])

    def _runs(self) -> RemoteRuns:
        return RemoteRuns(Connection(self._pool, self._url, self._key, *self._acting))

    async def _start(self, request: StartRequest, *, is_awaited: bool) -> Started:
        target, options = request.target, request.options
        if not isinstance(target, str):
            named = target if isinstance(target, PythonWorkflow) else target.spec
            name = label_of(named.name, named.version)
        if isinstance(target, PythonTool):
            return await self._runs().call_tool(name, request.params or {}, **for_a_tool(options))
        return await self._runs().start(
            target if isinstance(target, str) else name, request.params, message=request.message, **options
        )
