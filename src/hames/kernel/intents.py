"""Opening and closing an effect's intent. A key that runs share is updated in the same transaction as the event."""

from collections.abc import Collection

from hames.journal import paths
from hames.journal.events import Event, Kind
from hames.journal.payloads import Intent, ScopeDone, StepEnded, Withdrawn
from hames.journal.state import RunState
from hames.journal.values import encode, files_in
from hames.kernel.recorder import Recorder
from hames.store.tables.effect_keys import KeyChange


def intend(recorder: Recorder, path: str, intent: Intent) -> Event:
    key = KeyChange(intent.get("shared_key", intent["key"]), "sent") if "shared" in intent else None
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


def finish_undo(recorder: Recorder, path: str, done: ScopeDone) -> None:
    """Release the shared keys of the effects that were undone, so that any run may do them again."""
    undone = intents_under(recorder.state, recorder.state.scopes[path].data["of"])
    recorder.record(Kind.SCOPE_DONE, path, done)
    recorder.pending.keys += [KeyChange(key, "undone") for key in map(shared_key_of, undone) if key]


def intents_under(state: RunState, roots: Collection[str]) -> list[Event]:
    """The intents of the effects at and inside these paths that happened, or may have."""
    prefixes = tuple(roots)
    inside = (
        asked for path, asked in state.requests.items() if asked.kind == Kind.INTENT and path.startswith(prefixes)
    )
    return [
        asked for asked in inside if paths.is_at_or_inside_any(asked.path, roots) and _may_have_happened(state, asked)
    ]


def _may_have_happened(state: RunState, intent: Event) -> bool:
    outcome = state.outcomes.get(intent.path)
    return outcome is None or outcome.kind == Kind.STEP_DONE or outcome.data["error"].get("happened", False)


def shared_key_of(intent: Event) -> str | None:
    return intent.data.get("shared_key", intent.data["key"]) if "shared" in intent.data else None


def _shared_key(recorder: Recorder, path: str) -> str | None:
    intent = recorder.state.intents.get(path)
    return shared_key_of(intent) if intent else None
