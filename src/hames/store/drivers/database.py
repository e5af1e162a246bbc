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
        """Execute a statement with megabytes of data without blocking the event loop."""

    async def execute_script(self, sql: str) -> None: ...


class Database(Protocol):
    dialect: str

    async def read(self, sql: str, *args: Any) -> Sequence[Row]:
        """Run a query that is fast because it uses an index."""

    async def scan(self, sql: str, *args: Any) -> Sequence[Row]:
        """Run a query that may be slow, without blocking the event loop."""

    async def transact(self, work: Callable[[Transaction], Awaitable[T]]) -> T:
        """Run `work` and commit with fsync. `work` may await only its transaction. Only one may run at a time."""

    async def close(self) -> None: ...


class NotificationChannel(Protocol):
    """Carries notifications to the other processes that use the store."""

    async def start(self) -> None: ...

    async def close(self) -> None: ...


class Liveness(Protocol):
    """Tells which workers are alive. The journal does not depend on this, since every append checks its epoch."""

    async def join(self, worker: str, lease_s: float) -> None: ...

    def renew(self, worker: str) -> None:
        """Called from the heartbeat's thread, so that neither load nor queued appends delay it."""

    async def leave(self, worker: str) -> None: ...

    async def is_alive(self, worker: str, lease_s: float) -> bool: ...

    async def may_go_on(self, worker: str) -> bool:
        """Whether the worker may still act. A frozen one may, but only its own machine can tell it from a dead one."""

    async def has_workers(self) -> bool:
        """Whether any worker, of any release, is using the store."""
