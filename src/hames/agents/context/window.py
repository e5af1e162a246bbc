"""Lays out one request inside its token budget. No I/O.

Room is given in this order: instructions, tool definitions, the backbone, recent blocks, summaries. Routing leaves
room for the backbone when it picks the tools. A request reads:

    instructions | one message with the backbone and the summaries | recent blocks

Between compactions it only grows at its end, so a provider's cache of its prefix stays valid.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from hames.agents.context.memory import Memory
from hames.errors import StepError
from hames.journal.values import JsonObject
from hames.models.messages import Message, ToolDefinition, system_message, user_message
from hames.models.tokens import MESSAGE_TOKENS, estimate, estimate_request, fitting_chars

# Parts of the room that instructions and tools leave.
QUOTE_SHARE = 0.1  # for each of the user's first and latest messages, once it has left the window
BACKBONE_SHARE = 0.1
SUMMARY_SHARE = 0.15
BLOCK_SHARE = 0.65  # the largest block that is sure to fit beside the backbone
FULL_SHARE = 0.85  # compaction starts early, so that one that fails costs the next request nothing

MIN_ROOM_TOKENS = 200
# Each request records a reference to each message. Counting no block as less bounds those, however short they are.
MIN_BLOCK_TOKENS = 96


@dataclass(frozen=True, slots=True)
class Layout:
    messages: list[Message]
    spent: JsonObject  # how the budget was spent; recorded with the call


@dataclass(frozen=True)
class Window:
    budget: int
    instructions: str
    tools: Sequence[ToolDefinition] = ()

    @cached_property
    def room(self) -> int:
        """What instructions and tools leave for the conversation."""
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
        """If compaction has fallen behind, the oldest blocks are left out of this request, and stay in memory."""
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
        """Where the window should start: where it does, until it is full. Then about half of it leaves."""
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
        """The user's goal and constraints. The first message is quoted, so that it depends on no model's reading."""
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

    @property
    def _system(self) -> list[Message]:
        return [system_message(self.instructions)] if self.instructions else []

    @cached_property
    def _fixed_tokens(self) -> tuple[int, int]:
        return estimate_request(self._system), estimate_request((), self.tools)


CUT_MARK = " [...]"


def clip(text: str, tokens: int) -> str:
    if fitting_chars(text, tokens) == len(text):
        return text
    return text[: fitting_chars(text, max(tokens - estimate(CUT_MARK), 0))] + CUT_MARK


def page(text: str, handle: str, tokens: int, offset: int = 0) -> str:
    """As much of `text` as fits, and how to get the rest."""
    tail = '\n[Characters {}-{} of {}. For more, call read_result with handle "{}" and offset {}.]'
    room = tokens - estimate(tail.format(*[len(text)] * 3, handle, len(text)))
    end = offset + max(fitting_chars(text[offset:], max(room, 0)), 1)
    return text[offset:end] + (tail.format(offset, end, len(text), handle, end) if end < len(text) else "")
