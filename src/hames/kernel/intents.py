"""Opening and closing an effect's intent. A key shared across runs changes in the same transaction."""

from hames.journal.events import Event, Kind
from hames.journal.values import Json, JsonObject, encode
from hames.kernel.recorder import Recorder
from hames.store.effect_keys import KeyChange


def intend(recorder: Recorder, path: str, intent: JsonObject) -> Event:
    if "shared" in intent:
        recorder.pending.keys.append(KeyChange(intent["key"], "sent"))
    return recorder.record(Kind.INTENT, path, intent)


def withdraw(recorder: Recorder, path: str, reason: str, **fields: Json) -> None:
    """It is certain that nothing happened."""
    if key := _shared_key(recorder, path):
        recorder.pending.keys.append(KeyChange(key, "released"))
    recorder.record(Kind.WITHDRAWN, path, {"reason": reason, **fields})


def release_key(recorder: Recorder, path: str, key: str) -> None:
    """Give back a key that was claimed for an intent that never came."""
    recorder.pending.keys.append(KeyChange(key, "released"))
    recorder.record(Kind.WITHDRAWN, path, {"reason": "it was not sent"})


def finish_effect(recorder: Recorder, path: str, outcome: JsonObject) -> Event:
    if key := _shared_key(recorder, path):
        if "output" in outcome or outcome["error"].get("happened"):
            kept: JsonObject = {name: outcome[name] for name in ("output", "error") if name in outcome}
            recorder.pending.keys.append(KeyChange(key, "finished", encode(recorder.masked(kept))))
        else:
            recorder.pending.keys.append(KeyChange(key, "released"))
    recorder.pending.finished_a_step = True
    return recorder.record(Kind.STEP_FAILED if "error" in outcome else Kind.STEP_DONE, path, outcome)


def _shared_key(recorder: Recorder, path: str) -> str | None:
    intent = recorder.state.intents.get(path)
    return intent.data["key"] if intent and "shared" in intent.data else None
