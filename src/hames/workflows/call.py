"""What a task's type is handed to do its work."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from hames.definitions.templating.engine import as_text
from hames.definitions.workflows_graph import Graph
from hames.definitions.workflows_tasks import Task
from hames.journal.values import JsonObject
from hames.kernel.scope import Scope
from hames.services import Services

T = TypeVar("T", bound=Task, covariant=True)

STEP = ":call"  # a part of its task, so errors and waits show the task's own path


@dataclass(slots=True)
class Call(Generic[T]):
    services: Services
    scope: Scope
    graph: Graph
    task: T
    given: JsonObject  # the task's `inputs`, rendered; they are data from here on

    def text(self, key: str) -> str | None:
        return None if getattr(self.task, key) is None else as_text(self.given[key])
