"""Lays out one model request inside its token budget. This module does no I/O.

Room goes first to instructions, then to tool definitions, the backbone (the user's goal and constraints), recent blocks
and summaries. Routing leaves room for the backbone when it picks the tools. A request has this layout:

    instructions | pinned todos and skills | one message with the backbone and the summaries | recent blocks

Between compactions a request grows only at its end, so a provider's cache of its prefix stays valid.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from hames.agents.context.memory import Memory
from hames.errors import StepError
from hames.journal.frozen import Frozen
from hames.journal.values import JsonObject
from hames.models.messages import Message, ToolDefinition, system_message, user_message
from hames.models.tokens import MESSAGE_TOKENS, estimate, estimate_request, fitting_chars

# Shares of the room that is left after instructions and tools.
QUOTE_SHARE = 0.1  # For quoting the user's first or latest message after it has left the window.
BACKBONE_SHARE = 0.1
SUMMARY_SHARE = 0.15
BLOCK_SHARE = 0.65  # The largest block that is sure to fit beside the backbone.
FULL_SHARE = 0.85  # Compaction starts early, so that the next request still fits if it fails.

MIN_ROOM_TOKENS = 200
# A request records a reference to every message, so the window holds at most one block per this many tokens.
MIN_BLOCK_TOKENS = 96
CUT_MARK = " [...]"


@dataclass(frozen=True, slots=True)
class Layout:
    messages: list[Message]
    spent: JsonObject  # How the budget was spent. This is recorded with the call.


@dataclass(frozen=True)
class Window:
    budget: int
    instructions: str
    tools: Sequence[ToolDefinition] = ()
    pinned: str = ""  # It counts among the instructions, but is no system message, since the model wrote some of it.

    @cached_property
    def room(self) -> int:
        """The tokens that are left for the conversation after instructions and tools."""
        instructions, tools = self._fixed_tokens
        if self.budget - instructions - tools < MIN_ROOM_TOKENS:
            raise StepError(
                f"the instructions ({instructions} tokens) and tool definitions ({tools}) leave no room in a context "
                f"budget of {self.budget}; shorten them, or raise context.share or the model's context_window",
                code="context_overflow",
            )
        return self.budget - instructions - tools

    def share(self, part: float) -> int:
        return int(self.room * part)

    def lay_out(self, memory: Memory) -> Layout:
        """If compaction has fallen behind, the oldest blocks are left out of this request but stay in memory."""
        first, recent = memory.start, sum(block.tokens for block in memory.window)
        while first < memory.end and self._lead_tokens(memory, first, ()) + recent > self.room:
            recent -= memory.between(first, first + 1)[0].tokens
            first += 1
        summaries = list(memory.summaries)
        while summaries and self._lead_tokens(memory, first, summaries) + recent > self.room:
            del summaries[0]
        blocks, lead = memory.between(first, memory.end), self._lead(memory, first, summaries)
        backbone = self._lead_tokens(memory, first, ())
        recalled = sum(estimate(block.recalled) + MESSAGE_TOKENS for block in blocks if block.recalled)
        parts = {
            "instructions": self._fixed_tokens[0],
            "backbone": backbone,
            "tools": self._fixed_tokens[1],
            "recent": recent - recalled,
            "recalled": recalled,
            "summaries": estimate_request(lead) - backbone,
        }
        counts = {"shown": len(blocks), "left_out": first - memory.start, "archived": memory.start}
        messages = [*self._system, *lead, *(message for block in blocks for message in block.messages())]
        return Layout(messages, {"budget": self.budget, "used": sum(parts.values()), "parts": parts, "blocks": counts})

    def compaction_point(self, memory: Memory) -> int:
        """Return where the window should start. The start moves only when it is full, and then by about half."""
        blocks = memory.window
        recent = sum(block.tokens for block in blocks)
        room = self.share(FULL_SHARE) - self._lead_tokens(memory, memory.start, memory.summaries)
        if recent <= room and len(blocks) <= max(self.budget // MIN_BLOCK_TOKENS, 4):
            return memory.start
        if not blocks or blocks[-1].tokens > self.share(BLOCK_SHARE):
            return memory.end
        leaving, kept_tokens = 0, min(recent, room) // 2
        while leaving < len(blocks) - 1 and (recent > kept_tokens or leaving < len(blocks) // 2):
            recent -= blocks[leaving].tokens
            leaving += 1
        turn_starts = (index for index in range(leaving, len(blocks)) if blocks[index].by_user)
        return memory.start + next(turn_starts, leaving)

    def backbone(self, memory: Memory) -> list[str]:
        """Return the user's goal and constraints. The first message is quoted, so that no summary distorts it."""
        quote = f"The user began with: {clip(memory.opening, self.share(QUOTE_SHARE))}"
        notes = clip("\n".join(memory.backbone), self.share(BACKBONE_SHARE))
        return [quote, f"The user's goal and constraints:\n{notes}"] if notes else [quote]

    def _lead(self, memory: Memory, first: int, summaries: Sequence[str]) -> list[Message]:
        if first == 0:
            return []
        parts = ["[Earlier in this conversation]", *self.backbone(memory)]
        parts += ["Summary:\n" + "\n".join(summaries)] if summaries else []
        if 0 < memory.request_at < first:
            parts.append(f"The user's latest message: {clip(memory.request, self.share(QUOTE_SHARE))}")
        return [user_message("\n\n".join(parts))]

    def _lead_tokens(self, memory: Memory, first: int, summaries: Sequence[str]) -> int:
        return estimate_request(self._lead(memory, first, summaries))

    @cached_property
    def _system(self) -> list[Message]:
        system = [system_message(self.instructions)] if self.instructions else []
        return [*map(Frozen, [*system, user_message(self.pinned)] if self.pinned else system)]

    @cached_property
    def _fixed_tokens(self) -> tuple[int, int]:
        return estimate_request(self._system), estimate_request((), self.tools)


def clip(text: str, tokens: int) -> str:
    if fitting_chars(text, tokens) == len(text):
        return text
    return text[: fitting_chars(text, max(tokens - estimate(CUT_MARK), 0))] + CUT_MARK


def page(text: str, handle: str, tokens: int, offset: int = 0) -> str:
    """Return as much of `text` as fits, followed by instructions for reading the rest."""
    tail = '\n[Characters {}-{} of {}. For more, call read_result with handle "{}" and offset {}.]'
    room = tokens - estimate(tail.format(*[len(text)] * 3, handle, len(text)))
    end = offset + max(fitting_chars(text[offset:], max(room, 0)), 1)
    return text[offset:end] + (tail.format(offset, end, len(text), handle, end) if end < len(text) else "")
