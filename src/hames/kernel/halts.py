"""The ways in which an execution of a run comes to a halt."""

from dataclasses import dataclass
from typing import TypeAlias

from hames.journal.events import Event
from hames.journal.values import Json, JsonObject

# How long effects in flight may continue after a cancel or Ctrl-C. An effect that is cut off is left in doubt.
EFFECT_GRACE_S = 10.0


@dataclass(frozen=True, slots=True)
class Finish:
    """The program has ended. A program may return a `Finish` instead of its output, to say why it stopped."""

    output: Json = None
    error: BaseException | None = None
    stop_reason: str | None = None


@dataclass(frozen=True, slots=True)
class Park:
    wake_at: float | None


@dataclass(frozen=True, slots=True)
class HandOver:
    """This worker gives up the run, usually because it is shutting down, and another worker continues it."""


@dataclass(frozen=True, slots=True)
class Continue:
    """The run goes on as a new generation, which starts with these fields in place of the current ones."""

    start: JsonObject


@dataclass(frozen=True, slots=True)
class Cancel:
    mail: Event


@dataclass(frozen=True, slots=True)
class Blocked:
    kind: str
    path: str
    shown: JsonObject


@dataclass(frozen=True, slots=True)
class Lost:
    """Nothing more can be recorded: another worker has the run, or the store refused an event."""

    error: BaseException | None = None


Halt: TypeAlias = Finish | Park | HandOver | Continue | Cancel | Blocked | Lost
