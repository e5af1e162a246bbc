"""Publishing and listening to notifications within one process. A channel forwards them to other processes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hames.journal.values import Json

# Any other topic is a run's uid.
DUE = "due"  # Some run needs a worker.
ALERT = "alert"


class Notifications:
    def __init__(self) -> None:
        self._listeners: dict[str, list[Callable[[Json], object]]] = {}
        self._watched: list[str] = []
        self.always_watched = False  # On a server, a watcher may join during a step, or through another process.
        self.on_published: dict[str, Callable[[Json], None]] = {}  # By topic. Other processes do not trigger these.
        self.forward: Callable[[str, Json], None] | None = None  # It sends notifications to other processes.

    def publish(self, topic: str, payload: Json = None) -> None:
        """On a run's topic, no payload means that it changed, and a payload is live output such as a token."""
        self.deliver(topic, payload)
        if topic in self.on_published:
            self.on_published[topic](payload)
        if self.forward:
            self.forward(topic, payload)

    def alert(self, name: str, severity: str, subject: str, message: str, *, resolved: bool = False) -> None:
        """Raise or resolve a built-in alert. `subject` becomes a metric label, so it must not name a run."""
        self.publish(
            ALERT, {"name": name, "severity": severity, "subject": subject, "message": message, "resolved": resolved}
        )

    def deliver(self, topic: str, payload: Json) -> None:
        for listener in self._listeners.get(topic, ()):
            listener(payload)

    def is_watched(self, topic: str) -> bool:
        """Whether anyone may be listening for live output on this topic."""
        return self.always_watched or topic in self._watched

    @contextmanager
    def listen(self, topic: str, listener: Callable[[Json], object], *, live: bool = False) -> Iterator[None]:
        """With `live`, the listener wants live output as well as notice of changes."""
        self._listeners.setdefault(topic, []).append(listener)
        if live:
            self._watched.append(topic)
        try:
            yield
        finally:
            if live:
                self._watched.remove(topic)
            self._listeners[topic].remove(listener)
            if not self._listeners[topic]:
                del self._listeners[topic]
