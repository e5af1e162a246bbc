"""Notifications that may be lost. Whoever listens also polls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hames.journal.values import Json

# Any other topic is a run's uid.
DUE = "due"  # some run needs a worker
ALERT = "alert"


class Notifications:
    def __init__(self) -> None:
        self._listeners: dict[str, list[Callable[[Json], object]]] = {}
        self._watched: list[str] = []
        self.always_watched = False  # on a server, a watcher may come in the middle of a step, or in another process
        self.on_published: dict[str, Callable[[Json], None]] = {}  # by topic; it hears this process's hints alone
        self.forward: Callable[[str, Json], None] | None = None  # carries hints to other processes

    def publish(self, topic: str, payload: Json = None) -> None:
        """On a run's topic, no payload means that it changed, and a payload is live output such as a token."""
        self.deliver(topic, payload)
        if topic in self.on_published:
            self.on_published[topic](payload)
        if self.forward:
            self.forward(topic, payload)

    def alert(self, name: str, severity: str, subject: str, message: str, *, resolved: bool = False) -> None:
        """Raise or resolve one of the runtime's own alerts. Its subject is a metric's label, so it names no run."""
        self.publish(
            ALERT, {"name": name, "severity": severity, "subject": subject, "message": message, "resolved": resolved}
        )

    def deliver(self, topic: str, payload: Json) -> None:
        for listener in self._listeners.get(topic, ()):
            listener(payload)

    def is_watched(self, topic: str) -> bool:
        """Whether live output is worth making."""
        return self.always_watched or topic in self._watched

    @contextmanager
    def listen(self, topic: str, listener: Callable[[Json], object], *, live: bool = False) -> Iterator[None]:
        """With `live`, the listener wants live output, and not only to hear of changes."""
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
