"""Performing a side effect.

- An intent is on disk before anything is sent. While it is open, the effect is in doubt.
- Only a `StepError` says that nothing happened, and it never clears earlier doubt. It comes from one of our own
  transports, or from a user's function that raises it on purpose.
- Nothing is concluded about a `once` effect while the thread that sends it may still be running. A worker that loses
  the run cannot record that, so the intent names the worker until it has recorded what became of the thread.
- In doubt, an `idempotent` effect is sent again with its key. A `once` effect asks `reconcile`. When neither is
  possible, a person decides. Doubt never becomes an error.
"""

import asyncio
import hashlib
import json
import math
import traceback
from functools import partial
from typing import Unpack

from hames.errors import UNCERTAIN, OutcomeUnknown, StepError
from hames.journal import paths
from hames.journal.events import as_step_error, error_from_json, error_to_json
from hames.journal.payloads import Ending, Intent, WaitStep, Withdrawn
from hames.journal.values import JsonObject, decode
from hames.kernel.halts import Lost
from hames.kernel.intents import finish_effect, intend, release_key, shared_key_of, withdraw
from hames.kernel.run import SHORT_WAIT_S
from hames.kernel.steps import (
    AskApproval,
    Attempt,
    Place,
    Step,
    Unfinished,
    accept,
    admitted,
    back_off,
    execute,
    working,
)
from hames.retries import is_retryable, retry
from hames.store.tables.effect_keys import KeyHolder, stored_key

# An intent's deadline allows this long for its own commit. After a slower commit, an effect with `reconcile` records
# its intent again before it is sent.
COMMIT_ALLOWANCE_S = 2.0
SHORTEST_KEY_POLL_S = 0.05
LONGEST_KEY_POLL_S = 600.0


class EffectInProgress:
    def __init__(self, place: Place, path: str, step: Step, request: JsonObject, ask_approval: AskApproval) -> None:
        self._attempt = attempt = Attempt(place, path)
        self._ask_approval = ask_approval
        self._step = step
        self._request = request
        self._path = path
        self._branch = place.branch
        self._run = place.run
        self._recorder = self._run.recorder
        self._state = self._run.state
        self._error: Exception | None = None  # The error of the latest attempt.
        self._intents_recorded = 0
        intent = self._state.intents.get(self._path)
        # The store knows a key that runs share by `_shared_key`. What is sent differs once the effect has been undone.
        self._shared_key = (intent and shared_key_of(intent)) or self._new_key(place.key_salt)
        self._key = attempt.key = intent.data["key"] if intent else self._shared_key
        if step.output_schema:
            self._run.waits.output_schemas[self._path] = step.output_schema
        if failed := self._run.waits.after_failure(self._path):
            self._error = error = error_from_json(failed.data["error"])
            error.retryable, attempt.number = failed.data["retryable"], failed.data["attempts"]

    def _new_key(self, salt: str) -> str:
        record, generation, redone = self._run.record, self._state.generation, self._state.redone[self._path]
        if self._step.key:
            return stored_key(record.tenant, self._step.key + salt)
        again = f"\0{generation}\0{redone}" if generation > 1 or redone else ""
        return _digest(f"{record.uid}:{self._path}{again}")

    async def perform(self) -> Exception | None:
        """Continue until the effect has an outcome. If that is a failure, return the exception that caused it."""
        while self._path not in self._state.outcomes:
            if self._path not in self._state.intents:
                await self._start()
            elif self._may_send_again():
                await self._send()
            elif not (self._step.reconcile and await self._reconcile()):
                await self._ask_a_person()
        return self._error

    def _may_send_again(self) -> bool:
        """A deploy may have changed the effect class. What was sent as `once` may have gone without its key."""
        effects = {self._state.intents[self._path].data["effect"], self._step.effect}
        return effects == {"idempotent"} and self._may_retry() and self._path not in self._state.waits

    def _may_retry(self) -> bool:
        return self._error is None or (is_retryable(self._error) and self._attempt.number <= self._step.retries)

    async def _start(self) -> None:
        if self._run.must_hold(self._branch):
            await self._run.hold(self._branch)
        self._branch.expose()
        self._run.require_no_bypass(self._branch, self._path)
        if self._error and not self._may_retry():
            self._finish(request=self._request, error=self._attempt.describe(self._step, self._error))
        elif self._step.key is None:
            await self._send()
        elif await self._claim_key():
            intents = self._intents_recorded
            try:
                await self._send()
            finally:
                # A step that got no slot recorded no intent, so nothing else will release the key.
                if self._intents_recorded == intents and not self._run.halted:
                    release_key(self._recorder, self._path, self._shared_key)

    async def _claim_key(self) -> bool:
        """Claim the shared key. Return False if the step got its outcome instead, such as from the key's holder."""
        run = self._run
        await self._recorder.commit()  # A release that is not yet committed must not undo this claim.
        overruled = None
        claim = partial(run.store.effect_keys.claim, run.record, self._path, self._shared_key)
        while isinstance(holder := await claim(overruled), KeyHolder):
            if holder.outcome is None:
                await self._wait_for_key_holder(holder)
                continue
            run.waits.close(self._path)
            outcome = decode(holder.outcome)
            if outcome.pop("request_digest", None) in (None, self._request_digest()):
                await self._share_outcome(holder, outcome)
                return False
            if not await self._may_overrule(holder):
                return False
            overruled = holder.outcome
        self._key = self._attempt.key = _digest(f"{self._shared_key}:{holder}") if holder else self._shared_key
        run.waits.close(self._path)
        return True

    async def _share_outcome(self, holder: KeyHolder, stored: JsonObject) -> None:
        self._run.require_unchanged(self._path, stored)
        outcome = self._recorder.secrets.unmask(stored, even_changed=True)
        await self._recorder.hold_files(outcome.get("output"))
        self._attempt.detail["done_by_run"] = holder.run_id
        if "error" in outcome:
            outcome["error"]["path"] = self._path
        self._finish(request=self._request, **outcome)

    async def _may_overrule(self, holder: KeyHolder) -> bool:
        """Ask a person whether to send, since another request with this key failed and may have taken effect."""
        earlier = f"run {holder.run_id}" if holder.run_id else "an earlier run"
        message = f"a call of {earlier} with the same key and other arguments failed, and may have taken effect"
        # The name ties the answer to this failure, so that the answer cannot overrule a later failure.
        name = f":{hashlib.sha256(holder.outcome or b'').hexdigest()[:8]}{paths.REDO}"
        answer = await self._ask_approval(
            name,
            self._request.get("args"),
            tool=self._request.get("tool"),
            message=f"{message}; approve to send this one too",
        )
        if not answer["approved"]:
            rejection = StepError(f"{answer['by']} rejected it: {message}", code="rejected")
            self._finish(request=self._request, error=self._attempt.describe(self._step, rejection))
        return bool(answer["approved"])

    def _request_digest(self) -> str:
        return _digest(json.dumps(self._request, sort_keys=True))

    async def _wait_for_key_holder(self, holder: KeyHolder) -> None:
        run, id = self._run, holder.run_id
        shown, shortest_s = {"message": f"run {id} is doing the same effect"}, SHORTEST_KEY_POLL_S
        if holder.is_stuck and id:
            shown = {"message": f"the same effect is in doubt in run {id}; resolve it there", "blocked_by": id}
            shortest_s = 2 * SHORT_WAIT_S  # This is long enough to park the run, so that its followers can return.
        if (wait := self._state.waits.get(self._path)) and wait.data["shown"] != shown:
            run.waits.close(self._path)
        wait = run.waits.open(self._path, "timer", shown)
        pause_s = min(max((run.clock.now() - wait.at) / 4, shortest_s), LONGEST_KEY_POLL_S)
        await run.waits.rest(self._branch, self._path, run.clock.now() + pause_s)

    async def _send(self) -> None:
        if self._error:
            await back_off(self._attempt, self._error, self._attempt.number)
        try:
            await admitted(self._attempt, self._step, self._intend_and_send)
        except StepError as error:  # The step was refused a slot, so this attempt sent nothing.
            self._attempt.number += 1
            self._error = error
        if self._branch.stopping and not self._branch.owes_stop:
            raise asyncio.CancelledError

    async def _intend_and_send(self) -> None:
        was_in_doubt = self._path in self._state.intents
        await self._record_intent(was_in_doubt)
        self._branch.shield()
        self._run.sending += not self._branch.undoing
        self._attempt.on_overdue = self._note_overdue if self._step.effect == "once" else None
        try:
            returned = await execute(self._attempt, self._step)
        except StepError as error:
            self._error = error
            if not was_in_doubt:
                self._nothing_happened(error)
        except Exception as error:
            self._error = error
        except Unfinished:
            if not was_in_doubt:
                withdraw(self._recorder, self._path, Withdrawn(reason="its target needs an answer first"))
            raise
        except asyncio.CancelledError:
            if self._path in self._run.unstopped and not isinstance(self._run.halted, Lost):
                self._drop_deadline()
            raise
        else:
            await self._happened(returned)
        finally:
            self._attempt.on_overdue = None
            self._run.sending -= not self._branch.undoing
            self._branch.unshield()
            self._note_thread_ended()
        self._run.waits.close(self._path, kind="timer")

    def _note_overdue(self) -> None:
        self._drop_deadline()
        message = "the call is overdue, and its thread is still running; wait for its result, or cancel the run"
        self._run.waits.open(self._path, "timer", {"message": message})

    def _drop_deadline(self) -> None:
        """A thread that cannot be stopped may send at any time, so "not happened" from `reconcile` proves nothing."""
        if self._step.reconcile and "until" in self._state.intents[self._path].data:
            intend(self._recorder, self._path, self._intent())

    def _note_thread_ended(self) -> None:
        """If the thread has left the effect in doubt, then from now on a deadline alone decides."""
        run, step, intent = self._run, self._step, self._state.intents.get(self._path)
        if intent is None or self._path in run.unstopped or isinstance(run.halted, Lost):
            return
        if "sender" in intent.data:
            intend(self._recorder, self._path, self._intent() | {"until": intent.data["until"]})
        elif "until" not in intent.data and step.timeout_s is not None:  # It was overdue, and may only just have sent.
            intend(self._recorder, self._path, self._intent() | {"until": run.clock.now() + step.timeout_s})

    def _intent(self) -> Intent:
        intent = Intent(type=self._step.type, request=self._request, effect=self._step.effect, key=self._key)
        if self._step.key is not None:
            intent["shared"] = True
        return (
            intent
            if self._key == self._shared_key or "shared" not in intent
            else intent | {"shared_key": self._shared_key}
        )

    async def _record_intent(self, was_in_doubt: bool) -> None:
        run, step = self._run, self._step
        try:
            while True:
                run.ensure_open(self._branch)
                send_by = run.clock.now() + COMMIT_ALLOWANCE_S
                intent = self._intent()
                if step.timeout_s is not None:
                    intent["until"] = send_by + step.timeout_s
                    if step.reconcile and step.needs_thread and step.effect == "once" and run.record.owner:
                        intent["sender"] = run.record.owner
                intend(self._recorder, self._path, intent)
                self._intents_recorded += 1
                await self._recorder.commit()
                await run.read_mail_if_any()
                run.ensure_open(self._branch)
                if step.reconcile is None or run.clock.now() <= send_by:
                    return
        except BaseException:
            if not was_in_doubt and self._path in self._state.intents:
                withdraw(self._recorder, self._path, Withdrawn(reason="stopped before it was sent"))
            raise

    def _nothing_happened(self, error: Exception) -> None:
        if self._may_retry():
            withdraw(self._recorder, self._path, Withdrawn(reason=as_step_error(error).message))
        else:
            self._finish(error=self._attempt.describe(self._step, error))

    async def _happened(self, returned: object) -> None:
        try:
            output = await accept(self._attempt, self._step, returned)
        except Exception as error:
            self._error = error
            outcome = Ending(error=self._attempt.describe(self._step, error) | {"happened": True})
        else:
            self._error, outcome = None, Ending(output=output)
        if self._path in self._state.intents:  # A person may have resolved it while its output was being checked.
            self._finish(**outcome)

    def _finish(self, **fields: Unpack[Ending]) -> None:
        is_uncertain = UNCERTAIN in fields.get("error", {}).get("details", ())
        outcome = self._attempt.outcome(self._step, **fields)
        finish_effect(self._recorder, self._path, outcome, self._request_digest() if is_uncertain else None)

    async def _reconcile(self) -> bool:
        """Ask the target whether the effect happened. Return False if the answer does not settle the doubt."""
        run, intent = self._run, self._state.intents[self._path]
        until: float = intent.data.get("until", math.inf)
        while True:
            asked_at = run.clock.now()
            # This comes first, or the thread could send and its worker die between the answer and the check.
            may_still_send = "sender" in intent.data and await run.store.liveness.may_go_on(intent.data["sender"])
            verdict = await self._ask_target()
            if self._state.intents.get(self._path) is not intent:
                return True  # A person resolved the effect in the meantime.
            if verdict is None or (until == math.inf and not verdict["happened"]):
                return False
            self._attempt.detail["reconciled"] = verdict["happened"]
            if verdict["happened"]:
                await self._happened(verdict.get("output"))
                return True
            if asked_at >= until and may_still_send:
                self._error = OutcomeUnknown("the worker that sent it lost the run, and its thread may still send")
                return False
            if asked_at >= until:
                if not self._may_retry() and (failed := run.waits.after_failure(self._path)):
                    self._attempt.detail["traceback"] = failed.data["shown"]["traceback"]
                withdraw(self._recorder, self._path, Withdrawn(reason="its target says that it did not happen"))
                return True
            await self._await_deadline(until)

    async def _await_deadline(self, until: float) -> None:
        """A stalled request may still arrive, so "not happened" counts only after the intent's deadline.

        The run may park meanwhile, so the wait keeps the attempt's error and number. Otherwise it would retry for ever.
        """
        shown, fields = {"message": "will ask again whether the effect happened"}, WaitStep(until=until)
        if error := self._error:
            fields["error"] = error_to_json(as_step_error(error, self._step.error_class), self._path)
            shown |= {"error": fields["error"]["message"], "traceback": "".join(traceback.format_exception(error))}
            fields["attempts"], fields["retryable"] = self._attempt.number, is_retryable(error)
        self._run.waits.open(self._path, "timer", shown, **fields)
        while self._run.clock.now() < until:
            await self._run.waits.rest(self._branch, self._path, until)

    async def _ask_target(self) -> JsonObject | None:
        reconcile, asking = self._step.reconcile, self._attempt.beside()
        assert reconcile
        asking.key = self._key
        try:
            return await retry(
                lambda: working(asking, reconcile(asking)), self._step.retries, partial(back_off, asking)
            )
        except Exception as error:
            self._attempt.detail["reconcile_error"] = as_step_error(error).message
            return None

    async def _ask_a_person(self) -> None:
        reason = "it was interrupted" + ", and its thread may still send if its process lives" * self._step.needs_thread
        if self._error:
            reason = as_step_error(self._error).message
        if failure := self._attempt.detail.get("reconcile_error"):
            reason += f", and reconcile failed: {failure}"
        await self._run.await_resolution(self._branch, self._path, reason, self._error)
        self._error, self._attempt.number = None, 0


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:32]
