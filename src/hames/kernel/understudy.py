"""Something that may answer for a run's steps, as a recording does in a replay, a fork or an eval."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from hames.journal.events import Event
from hames.journal.values import JsonObject
from hames.kernel.steps import Step

if TYPE_CHECKING:
    from hames.kernel.scope import Scope


@dataclass(frozen=True, slots=True)
class Asking:
    """A step or a wait that has no outcome yet."""

    scope: "Scope"
    path: str
    type: str
    request: JsonObject
    step: Step | None  # None for a wait


class Understudy(Protocol):
    async def consider(self, asking: Asking) -> None:
        """Record an outcome at its path, or return without one to let it go ahead."""

    def excuses(self, asked: Event) -> bool:
        """Whether this recorded request keeps its outcome, although the program now makes another."""
