"""What an agent remembers, as a pure fold over changes. Blocks and changes are a stored format.

- A block is one message with the results of its calls. It is shown whole or not at all, so no call lacks its result.
- A block's position never changes. The blocks before `start` have left the window, and form the archive.
- Only the last block changes.
"""

from dataclasses import dataclass, field, fields

from hames.definitions.templates.engine import as_text
from hames.errors import UNCERTAIN, StepError
from hames.journal.frozen import Frozen
from hames.journal.values import JsonObject
from hames.models.messages import Message, RequestedCall, tool_message, user_message
from hames.models.tokens import estimate_request

INTERRUPTED = as_text(
    {"error": {"code": "interrupted", "message": "The turn was stopped first. The call may have taken effect."}}
)


@dataclass(slots=True)
class Block:
    message: Message
    by_user: bool = False  # The role is not enough, because the runtime's own notes also have the user role.
    results: dict[str, str] = field(default_factory=dict)  # Keyed by the call's number, starting at "1".
    whole: dict[str, str] = field(default_factory=dict)  # The full texts behind previews. Key "0" is the message.
    recalled: str = ""  # Passages from the archive, shown before the message.
    name: str = ""  # The speaker of an imported message, if it is known.
    at: str = ""  # When the message was sent, if it is known.
    _tokens: int | None = field(default=None, compare=False)
    _messages: list[Message] | None = field(default=None, compare=False)

    @property
    def calls(self) -> dict[str, RequestedCall]:
        return {str(number): RequestedCall(**call) for number, call in enumerate(self.message.get("tool_calls", ()), 1)}

    @property
    def tokens(self) -> int:
        if self._tokens is None:
            self._tokens = estimate_request(self.messages())
        return self._tokens

    def messages(self) -> list[Message]:
        if self._messages is None:
            results = [tool_message(call, self.results.get(number, INTERRUPTED)) for number, call in self.calls.items()]
            recalled = [user_message(self.recalled)] if self.recalled else []
            self._messages = [*map(Frozen, (*recalled, self.message, *results))]
        return self._messages

    def questions(self) -> list[tuple[str, str]]:
        """The role and text of each question that this block asked the user, and of each answer that has come."""
        said = []
        for number, call in self.calls.items():
            if call.name == "ask_user" and isinstance(question := call.args.get("question"), str):
                answer = self.whole.get(number) or self.results.get(number, INTERRUPTED)
                said += [("assistant", question), *([] if answer.startswith('{"error"') else [("user", answer)])]
        return said

    def text(self) -> str:
        """Return the block as plain text, for summaries and search."""
        role = "User" if self.by_user else "Assistant" if self.message["role"] == "assistant" else "Note"
        speaker = self.name or role
        lines = [f"{speaker}: {self.message['content']}"] if self.message["content"] else []
        for number, call in self.calls.items():
            lines.append(f"Tool {call.name} {as_text(call.args)} gave: {self.results.get(number, INTERRUPTED)}")
        return "\n".join(lines)

    def to_json(self) -> JsonObject:
        return {name: value for name in _STORED_FIELDS if (value := getattr(self, name))}


_STORED_FIELDS = [each.name for each in fields(Block) if each.compare]


@dataclass(slots=True)
class Memory:
    blocks: list[Block] = field(default_factory=list)  # The latest blocks, from `start` or earlier.
    start: int = 0
    end: int = 0
    opening: str = ""  # The user's first message, quoted.
    request: str = ""  # The user's latest message, quoted.
    request_at: int = 0
    backbone: list[str] = field(default_factory=list)  # The user's goal and constraints, oldest first.
    summaries: list[str] = field(default_factory=list)  # Oldest first. Older ones have been merged more often.
    has_handles: bool = False  # True if any block, in the window or the archive, shows a preview of a longer text.
    stage: str | None = None
    results: JsonObject = field(default_factory=dict)
    pinned: JsonObject = field(default_factory=dict)  # Each is {text, at}. It is shown once block `at` is archived.
    handoff: JsonObject | None = None  # {first, to}: the agent that the thread began with, and the one that has it now.

    @property
    def first_held(self) -> int:
        return self.end - len(self.blocks)

    @property
    def window(self) -> list[Block]:
        return self.between(self.start, self.end)

    def between(self, start: int, end: int) -> list[Block]:
        return self.blocks[start - self.first_held : end - self.first_held]

    def head(self) -> JsonObject:
        """Return every field except the blocks. The newer fields are left out unless they are in use."""
        head = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "blocks"}
        return {name: value for name, value in head.items() if value or name not in ("pinned", "handoff")}

    def apply(self, change: JsonObject) -> None:
        """`add` is a new block, `amend` adds to the last one, and `pin` to `pinned`. Other keys replace a field."""
        for name, value in change.items():
            if name == "add":
                self.blocks.append(Block(**value))
                self.end += 1
            elif name == "amend":
                last = self.blocks[-1].to_json()
                merged = {key: last.get(key, {}) | part for key, part in value.items() if isinstance(part, dict)}
                self.blocks[-1] = Block(**last | value | merged)
                self.has_handles |= "whole" in value
            elif name == "pin":
                self.pinned = self.pinned | value
            else:
                setattr(self, name, value)


def describe_failure(error: StepError) -> str:
    described: JsonObject = {"code": error.code, "message": error.message}
    described |= {"details": error.details} if error.details else {}
    took_effect = error.happened and UNCERTAIN not in error.details
    return as_text({"error": described | ({"took_effect": True} if took_effect else {})})
