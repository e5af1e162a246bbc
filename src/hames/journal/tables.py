"""What one generation of a run has recorded, indexed for lookup. `RunState` fills it from events."""

from collections import Counter

from hames.journal.events import Event
from hames.journal.values import JsonObject


class Tables:
    def __init__(self) -> None:
        self.outcomes: dict[str, Event] = {}
        self.requests: dict[str, Event] = {}  # The event that holds each step's request.
        self.intents: dict[str, Event] = {}  # Only the open intents.
        self.effects: dict[str, int] = {}  # The effects that a resume must reach again, with their intent's seq.
        self.scopes: dict[str, Event] = {}  # Every scope that has started.
        self.waits: dict[str, Event] = {}  # Only the open waits.
        self.signals: dict[int, Event] = {}  # Consumed ones too, since the loser of a race gives its signal back.
        self.retries: dict[str, list[Event]] = {}
        self.notes: dict[str, list[Event]] = {}  # By their type.
        self.tasks: dict[str, str] = {}
        self.sagas: dict[str, Event] = {}  # The scopes that are sagas.
        self.redone: Counter[str] = Counter()  # How often each effect or child's start was forgotten after an undo.
        self.revisable: set[str] = set()  # These steps are taken again if their request has changed.
        self.children: dict[str, JsonObject] = {}  # The output of each step that started a child run.
        self.child_ends: dict[str, Event] = {}  # The latest news of each child, by its id.
        self.ended: Event | None = None

    @property
    def open_sagas(self) -> list[str]:
        return [path for path in self.sagas if path not in self.outcomes]

    def status_of_child(self, id: str) -> str | None:
        """How the child last ended, as far as this run has heard."""
        return self.child_ends[id].data["status"] if id in self.child_ends else None
