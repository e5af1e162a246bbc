"""Opening and closing an effect's intent. A key that runs share is updated in the same transaction as the event."""

from hames.journal.events import Event, Kind
from hames.journal.payloads import Intent, StepEnded, Withdrawn
from hames.journal.values import encode, files_in
from hames.kernel.recorder import Recorder
from hames.store.tables.effect_keys import KeyChange


def intend(recorder: Recorder, path: str, intent: Intent) -> Event:
    key = KeyChange(intent["key"], "sent") if "shared" in intent else None
    return recorder.record(Kind.INTENT, path, intent, key=key)


def withdraw(recorder: Recorder, path: str, withdrawn: Withdrawn) -> None:
    """Close the intent of an effect that certainly did not happen."""
    key = _shared_key(recorder, path)
    recorder.record(Kind.WITHDRAWN, path, withdrawn, key=KeyChange(key, "released") if key else None)


def release_key(recorder: Recorder, path: str, key: str) -> None:
    """Release a key that a step claimed without going on to record an intent."""
    recorder.record(Kind.WITHDRAWN, path, Withdrawn(reason="it was not sent"), key=KeyChange(key, "released"))


def finish_effect(recorder: Recorder, path: str, outcome: StepEnded, request_digest: str | None = None) -> Event:
    """Pass `request_digest` with an uncertain error. The key then shares that error only with the same request."""
    change = None
    if key := _shared_key(recorder, path):
        change = KeyChange(key, "released")
        if "output" in outcome or outcome["error"].get("happened"):
            kept = recorder.secrets.mask(
                {name: value for name, value in outcome.items() if name in ("output", "error")}
            )
            kept |= {"request_digest": request_digest} if request_digest else {}
            files = [file["file"] for file in files_in(outcome.get("output"))]
            change = KeyChange(key, "finished", encode(kept), files)
    event = recorder.record(Kind.STEP_FAILED if "error" in outcome else Kind.STEP_DONE, path, outcome, key=change)
    recorder.pending.finished_a_step = True
    return event


def _shared_key(recorder: Recorder, path: str) -> str | None:
    intent = recorder.state.intents.get(path)
    return intent.data["key"] if intent and "shared" in intent.data else None
