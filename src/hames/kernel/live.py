"""A step's live output, such as tokens. It is not journaled, and followers in any process may hear it.

Each piece of text says which draft of the step's output it belongs to, and where in that draft. A follower who joins
late, or who misses a piece, asks for the text again on `repeat_topic`, and drops what it already has.
"""

import io
from contextlib import ExitStack

from hames.journal.values import JsonObject
from hames.kernel.run import ActiveRun

TEXT_KINDS = ("token", "reasoning")
CHARS_PER_REPEAT = 500  # Even if every character is escaped, this fits one PostgreSQL notification.


def repeat_topic(uid: str) -> str:
    return f"{uid}:repeat"


class LiveChannel:
    def __init__(self, run: ActiveRun, path: str) -> None:
        self._run = run
        self._path = path
        self._texts: dict[str, io.StringIO] = {}
        self._restarts = 0
        self._origin = f"{run.record.epoch}.{run.recorder.next_seq}"
        self._listening = ExitStack()
        self._listening.enter_context(run.store.notifications.listen(repeat_topic(run.record.uid), self._repeat))

    def close(self) -> None:
        self._listening.close()

    def emit(self, kind: str, fields: JsonObject) -> None:
        fields = self._run.recorder.secrets.redact(fields)
        if kind in TEXT_KINDS:
            text = self._texts.setdefault(kind, io.StringIO())
            offset = text.tell()
            text.write(fields["text"])
            self._publish_text(kind, offset, fields["text"])
            return
        if kind == "restart":
            self._texts, self._restarts = {}, self._restarts + 1
        self._publish(kind, fields)

    def _repeat(self, _: object) -> None:
        for kind, buffer in self._texts.items():
            text = buffer.getvalue()
            for offset in range(0, len(text), CHARS_PER_REPEAT):
                self._publish_text(kind, offset, text[offset : offset + CHARS_PER_REPEAT], is_repeat=True)

    def _publish_text(self, kind: str, offset: int, text: str, *, is_repeat: bool = False) -> None:
        draft = f"{self._origin}.{self._restarts}"
        self._publish(kind, {"text": text, "draft": draft, "offset": offset, "is_repeat": is_repeat})

    def _publish(self, kind: str, fields: JsonObject) -> None:
        """`before_seq` places it among the journal's events."""
        live = {"kind": kind, "path": self._path, **fields, "before_seq": self._run.recorder.next_seq}
        self._run.store.notifications.publish(self._run.record.uid, live)
