"""Runs an agent's model hooks around each of its model calls.

The "before" hooks are a step of their own, `NAME:before`, so the call's step records what the model was really sent.
The "after" hooks run inside the call's step, so the journal never holds a text that they have not passed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from hames.errors import ModelError
from hames.journal.values import Json, JsonObject, encode, to_json
from hames.kernel.scope import Scope
from hames.kernel.steps import Attempt, Step
from hames.models.messages import Message, Reply, ToolDefinition, user_message
from hames.services import Services
from hames.tools.hooks import ModelCall

ROLES = ("system", "user", "assistant", "tool")


@dataclass(frozen=True, slots=True)
class HookedModel:
    services: Services
    agent: str
    model: str
    is_summary: bool = False

    async def chat(
        self,
        scope: Scope,
        name: str,
        messages: Sequence[Message],
        *,
        detail: JsonObject,
        tools: Sequence[ToolDefinition] = (),
        output_schema: JsonObject | None = None,
        temperature: float | None = None,
        max_tokens: int | None = None,
    ) -> Reply:
        sent, after = await self._before(scope, name, messages), self.services.tools.hooks("after_model", self.agent)

        async def review(attempt: Attempt, text: str) -> str:
            for hook in after:
                changed = await attempt.call(hook.function, self._describe(attempt, sent), text)
                if not isinstance(changed, str | None):
                    message = f"an after_model hook must return text or None, not {type(changed).__name__}"
                    raise ModelError(message, code="bad_hook")
                text = text if changed is None else changed
            return text

        return await self.services.models.chat(
            scope,
            name,
            sent,
            model=self.model,
            tools=tools,
            output_schema=output_schema,
            temperature=temperature,
            max_tokens=max_tokens,
            detail=detail,
            review=review if after else None,
        )

    async def _before(self, scope: Scope, name: str, messages: Sequence[Message]) -> Sequence[Message]:
        """A call that was already made keeps its recorded steps, even if a deploy has since changed the hooks."""
        hooks, step = self.services.tools.hooks("before_model", self.agent), f"{name}:before"
        if not (scope.was_reached(step) or (hooks and not scope.was_reached(name))):
            return messages

        async def run_hooks(attempt: Attempt) -> Json:
            current = list(messages)
            for hook in hooks:
                try:
                    changed = await attempt.call(hook.function, self._describe(attempt, current))
                except ModelError as error:
                    if not error.retryable:
                        raise
                    changed = [*current, user_message(f"[{error.message}]")]
                current = current if changed is None else _checked(changed)
            return _as_edits(messages, current)

        edits = await scope.step(step, Step("hook", {"agent": self.agent}, run_hooks, error_class=ModelError))
        return [message for edit in edits for message in (messages[slice(*edit)] if isinstance(edit, list) else [edit])]

    def _describe(self, attempt: Attempt, messages: Sequence[Message]) -> ModelCall[object]:
        run, copy = attempt.run, to_json(list(messages))
        return ModelCall(
            self.agent, copy, self.is_summary, run.record.id, run.record.username, run.record.tenant, run.deps
        )


def _checked(returned: object) -> list[Message]:
    def is_message(each: Json) -> bool:
        return isinstance(each, dict) and each.get("role") in ROLES and isinstance(each.get("content"), str)

    messages = to_json(returned, "what a before_model hook returned")
    if not (isinstance(messages, list) and messages and all(map(is_message, messages))):
        message = "a before_model hook must return None, or a list of messages that each have a role and a text content"
        raise ModelError(message, code="bad_hook")
    return messages


def _as_edits(original: Sequence[Message], changed: Sequence[Message]) -> list[Json]:
    """Write each run of unchanged messages as [start, stop], so that the history is not stored again for every call."""
    positions = {encode(message): position for position, message in enumerate(original)}
    edits: list[Json] = []
    for message in changed:
        span = edits[-1] if edits and isinstance(edits[-1], list) else None
        if span and span[1] < len(original) and original[span[1]] == message:
            span[1] += 1
        elif (position := positions.get(encode(message))) is not None:
            edits.append([position, position + 1])
        else:
            edits.append(message)
    return edits
