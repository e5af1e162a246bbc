"""Notifications that may be lost. Whoever listens also polls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hames.journal.values import Json

DUE = "due"  # some run needs a worker; any other topic is a run's uid


class Hints:
    def __init__(self) -> None:
        self._listeners: dict[str, list[Callable[[Json], object]]] = {}
        self.relay: Callable[[str, Json], None] | None = None  # carries hints to other processes

    def publish(self, topic: str, payload: Json = None) -> None:
        """On a run's topic, no payload means that it changed, and a payload is live output such as a token."""
        self.deliver(topic, payload)
        if self.relay:
            self.relay(topic, payload)

    def deliver(self, topic: str, payload: Json) -> None:
        for listener in self._listeners.get(topic, ()):
            listener(payload)

    @contextmanager
    def listen(self, topic: str, listener: Callable[[Json], object]) -> Iterator[None]:
        self._listeners.setdefault(topic, []).append(listener)
        try:
            yield
        finally:
            self._listeners[topic].remove(listener)
            if not self._listeners[topic]:
                del self._listeners[topic]
