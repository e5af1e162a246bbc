"""What the dispatcher needs to know about programs. The runtime supplies it."""

from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from hames.journal.blobs import Blob
from hames.journal.events import Event
from hames.journal.secrets import Secrets
from hames.journal.values import Json, JsonObject
from hames.kernel.scope import Body
from hames.store.records import RunRecord


@dataclass(frozen=True, slots=True)
class Caller:
    """Who asks. The default is the person at this machine, who may do everything."""

    user: str = "local"
    tenant: str = "default"
    roles: tuple[str, ...] = ()
    permissions: tuple[str, ...] = ("*",)
    via: str | None = None  # the user of the application's key that acts for them

    def authorship(self) -> JsonObject:
        """How the record names who did something."""
        return {"by": self.user} if self.via is None else {"by": self.user, "via": self.via}


Code: TypeAlias = object  # a Python workflow or agent, in whatever form `Programs` wants it


@dataclass(slots=True)
class NewRun:
    """A checked request to start a run."""

    name: str
    kind: str  # workflow, agent, python or tool
    snapshot: str
    request: JsonObject  # params and message
    caller: Caller = field(default_factory=Caller)
    id: str | None = None
    thread: str | None = None
    thread_owner: str | None = None  # whose the thread must be, if that matters
    version: str | None = None
    tasks: list[str] = field(default_factory=list)  # those that a workflow file declares
    context: JsonObject = field(default_factory=dict)  # recorded with the start, but no part of the request
    files: list[Blob] = field(default_factory=list)  # those that the request names and the store lacks
    inherited: list[Event] = field(default_factory=list)  # a fork's events after its start, ready to store
    bound: Code | None = None  # the object that it is started with
    is_private: bool = False  # that object is not the project's, so no other worker may use the project's for it


@dataclass(frozen=True, slots=True)
class Program:
    body: Body[Json]
    secrets: Secrets = field(default_factory=Secrets)


class Programs(Protocol):
    async def load(self, run: RunRecord) -> Program:
        """The program of a run, on the definitions that it started with. A `UsageError` blocks the run."""

    def python_names(self) -> list[str]:
        """The names under which this process has code for a run that was started with a Python object."""

    async def secrets_of(self, run: RunRecord) -> Secrets: ...

    async def output_schema(self, run: RunRecord, tool: str) -> JsonObject | None:
        """What the output of one of the run's tools must fit."""
