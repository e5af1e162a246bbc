"""A store: the tables over one database, sharing its commits."""

from pathlib import Path

from hames.clock import Clock
from hames.errors import UsageError
from hames.store.blobs import Blobs
from hames.store.commits import GroupCommit
from hames.store.database import Database, Presence
from hames.store.effect_keys import EffectKeys
from hames.store.hints import Hints
from hames.store.inbox import Inbox
from hames.store.journals import Journals
from hames.store.keys import Keys
from hames.store.owners import Owners
from hames.store.presence import FilePresence, MemoryPresence
from hames.store.relay import LocalRelay
from hames.store.runs import RunTable
from hames.store.schema import migrate
from hames.store.shared import SharedValues
from hames.store.sqlite import SqliteDatabase

IN_MEMORY = "sqlite:///:memory:"
CLOSE_GRACE_S = 10


class Store:
    def __init__(self, database: Database, presence: Presence, clock: Clock) -> None:
        self.database = database
        self.presence = presence
        self.commits = GroupCommit(database)
        self.hints = Hints()
        self.runs = RunTable(database, self.commits)
        self.journals = Journals(database, self.commits)
        self.inbox = Inbox(database, self.commits)
        self.blobs = Blobs(database, self.commits)
        self.effect_keys = EffectKeys(self.commits)
        self.shared = SharedValues(database, self.commits, clock)
        self.keys = Keys(database, self.commits, clock)
        self.owners = Owners(database, self.commits)
        self.relay: LocalRelay | None = None

    async def close(self) -> None:
        await self.commits.close(CLOSE_GRACE_S)
        if self.relay:
            await self.relay.close()
        await self.database.close()


async def open_store(url: str, folder: Path, clock: Clock) -> Store:
    """Open a store and bring its schema up to date. A relative SQLite path starts at `folder`."""
    store = _connect(url, folder, clock)
    try:
        await migrate(store.database, store.commits)
        if store.relay:
            await store.relay.start()
    except BaseException:
        await store.close()
        raise
    return store


def _connect(url: str, folder: Path, clock: Clock) -> Store:
    if url == IN_MEMORY:
        return Store(SqliteDatabase(None), MemoryPresence(), clock)
    if url.startswith("sqlite:///"):
        path = (folder / url.removeprefix("sqlite:///")).resolve()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot open the store {path}: {error}", code="bad_store") from error
        workers = path.with_name(f"{path.name}-workers")
        store = Store(SqliteDatabase(path), FilePresence(workers), clock)
        store.relay = LocalRelay(store.hints, workers)
        return store
    raise UsageError("the store's URL must start with sqlite:/// or postgresql://", code="bad_store")
