"""Open waits, and the mail and timers that end them. Mail is matched whether or not the program is running."""

import hashlib
import traceback
from typing import Any, Unpack

from hames.clock import Clock
from hames.definitions.schema.checks import explain, violations
from hames.errors import StepError, WaitTimeout
from hames.journal import paths
from hames.journal.events import Event, Kind, error_to_json
from hames.journal.payloads import (
    MailRefused,
    ScopeDone,
    ScopeFailed,
    ScopeRetried,
    StepEnded,
    WaitClosed,
    WaitOpened,
    WaitStep,
    Withdrawn,
)
from hames.journal.values import Json, JsonObject
from hames.kernel.branches import Branch
from hames.kernel.intents import finish_effect, finish_undo, withdraw
from hames.kernel.recorder import Recorder


class Waits:
    def __init__(self, recorder: Recorder, clock: Clock, run_uid: str) -> None:
        self.output_schemas: dict[str, JsonObject] = {}  # By path, for the effects that this execution has reached.
        self._recorder = recorder
        self._state = recorder.state
        self._clock = clock
        self._run_uid = run_uid
        self._resting: dict[str, tuple[Branch[Any], float | None]] = {}

    def open(self, path: str, kind: str, shown: JsonObject, **fields: Unpack[WaitStep]) -> Event:
        """Open a wait, unless it is open. Each opening has a new id, so a late answer cannot match a later wait."""
        wait = self._state.waits.get(path)
        if wait is None or wait.data["kind"] != kind:
            id = hashlib.sha256(f"{self._run_uid}:{self._recorder.next_seq}".encode()).hexdigest()[:12]
            opened: WaitOpened = {"id": id, "kind": kind, "shown": shown, **fields}
            wait = self._recorder.record(Kind.WAIT_OPENED, path, opened)
        return wait

    async def open_doubt(self, path: str, reason: str | None = None, error: Exception | None = None) -> None:
        """Without a `reason`, the effect was stopped from outside."""
        if intent := self._state.intents.get(path):
            request = (await self._recorder.load(intent, "request"))["request"]
            if path in self._state.intents:
                if failed := self.after_failure(path):
                    reason = (
                        reason or f"{failed.data['error']['message']}, and it was stopped before reconcile could tell"
                    )
                message = f"it is unknown whether this effect happened: {reason or 'it was interrupted'}"
                shown = {**request, "key": intent.data["key"], "message": message}
                if path in self.output_schemas:
                    shown["schema"] = self.output_schemas[path]
                if failed:
                    shown["traceback"] = failed.data["shown"]["traceback"]
                elif error:
                    shown["traceback"] = "".join(traceback.format_exception(error))
                self.open(path, "in_doubt", shown)

    def after_failure(self, path: str) -> Event | None:
        """The wait of an effect whose attempt has failed, and whose target will be asked again what happened."""
        wait = self._state.waits.get(path)
        return wait if wait and "attempts" in wait.data else None

    def close(self, path: str, *, kind: str | None = None) -> None:
        """Close the wait at `path`, if one is open and is of this kind."""
        if (wait := self._state.waits.get(path)) and kind in (None, wait.data["kind"]):
            self._recorder.record(Kind.WAIT_CLOSED, path, WaitClosed())

    def close_unattended(self) -> None:
        """Close the waits that changed code no longer reaches. An `in_doubt` wait stays until a person resolves it."""
        for path, wait in list(self._state.waits.items()):
            if path not in self._resting and wait.data["kind"] != "in_doubt":
                self.close(path)

    async def rest(self, branch: Branch[Any], path: str, until: float | None = None) -> None:
        """Rest until mail ends the wait at `path`, or until that time. The run may park meanwhile."""
        self._resting[path] = branch, until
        timer = None if until is None else self._clock.call_later(until - self._clock.now(), branch.wake)
        try:
            await branch.rest()
        finally:
            del self._resting[path]
            if timer:
                timer.cancel()

    def next_wake_at(self) -> float | None:
        return min((until for _, until in self._resting.values() if until is not None), default=None)

    def deliver_mail(self) -> None:
        for mail in list(self._state.mail.values()):
            if mail.kind == Kind.SIGNAL:
                self._deliver_signal(mail)
            elif mail.kind == Kind.ANSWER:
                self._deliver_answer(mail)
        for path, wait in self._state.waits.items() if self._state.child_ends else ():
            if wait.data["kind"] == "child" and wait.data["shown"]["child"] in self._state.child_ends:
                self._wake(path)

    def give_back(self, wait: Event) -> None:
        """Close a wait for a signal. If it has got one, that is queued again."""
        if wait.path in self._state.waits:
            self.close(wait.path)
        elif (seq := self._state.outcomes[wait.path].data.get("mail")) is not None:
            self._recorder.record(Kind.WAIT_CLOSED, wait.path, WaitClosed(returns=seq))

    def retry_undo(self, wait: Event, mail: Event | None = None) -> None:
        retried = ScopeRetried(error=wait.data["error"])
        self._recorder.record(Kind.SCOPE_RETRIED, wait.path, retried | {"mail": mail.seq} if mail else retried)
        self._wake(wait.path)

    def expire(self, wait: Event) -> None:
        if wait.data["kind"] == "timer":
            self._recorder.record(Kind.STEP_DONE, wait.path, StepEnded(type="wait", output=None))
            return
        what = f"signal {wait.data['shown']['signal']!r}" if wait.data["kind"] == "signal" else "answer"
        error = WaitTimeout(f"no {what} came within {round(wait.data['until'] - wait.at, 2):,.12g} s")
        self._recorder.record(
            Kind.STEP_FAILED, wait.path, StepEnded(type="wait", error=error_to_json(error, wait.path))
        )

    def _deliver_signal(self, mail: Event) -> None:
        for wait in self._state.waits.values():
            if (
                wait.data["kind"] == "signal"
                and wait.data["shown"]["signal"] == mail.data["name"]
                and mail.data.get("wait") in (None, wait.data["id"])
                and _in_time(mail, wait)
            ):
                if found := violations(wait.data["shown"].get("schema", True), mail.data["data"]):
                    self._refuse(mail, explain(found))
                else:
                    self._finish(wait, mail, mail.data["data"])
                return
        if "wait" in mail.data:
            self._refuse(mail, "its wait is over")

    def _deliver_answer(self, mail: Event) -> None:
        wait = next((wait for wait in self._state.waits.values() if wait.data["id"] == mail.data["wait"]), None)
        if wait is None or not _in_time(mail, wait):
            self._refuse(mail, "its wait is over")
        elif wait.data["kind"] in ("approval", "question"):
            self._finish(wait, mail, mail.data["data"] | {"by": mail.data["by"]})
        elif wait.data["kind"] == "in_doubt":
            self._resolve(wait, mail)
        elif wait.data["kind"] == "undo_failed":
            self._resolve_undo(wait, mail)

    def _finish(self, wait: Event, mail: Event, output: Json) -> None:
        self._recorder.record(Kind.STEP_DONE, wait.path, StepEnded(type="wait", output=output, mail=mail.seq))
        self._wake(wait.path)

    def _resolve(self, wait: Event, mail: Event) -> None:
        intent, answer, by = self._state.intents[wait.path], mail.data["data"], mail.data["by"]
        outcome = StepEnded(type=intent.data["type"], mail=mail.seq)
        if answer["resolution"] == "retry":
            withdraw(self._recorder, wait.path, Withdrawn(reason=f"{by} said that it did not happen", mail=mail.seq))
        elif answer["resolution"] == "done":
            finish_effect(self._recorder, wait.path, outcome | {"output": answer.get("output")})
        else:
            error = StepError(f"{by} resolved {paths.shown(wait.path)} as failed", code="resolved_failed")
            finish_effect(self._recorder, wait.path, outcome | {"error": error_to_json(error, wait.path)})
        self._wake(wait.path)

    def _resolve_undo(self, wait: Event, mail: Event) -> None:
        match mail.data["data"]["resolution"]:
            case "retry":
                self.retry_undo(wait, mail)
            case "done":
                finish_undo(self._recorder, wait.path, ScopeDone(status="succeeded", output=None, mail=mail.seq))
            case _:
                self._recorder.record(
                    Kind.SCOPE_FAILED, wait.path, ScopeFailed(error=wait.data["error"], mail=mail.seq)
                )
        self._wake(wait.path)

    def _refuse(self, mail: Event, reason: str) -> None:
        self._recorder.record(Kind.MAIL_REFUSED, "", MailRefused(mail=mail.seq, reason=reason))

    def _wake(self, path: str) -> None:
        if path in self._resting:
            self._resting[path][0].wake()


def _in_time(mail: Event, wait: Event) -> bool:
    """Mail is judged by when it was sent, not by when a worker read it."""
    return wait.data.get("until") is None or bool(mail.data["sent_at"] <= wait.data["until"])
