"""The Python objects that runs were started with. An object belongs to its run, and never to its name."""

from hames.dispatch.programs import Code

# A run that failed or was cancelled may be retried, so the objects of the latest ones are kept.
KEPT_AFTER_THEIR_END = 1000


class Bindings:
    def __init__(self) -> None:
        self._unfinished: dict[str, Code] = {}
        self._retriable: dict[str, Code] = {}

    def __len__(self) -> int:
        return len(self._unfinished) + len(self._retriable)

    def get(self, uid: str) -> Code | None:
        return self._unfinished.get(uid) or self._retriable.get(uid)

    def bind(self, uid: str, code: Code) -> None:
        self._retriable.pop(uid, None)
        self._unfinished[uid] = code

    def forget(self, uid: str) -> Code | None:
        return self._unfinished.pop(uid, None) or self._retriable.pop(uid, None)

    def note_status(self, uid: str, status: str) -> None:
        if (code := self.forget(uid)) and status != "succeeded":
            (self._retriable if status in ("failed", "cancelled") else self._unfinished)[uid] = code
        if len(self._retriable) > KEPT_AFTER_THEIR_END:
            del self._retriable[next(iter(self._retriable))]
