"""What `runtime.knowledge(name)` and `runtime.memory(user)` give, here or behind a server."""

from collections.abc import Callable, Sequence

from hames.retrieval.results import Fact, Found, IndexReport
from hames.runs.retrieval import OnProgress, Retrieving


class KnowledgeBase:
    """A folder of documents that hames.toml names under `[knowledge]`."""

    def __init__(self, service: Callable[[], Retrieving], name: str) -> None:
        self.name = name
        self._service = service

    def __repr__(self) -> str:
        return f"KnowledgeBase({self.name!r})"

    async def index(self, *, progress: OnProgress | None = None) -> IndexReport:
        """Bring the index up to date with the folder. `progress` is called with the report so far."""
        return await self._service().index(self.name, lambda report: progress and progress(report.copy()))

    async def search(self, text: str, limit: int = 5) -> list[Found]:
        """Passages, best first, with `id`, `source`, `page`, `heading` and `text`."""
        return await self._service().search(self.name, text, limit)


class UserMemory:
    """What agents with `memory = "user"` remember about one user."""

    def __init__(self, service: Callable[[], Retrieving], user: str) -> None:
        self.user = user
        self._service = service

    def __repr__(self) -> str:
        return f"UserMemory({self.user!r})"

    async def add(self, text: str, *, replaces: str | Sequence[str] = ()) -> Fact:
        """`replaces` names facts that no longer hold, by their ids or their texts."""
        return await self._service().remember(self.user, text, [replaces] if isinstance(replaces, str) else replaces)

    async def forget(self, fact: str | Fact) -> bool:
        """Delete a fact, given as itself, its id or its exact text. Gives False if there was none."""
        return await self._service().forget(self.user, fact["id"] if isinstance(fact, dict) else fact)

    async def list(self) -> list[Fact]:
        """Facts, oldest first, with `id`, `text` and `at`."""
        return await self._service().facts(self.user)
