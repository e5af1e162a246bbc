"""What a store needs from a database.

Statements are in PostgreSQL's dialect, limited to what SQLite can be made to follow: `$1` placeholders,
`column = ANY($1)` for a list, and `FOR UPDATE`, `FOR UPDATE SKIP LOCKED` or `FOR KEY SHARE`. Text that users or
models wrote is stored as BYTEA, since PostgreSQL's TEXT refuses NUL and lone surrogates.
"""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

T = TypeVar("T")
Row: TypeAlias = Sequence[Any]


class Transaction(Protocol):
    async def execute(self, sql: str, *args: Any) -> Sequence[Row]: ...

    async def execute_many(self, sql: str, rows: Iterable[Row]) -> None: ...

    async def execute_large(self, sql: str, *args: Any) -> None:
        """A statement with megabytes of data, which must not hold up the event loop."""

    async def execute_script(self, sql: str) -> None: ...


class Database(Protocol):
    dialect: str

    async def read(self, sql: str, *args: Any) -> Sequence[Row]:
        """A query that an index keeps short."""

    async def scan(self, sql: str, *args: Any) -> Sequence[Row]:
        """A query that may take long, and so stays off the event loop."""

    async def transact(self, work: Callable[[Transaction], Awaitable[T]]) -> T:
        """Run `work` and commit it with fsync. `work` awaits nothing but its transaction. One runs at a time."""

    async def close(self) -> None: ...


class NotificationChannel(Protocol):
    """Carries hints to the other processes that use the store."""

    async def start(self) -> None: ...

    async def close(self) -> None: ...


class Liveness(Protocol):
    """Which workers are alive. Only liveness rests on this: safety rests on the epoch that every append checks."""

    async def join(self, worker: str, lease_s: float) -> None: ...

    def renew(self, worker: str) -> None:
        """Called from a thread of its own, so that neither load nor a queue of appends delays it."""

    async def leave(self, worker: str) -> None: ...

    async def is_alive(self, worker: str, lease_s: float) -> bool: ...
