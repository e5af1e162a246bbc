"""The state of a run, as a pure fold over its events.

- A path has at most one outcome. An outcome closes the path's intent and its wait.
- Mail (a signal, answer, cancel or retry) stays until a later event says that it consumed the mail.
- An ended run keeps only its `in_doubt` waits.
- A retry forgets the failure that ended the scope, and later failures that nothing handled. It keeps earlier ones.
- A new generation forgets everything but the spending and the unread signals.
"""

from collections.abc import Callable, Iterable
from itertools import chain

from hames.journal import paths, sagas
from hames.journal.events import START, Event, Kind
from hames.journal.retries import unhandled
from hames.journal.spending import NOTHING_SPENT, Spending
from hames.journal.tables import Tables
from hames.journal.values import NO_USAGE, JsonObject, Usage


class RunState(Tables):
    def __init__(self, events: Iterable[Event] = ()) -> None:
        super().__init__()
        self.status = "queued"
        self.started: Event  # The first event of the current generation.
        self.mail: dict[int, Event] = {}  # Mail that is not yet consumed, in order of arrival.
        self.charges: list[tuple[str, Usage]] = []
        self.usage = NO_USAGE
        self.spent = NOTHING_SPENT
        self.declares_tasks = False
        for event in events:
            self.apply(event)

    @property
    def generation(self) -> int:
        return int(self.started.data.get("generation", 1))

    @property
    def inherited(self) -> int:
        """How many of the first events a fork has taken over from its source."""
        return int(self.started.data["fork"]["inherited"]) if "fork" in self.started.data else 0

    def apply(self, event: Event) -> None:
        if "mail" in event.data:
            self.mail.pop(event.data["mail"], None)
        if handler := _HANDLERS.get(event.kind):
            handler(self, event)

    def _start(self, event: Event) -> None:
        self.started, self.status = event, "running"
        self.tasks = dict.fromkeys(event.data.get("tasks", ()), "pending")
        self.declares_tasks = bool(self.tasks)

    def _continue(self, event: Event) -> None:
        Tables.__init__(self)
        self._start(event)
        self.signals = {seq: self.mail[seq] for seq in event.data["unread"]}
        self.mail = dict(self.signals)
        self.usage = Usage(**event.data["usage"])
        self.charges = [("", self.usage)]
        self.spent = Spending.of(event.data)

    def _resume(self, event: Event) -> None:
        self.status = "running"

    def _park(self, event: Event) -> None:
        self.status = event.data["status"]

    def _end(self, event: Event) -> None:
        self.ended, self.status = event, event.data["status"]
        self.waits = {path: wait for path, wait in self.waits.items() if wait.data["kind"] == "in_doubt"}

    def _start_scope(self, event: Event) -> None:
        self.scopes[event.path] = event
        if event.data["type"] == "saga":
            self.sagas[event.path] = event
        elif "of" in event.data and event.path.startswith(paths.UNDO):
            self.tasks[event.path] = "running"
        self._set_task_status(event, "running")

    def _finish_scope(self, event: Event) -> None:
        self.outcomes[event.path] = event
        self.waits.pop(event.path, None)
        self._set_task_status(event, event.data.get("status", "failed"))

    def _intend(self, event: Event) -> None:
        self.intents[event.path] = self.requests[event.path] = event
        self.effects.setdefault(event.path, event.seq)
        self._set_task_status(event, "running")

    def _withdraw(self, event: Event) -> None:
        for table in (self.intents, self.requests, self.waits, self.effects):
            table.pop(event.path, None)
        if event.path in self.revisable:
            self.revisable.remove(event.path)
            self.outcomes.pop(event.path, None)
            if self.children.pop(event.path, None):
                self.redone[event.path] += 1
        if "usage" in event.data:
            self._charge(event)

    def _charge(self, event: Event) -> None:
        charge = Usage(**event.data["usage"])
        self.charges.append((event.path, charge))
        self.usage += charge
        if event.seq >= self.inherited:
            self.spent = self.spent.plus(charge)

    def _finish_step(self, event: Event) -> None:
        path, data = event.path, event.data
        self.outcomes[path] = event
        self.requests.setdefault(path, event)
        self.intents.pop(path, None)
        self.waits.pop(path, None)
        if "usage" in data:
            self._charge(event)
        if data.get("type") == START and "output" in data:
            self.children[path], self.effects[path] = data["output"], event.seq
        if "error" in data and not data["error"].get("happened"):
            self.effects.pop(path, None)
        self._set_task_status(event, "failed" if "error" in data else "succeeded")

    def _open_wait(self, event: Event) -> None:
        self.waits[event.path] = event
        if "type" in event.data:
            self.requests[event.path] = event
            self._set_task_status(event, "running")

    def _close_wait(self, event: Event) -> None:
        if self.requests.get(event.path) is self.waits.pop(event.path, None):
            self.requests.pop(event.path, None)
        if (seq := event.data.get("returns")) is not None:
            del self.outcomes[event.path]
            self.requests.pop(event.path, None)
            self.mail = dict(sorted((self.mail | {seq: self.signals[seq]}).items()))

    def _receive(self, event: Event) -> None:
        self.mail[event.seq] = event

    def _receive_signal(self, event: Event) -> None:
        self.mail[event.seq] = self.signals[event.seq] = event

    def _hear_of_child(self, event: Event) -> None:
        self.child_ends[event.data["id"]] = event

    def _note(self, event: Event) -> None:
        self.notes.setdefault(event.data["type"], []).append(event)
        if event.data["type"] == "undone":
            sagas.forget_undone(self, set(event.data["data"]["paths"]), event.path)

    def _retry(self, event: Event) -> None:
        plans = sagas.plans_to_reset(self, event) if self.sagas else []
        if event.path and event.path in self.waits:  # Only a failed undo waits at its scope's own path.
            del self.waits[event.path]
            sagas.forget_rejections(self, event.path)
        self.retries.setdefault(event.path, []).append(event)
        if not event.path:
            self.ended, self.status = None, "running"
            # A cancel that came too late to stop the run must not stop its retry.
            self.mail = {
                seq: mail
                for seq, mail in self.mail.items()
                if seq > event.data["mail"] or mail.kind not in (Kind.CANCEL, Kind.RETRY)
            }
            live = self.outcomes.keys() | self.intents.keys()
            self.requests = {path: request for path, request in self.requests.items() if path in live}
        if cause := self._cause(event.data["error"]):
            self._forget_failures(event.path, cause)
        for plan in plans:
            sagas.reset(self, plan)

    def _cause(self, error: JsonObject) -> Event | None:
        return self.outcomes.get(error["path"])

    def _forget_failures(self, scope: str, cause: Event) -> None:
        later = [
            event
            for path, event in self.outcomes.items()
            if event.seq >= cause.seq and "error" in event.data and paths.is_inside(path, scope)
        ]
        failures = unhandled(cause, later, chain(self.scopes.values(), self.requests.values()))
        causes = [origin for event in failures if (origin := self._cause(event.data["error"]))]
        for event in failures + causes:
            if event.kind == Kind.SCOPE_FAILED or not event.data["error"].get("happened"):
                self.outcomes.pop(event.path, None)
                self.requests.pop(event.path, None)
                self._set_task_status(event, "pending")
        # The effects of a failure handler, such as a notification, are not expected to happen again.
        self.effects = {
            path: seq for path, seq in self.effects.items() if seq < cause.seq or not paths.is_inside(path, scope)
        }

    def _set_task_status(self, event: Event, status: str) -> None:
        """Update `tasks`, which tracks the tasks that a workflow file declares, or else the outermost steps."""
        if self.declares_tasks:
            if event.path in self.tasks:
                self.tasks[event.path] = status
        elif (name := paths.top(event.path)) and (name == event.path or name not in self.scopes):
            self.tasks[name] = status


_HANDLERS: dict[str, Callable[[RunState, Event], None]] = {
    Kind.RUN_STARTED: RunState._start,
    Kind.RUN_CONTINUED: RunState._continue,
    Kind.RUN_RESUMED: RunState._resume,
    Kind.RUN_PARKED: RunState._park,
    Kind.RUN_ENDED: RunState._end,
    Kind.SCOPE_STARTED: RunState._start_scope,
    Kind.SCOPE_DONE: RunState._finish_scope,
    Kind.SCOPE_FAILED: RunState._finish_scope,
    Kind.SCOPE_RETRIED: RunState._retry,
    Kind.INTENT: RunState._intend,
    Kind.WITHDRAWN: RunState._withdraw,
    Kind.STEP_DONE: RunState._finish_step,
    Kind.STEP_FAILED: RunState._finish_step,
    Kind.WAIT_OPENED: RunState._open_wait,
    Kind.WAIT_CLOSED: RunState._close_wait,
    Kind.SIGNAL: RunState._receive_signal,
    Kind.CHILD: RunState._hear_of_child,
    Kind.ANSWER: RunState._receive,
    Kind.CANCEL: RunState._receive,
    Kind.RETRY: RunState._receive,
    Kind.NOTE: RunState._note,
}
