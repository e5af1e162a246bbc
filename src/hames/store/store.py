"""Opening a store: all the tables of one database, which share a group commit."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

from hames.clock import Clock
from hames.errors import UsageError
from hames.extras import needs_extra
from hames.journal.blobs import only
from hames.journal.values import JsonObject
from hames.store.archive.buckets import open_bucket
from hames.store.archive.bundles import Archive
from hames.store.commits import GroupCommit
from hames.store.drivers.database import Database, Liveness, NotificationChannel
from hames.store.drivers.liveness import FileLiveness, MemoryLiveness
from hames.store.drivers.schema import migrate
from hames.store.drivers.sqlite import SqliteDatabase
from hames.store.notifications.hub import Notifications
from hames.store.notifications.sockets import SocketChannel
from hames.store.probe import StoreProbe
from hames.store.records import RunRecord
from hames.store.tables.awaited_hosts import AwaitedHosts
from hames.store.tables.blobs import Blobs, Owners
from hames.store.tables.budgets import Budgets
from hames.store.tables.effect_keys import EffectKeys
from hames.store.tables.evals import EvalTable
from hames.store.tables.inbox import Inbox
from hames.store.tables.journals import Journals
from hames.store.tables.keys import Keys
from hames.store.tables.rollouts import RolloutTable
from hames.store.tables.runs import RunTable
from hames.store.tables.shared import SharedValues
from hames.store.tables.synced_runs import SyncedRuns
from hames.store.tables.threads import ThreadTable

if TYPE_CHECKING:
    from hames.definitions.settings import ArchiveSettings

IN_MEMORY = "sqlite:///:memory:"
POSTGRES_SCHEMES = ("postgresql://", "postgres://")
CLOSE_GRACE_S = 10


class Store:
    def __init__(self, database: Database, liveness: Liveness, clock: Clock) -> None:
        self.database = database
        self.liveness = liveness
        self.commits = GroupCommit(database)
        self.notifications = Notifications()
        self.runs = RunTable(database, self.commits, clock)
        self.archive = Archive(database)
        self.journals = Journals(database, self.commits, self.archive)
        self.inbox = Inbox(database, self.commits)
        self.blobs = Blobs(database, self.commits, self.archive)
        self.effect_keys = EffectKeys(database, self.commits)
        self.budgets = Budgets(database, self.commits)
        self.shared = SharedValues(database, self.commits, clock)
        self.keys = Keys(database, self.commits, clock)
        self.owners = Owners(database, self.commits)
        self.threads = ThreadTable(database, self.commits)
        self.evals = EvalTable(database, self.commits)
        self.rollouts = RolloutTable(database, self.commits)
        self.synced_runs = SyncedRuns(self.runs, self.commits)
        self.awaited_hosts = AwaitedHosts(database, self.commits)
        self.probe = StoreProbe(database, self.commits)
        self.channel: NotificationChannel | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def open_waits(self, run: RunRecord) -> list[JsonObject]:
        summary = only(await self.journals.summary(run), "waits")
        waits: list[JsonObject] = (await self.blobs.restore(run.tenant, summary))["waits"]
        return waits

    async def close(self) -> None:
        await self.commits.close(CLOSE_GRACE_S)
        if self.channel:
            await self.channel.close()
        await self.database.close()


async def open_store(url: str, folder: Path, clock: Clock, archive: "ArchiveSettings | None" = None) -> Store:
    """Open a store and bring its schema up to date. Relative paths start at `folder`."""
    store = (
        await _connect_postgres(url, clock) if url.startswith(POSTGRES_SCHEMES) else _connect_sqlite(url, folder, clock)
    )
    if archive and archive.url:
        store.archive.open_bucket = partial(open_bucket, archive, folder)
    try:
        await migrate(store.database, store.commits, liveness=store.liveness)
        if store.channel:
            await store.channel.start()
    except BaseException:
        await store.close()
        raise
    return store


def sqlite_file(url: str, folder: Path) -> Path | None:
    is_file = url.startswith("sqlite:///") and url != IN_MEMORY
    return (folder / url.removeprefix("sqlite:///")).resolve() if is_file else None


async def _connect_postgres(url: str, clock: Clock) -> Store:
    with needs_extra("postgres", "A PostgreSQL store"):
        from hames.store.drivers.leases import LeaseLiveness
        from hames.store.drivers.postgres import PostgresDatabase
        from hames.store.notifications.postgres import PostgresChannel
    database = PostgresDatabase(url)
    await database.connect()
    store = Store(database, LeaseLiveness(database, url), clock)
    store.channel = PostgresChannel(url, store.notifications)
    return store


def _connect_sqlite(url: str, folder: Path, clock: Clock) -> Store:
    if url == IN_MEMORY:
        return Store(SqliteDatabase(None), MemoryLiveness(), clock)
    if path := sqlite_file(url, folder):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot open the store {path}: {error}", code="bad_store") from error
        workers = path.with_name(f"{path.name}-workers")
        store = Store(SqliteDatabase(path), FileLiveness(workers), clock)
        store.channel = SocketChannel(store.notifications, workers)
        return store
    raise UsageError("the store's URL must start with sqlite:/// or postgresql://", code="bad_store")
