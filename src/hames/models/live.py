"""Streams a model's output to anyone who watches the call. None of this output is journaled."""

from collections.abc import Callable

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"


def without_thinking(text: str) -> str:
    """Remove the reasoning that some models put in tags before the answer."""
    if text.lstrip().startswith(THINK_OPEN):
        return text.partition(THINK_CLOSE)[2].lstrip()
    return text


class LiveOutput:
    """Emits `token`, `reasoning` and `tool_call` events, and `restart` if earlier output came from a failed attempt."""

    def __init__(self, emit: Callable[..., None]) -> None:
        self._emit = emit
        self._emitted = False
        self.start(show_text=True)

    def start(self, *, show_text: bool) -> None:
        if self._emitted:
            self._emit("restart")
        self._show_text = show_text
        self._emitted = self._answer_started = self._thinking = self._finished_thinking = False
        self._held = ""  # Text that is held back because it could be the start of a tag.

    def text(self, piece: str) -> None:
        if self._answer_started:
            self._send("token", piece)
        elif self._show_text:
            self._held += piece
            self._release_held()

    def reasoning(self, piece: str) -> None:
        self._send("reasoning", piece)

    def tool_call(self, name: str, piece: str) -> None:
        self._emitted = True
        self._emit("tool_call", name=name, text=piece)

    def finish(self, text: str) -> None:
        """Emit the whole reply at once if it was not streamed."""
        if not self._answer_started:
            self._send("token", text)

    def _release_held(self) -> None:
        if not (self._thinking or self._finished_thinking) and self._held.lstrip().startswith(THINK_OPEN):
            self._held, self._thinking = self._held.partition(THINK_OPEN)[2], True
        if self._thinking:
            thought, closed, rest = self._held.partition(THINK_CLOSE)
            if not closed:
                self._held = thought[-len(THINK_CLOSE) :]
                self.reasoning(thought[: -len(THINK_CLOSE)])
                return
            self.reasoning(thought)
            self._held, self._thinking, self._finished_thinking = rest, False, True
        start = self._held.lstrip()
        if start and (self._finished_thinking or not THINK_OPEN.startswith(start)):
            self._answer_started = True
            self._send("token", start if self._finished_thinking else self._held)

    def _send(self, kind: str, piece: str) -> None:
        if piece:
            self._emitted = True
            self._emit(kind, text=piece)
