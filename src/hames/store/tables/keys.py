"""API keys. A key is 256 random bits, so a fast hash protects it as well as a slow one would."""

import hashlib
import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hames.clock import Clock
from hames.errors import NotFound
from hames.store.commits import GroupCommit
from hames.store.drivers.database import Database, Transaction
from hames.store.tables.base import Table

_FIRST_ID = "first"


@dataclass(frozen=True, slots=True)
class Key:
    id: str
    tenant: str
    user: str
    roles: tuple[str, ...]
    created_at: float
    revoked_at: float | None


class Keys(Table):
    def __init__(self, database: Database, commits: GroupCommit, clock: Clock) -> None:
        super().__init__(database, commits)
        self._clock = clock

    async def create(self, tenant: str, user: str, roles: Sequence[str]) -> str:
        """Return the new key's text. Only its hash is stored, so the text cannot be recovered."""
        while not (text := await self._insert(secrets.token_hex(5), tenant, user, roles)):
            pass
        return text

    async def create_first(self, tenant: str, user: str, roles: Sequence[str]) -> str | None:
        """Return None if the store has ever had a key. If processes start together, only one gets the key."""
        if await self._database.read("SELECT 1 FROM api_keys LIMIT 1"):
            return None
        return await self._insert(_FIRST_ID, tenant, user, roles)

    async def find(self, text: str) -> Key | None:
        """The key with this text, unless it is revoked."""
        return next(iter(await self._select("digest = $1 AND revoked_at IS NULL", _digest(text))), None)

    async def with_id(self, id: str) -> Key | None:
        """The key with this id, unless it is revoked."""
        return next(iter(await self._select("id = $1 AND revoked_at IS NULL", id)), None)

    async def all(self, tenant: str | None = None) -> list[Key]:
        return await self._select("tenant = COALESCE($1, tenant) ORDER BY created_at", tenant)

    async def roles_of_holder(self, id: str) -> set[str] | None:
        """The roles on all unrevoked keys of this key's user, so that replacing a key removes no role.

        Return None if this store never had the key.
        """
        keys = await self._select("(tenant, username) = (SELECT tenant, username FROM api_keys WHERE id = $1)", id)
        return {role for key in keys if key.revoked_at is None for role in key.roles} if keys else None

    async def revoke(self, id: str) -> None:
        sql = "UPDATE api_keys SET revoked_at = COALESCE(revoked_at, $2) WHERE id = $1 RETURNING id"
        if not await self._commits.execute(sql, id, self._clock.now()):
            raise NotFound(f"there is no key with the id {id!r}; `hames keys list` shows the ids")

    async def _insert(self, id: str, tenant: str, user: str, roles: Sequence[str]) -> str | None:
        """Return the key's text, or None if the id is taken."""
        text = f"hames_{id}_{secrets.token_hex(32)}"

        async def work(transaction: Transaction) -> str | None:
            await transaction.execute(
                "INSERT INTO api_keys VALUES ($1, $2, $3, $4, $5, $6, NULL) ON CONFLICT DO NOTHING",
                *(id, _digest(text), tenant, user, json.dumps(list(roles)), self._clock.now()),
            )
            stored = await transaction.execute("SELECT 1 FROM api_keys WHERE digest = $1", _digest(text))
            return text if stored else None

        return await self._commits.write(work)

    async def _select(self, where: str, *args: Any) -> list[Key]:
        rows = await self._database.read(
            f"SELECT id, tenant, username, roles, created_at, revoked_at FROM api_keys WHERE {where}", *args
        )
        return [Key(id, tenant, user, tuple(json.loads(roles)), *times) for id, tenant, user, roles, *times in rows]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
