"""`ThreadService`: what one caller may do with conversations. Rights over a thread are those over its owner's runs."""

from collections.abc import AsyncIterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Literal, cast

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from hames.clock import iso_time
from hames.definitions.keywords import list_invalid
from hames.errors import NotFound, UsageError
from hames.journal.secrets import Secrets
from hames.journal.values import JsonObject, checked_json, require_label
from hames.runs.caller import Caller
from hames.runs.interface import ThreadInfo, ThreadMessage
from hames.runtime.engine import Engine
from hames.store.maintenance.erasure import erase_thread

if TYPE_CHECKING:
    from hames.agents.context.thread_index import ThreadIndex

MAX_IMPORTED = 10_000
MAX_FOUND = 1000
THREADS_PER_PAGE = 500


class ImportedMessage(BaseModel):
    model_config = ConfigDict(extra="forbid")

    role: Literal["user", "assistant"]
    content: str = Field(min_length=1, strict=True)
    name: str | None = Field(None, max_length=200, description="Who said it")
    at: datetime | None = Field(None, description="When; without an offset, in UTC")
    index: int | None = Field(None, description="Ignored, so that what was read from a thread can be imported")

    def to_block(self) -> JsonObject:
        at = self.at and iso_time(self.at.replace(tzinfo=self.at.tzinfo or UTC).timestamp())
        known = {"by_user": self.role == "user", "name": self.name, "at": at}
        return {"message": {"role": self.role, "content": self.content}} | {
            key: known[key] for key in known if known[key]
        }


_IMPORTED = TypeAdapter(Annotated[list[ImportedMessage], Field(max_length=MAX_IMPORTED)])


class ThreadService:
    """It implements `Threads`."""

    def __init__(self, engine: Engine, caller: Caller) -> None:
        self._engine = engine
        self._store = engine.store
        self._caller = caller

    async def page(self, user: str | None, after: str, limit: int, search: str = "") -> list[ThreadInfo]:
        caller = self._caller
        if not (user is None or caller.sees(user)):
            return []
        owner = user if caller.sees_all else caller.user
        rows = await self._store.threads.page(caller.tenant, owner, after, limit, search.strip())
        return [{"id": id, "user": owner} for id, owner in rows]

    async def find_all(self, user: str | None = None) -> AsyncIterator[ThreadInfo]:
        after = ""
        while page := await self.page(user, after, THREADS_PER_PAGE):
            for thread in page:
                yield thread
            after = page[-1]["id"]

    async def messages(self, id: str) -> list[ThreadMessage]:
        if await self._visible_owner(id) is None:
            return []
        return cast(list[ThreadMessage], await (await self._index(id)).messages())

    async def append(self, id: str, messages: Sequence[Mapping[str, object]]) -> None:
        owner = await self.required_owner(id)
        try:
            blocks = [message.to_block() for message in _IMPORTED.validate_python(messages)]
        except ValidationError as error:
            raise UsageError(f"the messages cannot be imported: {'; '.join(list_invalid(error)[:5])}") from None
        if blocks:
            secrets, caller = await self._secrets(), self._caller
            masked = list(map(secrets.mask, checked_json(blocks, "the messages")))
            nonce = self._engine.host.token()
            await self._store.threads.add_import(
                caller.tenant, id, masked, user=caller.user, expected_owner=owner, nonce=nonce
            )
            await (await self._index(id)).prepare()

    async def search(self, id: str, text: str, limit: int) -> list[ThreadMessage]:
        if not (isinstance(text, str) and 0 < limit <= MAX_FOUND):
            raise UsageError(f"search takes a text, and a limit from 1 to {MAX_FOUND:,}")
        if await self._visible_owner(id) is None or not text.strip():
            return []
        return cast(list[ThreadMessage], await (await self._index(id)).search(text, limit))

    async def delete(self, id: str) -> None:
        if owner := await self._visible_owner(id):
            self._caller.require_steering(owner)
            await erase_thread(self._store, self._caller.tenant, id)

    async def required_owner(self, thread: str) -> str | None:
        """The owner that the thread must have for the caller to add to it, or None if any will do.

        The store checks this as it adds, since a new thread becomes its first user's only then.
        """
        caller = self._caller
        require_label(thread, "a thread's name")
        if caller.steers_all:
            return None
        # Anyone else is refused by the store, in words that do not say whose the thread is.
        may_read = caller.via is None and caller.may("runs:read")
        if may_read and (owner := await self._store.owners.of_thread(caller.tenant, thread)):
            caller.require_steering(owner)
        return caller.user

    async def _visible_owner(self, id: str) -> str | None:
        owner = await self._store.owners.of_thread(self._caller.tenant, require_label(id, "a thread's name"))
        if owner and not self._caller.sees(owner):
            raise NotFound(f"there is no thread {id!r}")
        return owner

    async def _secrets(self) -> Secrets:
        return (await self._engine.catalog()).secrets

    async def _index(self, id: str) -> "ThreadIndex":
        from hames.agents.context.conversation import FiledBlocks  # Most processes run no agent.
        from hames.agents.context.thread_index import ThreadIndex

        secrets = await self._secrets()
        filed = FiledBlocks(self._store, secrets, self._caller.tenant, id)
        return ThreadIndex(self._engine.retrieval, filed, secrets)
