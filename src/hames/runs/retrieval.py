"""What one caller may do with knowledge bases and with users' memories, here or over HTTP.

- Searching a base needs its own `permission`, if it has one. Indexing it needs `knowledge:index` too.
- Reading another user's memory needs `runs:read`, and changing it `runs:manage`, even at this machine.
"""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol, TypeAlias, cast

from hames.errors import Forbidden, UsageError
from hames.journal.values import checked_json, require_label
from hames.retrieval.results import Fact, Found, IndexReport

if TYPE_CHECKING:
    from hames.retrieval.knowledge import Knowledge
    from hames.retrieval.memory import UserMemory
    from hames.runs.caller import Caller
    from hames.runs.connection import Connection
    from hames.runtime.engine import Engine

OnProgress: TypeAlias = Callable[[IndexReport], object]


class Retrieving(Protocol):
    async def bases(self) -> list[str]:
        """The knowledge bases that the caller may search."""

    async def index(self, name: str, progress: OnProgress) -> IndexReport: ...

    async def search(self, name: str, text: str, limit: int) -> list[Found]: ...

    async def facts(self, user: str) -> list[Fact]: ...

    async def remember(self, user: str, text: str, replaces: Sequence[str]) -> Fact: ...

    async def forget(self, user: str, fact: str) -> bool: ...


class RetrievalService:
    """It implements `Retrieving`."""

    def __init__(self, engine: "Engine", caller: "Caller") -> None:
        self._engine = engine
        self._caller = caller

    async def bases(self) -> list[str]:
        from hames.retrieval.knowledge import Knowledge  # Most processes read no documents.

        bases = (Knowledge(self._engine.retrieval, name) for name in self._engine.settings.knowledge)
        return [base.name for base in bases if base.admits(self._caller.tenant, self._caller.may)]

    async def index(self, name: str, progress: OnProgress, wait_s: float = math.inf) -> IndexReport:
        knowledge = self._knowledge(name)
        self._caller.require("knowledge:index")
        return await knowledge.index(progress, wait_s)

    async def search(self, name: str, text: str, limit: int) -> list[Found]:
        return [passage for _, passage in await self._knowledge(name).search(text, limit)]

    async def facts(self, user: str) -> list[Fact]:
        return await self._memory(user, "runs:read", "runs:manage").facts()

    async def remember(self, user: str, text: str, replaces: Sequence[str]) -> Fact:
        memory, secrets = self._memory(user, "runs:manage"), (await self._engine.catalog()).secrets
        return await memory.add(secrets.redact(text), replaces)

    async def forget(self, user: str, fact: str) -> bool:
        return await self._memory(user, "runs:manage").forget(fact)

    def _knowledge(self, name: str) -> "Knowledge":
        from hames.retrieval.knowledge import Knowledge

        knowledge = Knowledge(self._engine.retrieval, name)
        knowledge.require(self._caller.tenant, self._caller.may)
        return knowledge

    def _memory(self, user: str, *for_others: str) -> "UserMemory":
        from hames.retrieval.memory import UserMemory

        caller = self._caller
        if require_label(user, "a user's name") != caller.user and (caller.via or not any(map(caller.may, for_others))):
            raise Forbidden(f"for another user's memory, this needs the permission {' or '.join(for_others)}")
        return UserMemory(self._engine.retrieval, self._caller.tenant, user)


class RemoteRetrieval:
    """It implements `Retrieving`."""

    def __init__(self, http: "Connection") -> None:
        self._http = http

    async def bases(self) -> list[str]:
        return [base["name"] async for base in self._http.items(["knowledge"])]

    async def index(self, name: str, progress: OnProgress) -> IndexReport:
        """The server answers after some seconds with what it has done so far, and is then asked again."""
        indexed = removed = 0
        while True:
            report = cast(IndexReport, await self._http.json("POST", ["knowledge", name, "index"]))
            indexed, removed = indexed + report["indexed"], removed + report["removed"]
            report |= {"indexed": indexed, "removed": removed}
            if report["done"]:
                return report
            progress(report)

    async def search(self, name: str, text: str, limit: int) -> list[Found]:
        body = checked_json({"text": text, "limit": limit}, "the search")
        return list((await self._http.json("POST", ["knowledge", name, "search"], body))["items"])

    async def facts(self, user: str) -> list[Fact]:
        return [fact async for fact in self._http.items(["memory", require_label(user, "a user's name")])]

    async def remember(self, user: str, text: str, replaces: Sequence[str]) -> Fact:
        body = checked_json({"text": text, "replaces": replaces}, "the fact")
        return cast(Fact, await self._http.json("POST", ["memory", require_label(user, "a user's name")], body))

    async def forget(self, user: str, fact: str) -> bool:
        if not (isinstance(fact, str) and fact):
            raise UsageError("name a fact by its id or its text")
        path = ["memory", require_label(user, "a user's name"), fact]
        return bool((await self._http.json("DELETE", path))["forgotten"])
