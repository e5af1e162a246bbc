"""The state that all scopes of a run share while a worker advances it. Only the kernel may use it."""

import asyncio
from collections.abc import Callable, Collection, Iterable
from typing import Any, NoReturn

from hames.errors import StepError
from hames.journal import blobs, paths
from hames.journal.events import Event, Kind, UnmaskedEvent, stored_data, unmasked
from hames.journal.payloads import CancelRequest
from hames.journal.secrets import MARKER, Secrets
from hames.journal.state import RunState
from hames.journal.values import Json, JsonObject, copy, encode
from hames.kernel.branches import Activity, Branch
from hames.kernel.halts import EFFECT_GRACE_S, Blocked, Cancel, Halt, HandOver, Lost, Park
from hames.kernel.host import Host
from hames.kernel.order import JournalOrder
from hames.kernel.recorder import Recorder
from hames.kernel.waits import Waits
from hames.store.records import RunRecord
from hames.store.tables.inbox import Mail
from hames.store.tables.journals import Appended

# A wait this short costs less in memory than parking and resuming would.
SHORT_WAIT_S = 1.0


class ActiveRun:
    stray: Exception | None = None  # The error for a step from an unknown task. The program may have caught it.

    def __init__(self, host: Host, record: RunRecord, events: Iterable[Event], secrets: Secrets) -> None:
        """`events` are in their stored form, with secrets masked."""
        state = RunState(unmasked(event, secrets) for event in events)
        self.host = host
        self.store = host.store
        self.clock = host.clock
        self.record = record
        self.state = state
        self.request: JsonObject = {}  # It holds params, message and, for a scheduled run, previous.
        self.grants: list[Iterable[str]] = [state.started.data["permissions"]]  # A permission must be in each.
        self.grants += state.started.data.get("limits", ())
        self.recorder = Recorder(host, record, state, secrets, self._on_appended)
        self.waits = Waits(self.recorder, host.clock, record.uid)
        self.activity = Activity(host.loop, self._on_quiet)
        self.order: JournalOrder
        self.takes_changed_variables = False
        self.is_exact = False
        self.halted: Halt | None = None
        self.on_halt: asyncio.Future[None] = host.loop.create_future()
        self.awaits_deps = False  # The program has not begun, but mail must already take effect.
        self.draining = False
        self.held_back = False  # True if a step did not start because the worker is draining.
        self.sending = 0  # The number of effects in flight, besides those of undos.
        self.cancelling: Cancel | None = None  # It is set while a cancel waits for effects in flight, or for undos.
        self.pending_cancel: Cancel | None = None  # It waits until the program has been replayed into its sagas.
        self.on_child: Callable[[RunRecord, object], None] | None = None
        self._held: list[Branch[Any]] = []
        self.unstopped: list[str] = []  # The paths of cancelled steps whose threads kept running.
        self.has_mail = record.mail_posted > record.mail_read
        self.mail_read = record.mail_read
        self._mail_reader: asyncio.Task[None] | None = None

    def halt(self, halt: Halt) -> None:
        """Close every scope and then unwind the program, so that a `finally` block cannot take a step."""
        if self.halted is None:
            self.halted = halt
            if not self.on_halt.done():
                self.on_halt.set_result(None)
            self.activity.on_quiet = None
            for branch in self.activity.branches:
                branch.kill()
        elif isinstance(halt, Lost):
            self.halted = halt

    def ensure_open(self, branch: Branch[Any]) -> None:
        if self.halted or (self.cancelling and not (branch.undoing or branch.owes_stop)):
            raise asyncio.CancelledError

    def must_hold(self, branch: Branch[Any]) -> bool:
        return branch.replays_only or (self.pending_cancel is not None and not branch.undoing)

    async def hold(self, branch: Branch[Any]) -> NoReturn:
        """Do nothing new. Whatever stopped the branch before is about to stop it again, unless a retry forgot that."""
        await self.until_quiet(branch)
        raise StepError("the saga had begun to undo its steps, so it cannot go on; retry the run", code="undone")

    async def until_quiet(self, branch: Branch[Any]) -> None:
        """Rest until every other branch rests too."""
        branch.expose()
        self._held.append(branch)
        try:
            while branch in self._held:
                await branch.rest()
        finally:
            self._held = [other for other in self._held if other is not branch]

    def abort(self, halt: Halt) -> NoReturn:
        """Halt from inside the program, in a way that no `except Exception` can catch."""
        self.halt(halt)
        raise asyncio.CancelledError

    def diverge(self, path: str, message: str, **shown: Json) -> NoReturn:
        self.abort(Blocked("diverged", path, {"message": message, **shown}))

    def require_no_bypass(self, branch: Branch[Any], path: str) -> None:
        """Sagas are undone side by side, so an undo may start before the replay has reached another saga's."""
        # Mail may have withdrawn an effect since the replay began, and one that did not happen cannot be bypassed.
        bypassed = [each for each in self.order.bypassed_effects() if each in self.state.effects]
        if bypassed and not branch.undoing:
            self.diverge(
                path,
                f"the code would start the new effect {paths.shown(path)} without having reached the recorded "
                f"effect {paths.shown(bypassed[0])}; if a step was renamed, restore its name or use ctx.patched",
            )

    async def await_outcome(self, branch: Branch[Any], wait: Event) -> None:
        """Rest until an open wait has its outcome."""
        until = wait.data["until"]
        if wait.data["kind"] == "signal":
            self.waits.deliver_mail()
        while wait.path not in self.state.outcomes:
            if until is None or self.clock.now() < until:
                await self.waits.rest(branch, wait.path, until)
                continue
            if wait.data["kind"] != "timer":
                await self.read_mail()  # An answer that was acknowledged in time must win over the timeout.
            if wait.path not in self.state.outcomes:
                self.waits.expire(wait)

    async def await_resolution(
        self, branch: Branch[Any], path: str, reason: str | None = None, error: Exception | None = None
    ) -> None:
        """Rest until a person has resolved an effect that is in doubt."""
        await self.waits.open_doubt(path, reason, error)
        while path in self.state.intents:
            await self.waits.rest(branch, path)

    async def await_resolutions(self, branch: Branch[Any], scope: str, besides: Collection[str] = ()) -> None:
        """Wait while an interrupted effect in `scope` is in doubt, so that no error handler acts on a guess."""
        for path in [path for path in self.state.intents if paths.is_inside(path, scope)]:
            if not paths.is_at_or_inside_any(path, besides):
                await self.await_resolution(branch, path)

    def notice_mail(self) -> None:
        self.has_mail = True
        if self._mail_reader is None and not self.halted:
            self._mail_reader = self.host.loop.create_task(self._read_mail_in_background())

    async def read_mail(self) -> None:
        """Copy new mail from the inbox to the journal, and act on it."""
        self.has_mail = False
        already_read = self.mail_read
        letters = await self.store.inbox.read(self.record.uid, already_read)
        if self.halted:
            return
        for letter in letters[self.mail_read - already_read :]:
            self.recorder.record(Kind(letter.kind), "", letter.data).data = dict(letter.data)
            self.mail_read += 1
            self.recorder.pending.mail_read = self.mail_read
        if self.activity.branches or self.awaits_deps:
            self.act_on_mail()

    async def read_mail_if_any(self) -> None:
        if self.has_mail or self._mail_reader:
            await self.read_mail()

    def act_on_mail(self) -> None:
        self.waits.deliver_mail()
        if not self.state.ended and (cancel := self.unused_mail(Kind.CANCEL)):
            self._cancel(Cancel(cancel))

    @property
    def is_cancel_forced(self) -> bool:
        return any(mail.data.get("force") for mail in self.state.mail.values())

    def _cancel(self, cancel: Cancel) -> None:
        has_sagas = bool(self.state.open_sagas)
        if self.is_cancel_forced or not (self.sending or has_sagas):
            self.halt(cancel)
        elif has_sagas and (self.pending_cancel or not self.activity.branches or self.order.is_replaying):
            self.pending_cancel = self.pending_cancel or (None if self.cancelling else cancel)
        elif not self.cancelling:
            self._wind_down(cancel)

    def _wind_down(self, cancel: Cancel) -> None:
        self.cancelling, self.pending_cancel = cancel, None
        for branch in self.activity.branches:
            if not branch.undoing:
                branch.stop_gently()
        if self.sending:
            grace = self.host.loop.call_later(EFFECT_GRACE_S, self._end_grace, cancel)
            self.on_halt.add_done_callback(lambda _: grace.cancel())

    def _end_grace(self, cancel: Cancel) -> None:
        """A saga must know what became of an effect that is cut off. The next execution finds it in doubt, and asks."""
        if self.sending or not self.state.open_sagas:
            self.halt(HandOver() if self.state.open_sagas else cancel)

    def cancel_children(self) -> None:
        """The cancel commits with the event that was recorded last."""
        request = CancelRequest(by=f"its parent, run {self.record.id}", sent_at=self.clock.now())
        self.recorder.pending.for_children().cancel = Mail(Kind.CANCEL, request | {"force": self.is_cancel_forced})

    def unused_mail(self, kind: Kind) -> Event | None:
        return next((mail for mail in self.state.mail.values() if mail.kind == kind), None)

    async def output_of(self, outcome: Event) -> Json:
        data = outcome.data
        is_changed = isinstance(outcome, UnmaskedEvent) and self.require_unchanged(outcome.path, outcome.stored)
        if is_changed or "output" not in data:
            data = await self.recorder.load(outcome, "output", even_changed=is_changed)
        return copy(data["output"])  # The program may mutate the value that it gets.

    def require_unchanged(self, path: str, stored: JsonObject) -> bool:
        """Block the run if a stored output holds a variable whose value has changed.

        A replay, a fork or an eval is meant to try the current values, so it only learns whether a variable changed.
        """
        changed = self.recorder.secrets.changed(stored, "output")
        if changed and not self.takes_changed_variables:
            message = f"the output of {paths.shown(path)} holds ${{{changed[0]}}}, whose value has changed"
            self.diverge(path, f"{message}; restore it and retry, or fork the run to go on with the new one")
        return bool(changed)

    async def load_request_and_mail(self) -> None:
        started = await self.recorder.load(self.state.started, "request")
        self.request = started["request"]
        if "request" in started.get(MARKER, ()):  # A child's request came from its parent's program.
            self.request = self.recorder.secrets.unmask(started, even_changed=True)["request"]
        elif MARKER in started and "previous" in self.request:  # A scheduled run gets the last output still masked.
            previous = {"output": self.request["previous"], MARKER: started[MARKER]}
            self.request = self.request | {"previous": self.recorder.secrets.unmask(previous)["output"]}
        if self.state.mail:
            await self.load_large_mail()
            await self._restore_mail_of_format_1()

    async def load_large_mail(self) -> None:
        for mail in list(self.state.mail.values()):
            if blobs.REFERENCES in mail.data:
                mail.data = await self.recorder.load(mail, *mail.data.keys() - {blobs.REFERENCES}, "data")

    async def _restore_mail_of_format_1(self) -> None:
        """Format 1 masked mail in a way that cannot be undone. The inbox still has it as it was sent."""
        unmarked = [mail for mail in self.state.mail.values() if MARKER not in stored_data(mail)]
        if masked := [mail for mail in unmarked if b"${" in encode(mail.data)]:
            letters, same = await self.store.inbox.read(self.record.uid, 0), self.recorder.secrets.same
            for mail in masked:
                mail.data = next((dict(letter.data) for letter in letters if same(mail.data, letter.data)), mail.data)

    async def _read_mail_in_background(self) -> None:
        try:
            while self.has_mail and not self.halted:
                await self.read_mail()
        except Exception:
            self.has_mail = True  # The mail is still in the inbox, and the worker's next poll tries again.
        finally:
            self._mail_reader = None

    def _on_appended(self, result: Appended | Exception) -> None:
        if result is Appended.MAIL:
            self.notice_mail()
        elif result is not Appended.OK:
            self.halt(Lost(result if isinstance(result, Exception) else None))

    def _on_quiet(self) -> None:
        if self.cancelling and not self.state.open_sagas:
            self.halt(self.cancelling)
            return
        if self.order.pass_over_unclaimed() or self._release_held():
            return
        wake_at = self.waits.next_wake_at()
        if self.held_back:
            self.halt(HandOver())
        elif wake_at is None or wake_at - self.clock.now() > SHORT_WAIT_S:
            self.waits.close_unattended()
            self.halt(Park(wake_at))

    def _release_held(self) -> bool:
        """The replay has gone as far as it can. Return whether that woke a branch."""
        if self.pending_cancel:
            self._wind_down(self.pending_cancel)
        else:
            held, self._held = self._held, []
            for branch in held:
                branch.wake()
        return self.activity.awake > 0
