"""Prepares the window for each model request: picks the tools, compacts the history and recalls earlier passages."""

from dataclasses import replace

from hames.agents.calls import READ_RESULT, SEARCH_MEMORY, SEARCH_TOOLS
from hames.agents.context.compaction import Compactor
from hames.agents.context.conversation import Conversation
from hames.agents.context.recall import Recall
from hames.agents.context.window import BLOCK_SHARE, Window, clip, page
from hames.agents.hooks import HookedModel
from hames.agents.toolbox import Toolbox
from hames.definitions.agents import AgentSpec
from hames.errors import StepError, UsageError
from hames.kernel.scope import Scope
from hames.kernel.steps import Step
from hames.models.messages import ToolDefinition
from hames.models.tokens import MESSAGE_TOKENS, estimate
from hames.services import Services

TOOLS_SHARE = 0.55  # The share of the room that is left after the instructions.
PINNED_SHARE = 0.4  # The share of the room that is left after the tools too.
RECALL_SHARE = 0.1
MIN_RECALL_TOKENS = 30
MAX_RECALLED = 30  # Unless the agent sets `recall`, passages fill their share of the room, up to this many.
JOINING_TOKENS = 3  # This decides whether a recall step is taken, so recorded runs depend on it.
QUERY_CHARS = 1000
SHORT_MESSAGE_CHARS = 25
RECALLED = "[From earlier in this conversation, perhaps relevant]"


class ContextKeeper:
    def __init__(self, services: Services, scope: Scope, spec: AgentSpec, conversation: Conversation) -> None:
        self._settings = settings = spec.agent.context
        self._conversation = conversation
        self._memory = conversation.memory
        self._models, self._model_names = services.models, (spec.model, settings.summary_model or spec.model)
        self._reply_tokens = spec.agent.max_tokens or 0
        self._summariser = HookedModel(services, spec.name, self._model_names[1], is_summary=True)
        self.archive = Recall(conversation, settings, services.retrieval)
        self._record_sizes(scope)

    async def prepare(self, scope: Scope, turn: Scope, instructions: str, toolbox: Toolbox | None) -> Window:
        """Without a toolbox, the model must answer in text. Compaction steps go in `scope`, not in `turn`."""
        # The recorded sizes come first, since the journal may already hold a compaction for this turn.
        window = await self._fit(scope, turn, instructions, toolbox)
        while turn.next_was_reached(":window") or self._has_new_sizes(turn):
            self._record_sizes(turn)
            window = await self._fit(scope, turn, instructions, toolbox)
        return window

    def _todays_sizes(self) -> list[int]:
        return [self._models.context_window(name) for name in self._model_names]

    def _has_new_sizes(self, turn: Scope) -> bool:
        """Whether a fork or a deploy has given a model another window, and this turn's request is yet to be made."""
        try:
            return not turn.was_reached("") and self._todays_sizes() != self._sizes and not turn.has_history()
        except UsageError:  # An entry has gone, which the call to it reports.
            return False

    def _record_sizes(self, scope: Scope) -> None:
        """The sizes of the windows are recorded, because a request that was made must stay the same on resume."""
        self._sizes: list[int] = scope.decide(":window", self._todays_sizes)
        (own, summarisers), share = self._sizes, self._settings.share
        self.budget = min(int(share * own), own - self._reply_tokens)
        # Most turns have the last one's instructions and tools, so they reuse the windows that have measured those.
        self._empty = self._bare = Window(self.budget, "")
        self._compactor = Compactor(self._summariser, min(self.budget, int(share * summarisers)), self._conversation)

    async def _fit(self, scope: Scope, turn: Scope, instructions: str, toolbox: Toolbox | None) -> Window:
        offered: list[ToolDefinition] = []
        if toolbox:
            if self._empty.instructions != instructions:
                self._empty = Window(self.budget, instructions)
            offered = await toolbox.offer(turn, self._intent(), self._in_use, self._empty.share(TOOLS_SHARE))

        def window() -> Window:
            tools = [*offered, *(self._built_in(toolbox) if toolbox else ())]
            if (self._bare.instructions, self._bare.tools) != (instructions, tools):
                self._bare = Window(self.budget, instructions, tools)
            bare = self._bare
            return replace(bare, pinned=self._pinned(bare.share(PINNED_SHARE))) if self._memory.pinned else bare

        await self._shorten_message(turn, window())
        self._require_room_for_images(window())
        pinned, compacted = window().pinned, await self._compactor.make_room(scope, window())
        if window().pinned != pinned:  # What has just left the window is pinned now, and takes room.
            await self._compactor.make_room(scope, window())
        if self._memory.start and self._memory.window and (compacted or self._memory.blocks[-1].by_user):
            await self._recall(turn, window())
        return window()

    def _built_in(self, toolbox: Toolbox) -> list[ToolDefinition]:
        needed = (
            (SEARCH_TOOLS, toolbox.is_routed),
            (SEARCH_MEMORY, toolbox.tools and self._memory.start and self._settings.recall != 0),
            (READ_RESULT, self._memory.has_handles),
        )
        return [tool for tool, is_needed in needed if is_needed and tool["name"] not in toolbox.refs]

    def _pinned(self, tokens: int) -> str:
        """The pinned texts whose blocks have left the window. Short ones stay whole, and long ones share the rest."""
        memory, kept = self._memory, []
        texts = sorted(
            (pin["text"] for pin in memory.pinned.values() if pin["at"] < memory.start),
            key=lambda text: (len(text), text),
        )
        for index, text in enumerate(texts):
            kept.append(clip(text, tokens // (len(texts) - index)))
            tokens -= estimate(kept[-1])
        return "\n\n".join(kept)

    def _intent(self) -> str:
        """Return the user's latest message. A short one, such as "yes, go on", gets the messages before it too."""
        memory = self._memory
        latest = (memory.request or memory.opening)[:QUERY_CHARS]
        before = memory.between(max(memory.start, memory.request_at - 2), max(memory.start, memory.request_at))
        earlier = [block.message["content"][:QUERY_CHARS] for block in before]
        return "\n".join([latest, *earlier]) if len(latest.encode(errors="replace")) < SHORT_MESSAGE_CHARS else latest

    def _in_use(self) -> list[str]:
        called = (call.name for block in reversed(self._memory.window) for call in block.calls.values())
        return list(dict.fromkeys(called))

    async def _shorten_message(self, scope: Scope, window: Window) -> None:
        """Replace a message that is too long for the window with a preview and a handle, as for a tool result."""
        last, tokens = self._memory.blocks[-1], window.share(BLOCK_SHARE) - estimate(READ_RESULT) - MESSAGE_TOKENS
        if last.message["role"] == "user" and estimate(text := last.message["content"]) > tokens and not last.whole:
            preview = page(text, f"{self._memory.end - 1}.0", tokens)
            await self._conversation.change(scope, amend={"message": {"content": preview}, "whole": {"0": text}})

    def _require_room_for_images(self, window: Window) -> None:
        """Images cannot be summarised, and the model must not answer as if it had seen images that were left out."""
        last = self._memory.blocks[-1]
        if (images := last.message.get("files")) and last.tokens > window.share(BLOCK_SHARE):
            raise StepError(
                f"a message with {len(images)} images does not fit a context budget of {self.budget} tokens; "
                "raise the model's context_window, or set context.images = false",
                code="context_overflow",
            )

    async def _recall(self, scope: Scope, window: Window) -> None:
        """Attach recalled passages to the block that prompted them, so that the next request has the same prefix."""
        memory, last, limit = self._memory, self._memory.blocks[-1], self._settings.recall
        tokens = min(window.share(RECALL_SHARE), window.share(BLOCK_SHARE) - last.tokens)
        tokens -= estimate(RECALLED) + MESSAGE_TOKENS + (limit or JOINING_TOKENS)
        if limit == 0 or last.recalled or tokens < MIN_RECALL_TOKENS:
            return
        query = (memory.request or memory.opening)[:QUERY_CHARS]
        query += "" if last.by_user else f"\n{last.text()[:QUERY_CHARS]}"
        most = limit or MAX_RECALLED
        step = Step("recall", {}, lambda attempt: self.archive.search(attempt, query, most, tokens), retries=3)
        found = await scope.step(":recall", step)
        if new := [text for text in found if not any(text in block.recalled for block in memory.window)]:
            await self._conversation.change(scope, amend={"recalled": "\n".join([RECALLED, *new])})
