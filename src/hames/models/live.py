"""Output for whoever watches a call, as it arrives. None of it is journaled."""

from collections.abc import Callable

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"


def without_thinking(text: str) -> str:
    """Some models put their reasoning in tags before the answer."""
    if text.lstrip().startswith(THINK_OPEN):
        return text.partition(THINK_CLOSE)[2].lstrip()
    return text


class LiveOutput:
    """Emits `token`, `reasoning` and `tool_call`, and `restart` when what it showed came from a failed attempt."""

    def __init__(self, emit: Callable[..., None]) -> None:
        self._emit = emit
        self._emitted = False
        self.start(show_text=True)

    def start(self, *, show_text: bool) -> None:
        if self._emitted:
            self._emit("restart")
        self._show_text = show_text
        self._emitted = self._gave_text = self._thinking = self._thought = False
        self._held = ""  # might be the start of a tag

    def text(self, piece: str) -> None:
        if self._gave_text:
            self._send("token", piece)
        elif self._show_text:
            self._held += piece
            self._sort_held()

    def reasoning(self, piece: str) -> None:
        self._send("reasoning", piece)

    def tool_call(self, name: str, piece: str) -> None:
        self._emitted = True
        self._emit("tool_call", name=name, text=piece)

    def finish(self, text: str) -> None:
        """A reply that was not streamed is shown in one piece."""
        if not self._gave_text:
            self._send("token", text)

    def _sort_held(self) -> None:
        if not (self._thinking or self._thought) and self._held.lstrip().startswith(THINK_OPEN):
            self._held, self._thinking = self._held.partition(THINK_OPEN)[2], True
        if self._thinking:
            thought, closed, rest = self._held.partition(THINK_CLOSE)
            if not closed:
                self._held = thought[-len(THINK_CLOSE) :]
                self.reasoning(thought[: -len(THINK_CLOSE)])
                return
            self.reasoning(thought)
            self._held, self._thinking, self._thought = rest, False, True
        start = self._held.lstrip()
        if start and (self._thought or not THINK_OPEN.startswith(start)):
            self._gave_text = True
            self._send("token", start if self._thought else self._held)

    def _send(self, kind: str, piece: str) -> None:
        if piece:
            self._emitted = True
            self._emit(kind, text=piece)
