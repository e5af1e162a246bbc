"""Runs an agent's model hooks around each of its model calls.

The "before" hooks are a step of their own, `NAME:before`, so the call's step records what the model was really sent.
The "after" hooks run inside the call's step, so the journal never holds a text that they have not passed.

A guard must not end where its agent hands work on. So the first agent's hooks go on after a handoff, and an agent's
"after" hooks also read the replies of the agents that it calls, which reach the same stream.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from hames.errors import ModelError
from hames.journal import paths
from hames.journal.state import RunState
from hames.journal.values import Json, JsonObject, encode, to_json
from hames.kernel.scope import Scope
from hames.kernel.steps import Attempt, Step
from hames.models.messages import Message, Reply, ToolDefinition, user_message
from hames.models.question import Review
from hames.services import Services
from hames.tools.hooks import Hook, ModelCall

ROLES = ("system", "user", "assistant", "tool")
# The arguments that are said to the user, and so count as a reply's text.
SPOKEN = {"ask_user": "question"}

_agents_at: "weakref.WeakKeyDictionary[RunState, dict[str, set[str]]]" = weakref.WeakKeyDictionary()


def guard_scope(scope: Scope, *agents: str) -> None:
    """Put the model calls inside an agent's scope under the hooks of these agents."""
    _agents_at.setdefault(scope.run.state, {})[scope.path] = set(agents)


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
        sent, after = await self._before(scope, name, messages), self._hooks("after_model", scope)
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
            review=Review(partial(self._after, after, sent), SPOKEN) if after else None,
        )

    async def review(self, scope: Scope, text: str) -> str:
        """Pass a text that a script says to the user through the "after" hooks, in a step of its own."""
        hooks = self._hooks("after_model", scope)
        if not (scope.was_reached(":review") or (hooks and not scope.was_reached(""))):
            return text
        step = Step("hook", {"agent": self.agent}, lambda attempt: self._after(hooks, [], attempt, text))
        return str(await scope.step(":review", step))

    def is_guarded(self, scope: Scope) -> bool:
        """Whether any hook, of this agent or of one around it, would apply to a call in this scope."""
        return bool(self._hooks("after_model", scope) or self.services.tools.hooks("before_model", self.agent))

    def _hooks(self, when: str, scope: Scope) -> list[Hook]:
        agents_at = _agents_at.get(scope.run.state, {})
        around = [agents_at[path] for path in ("", *paths.ancestors(scope.path)) if path in agents_at]
        agents = {self.agent}.union(*(around if when == "after_model" else around[-1:]))
        return self.services.tools.hooks(when, *agents)

    async def _after(self, hooks: Sequence[Hook], sent: Sequence[Message], attempt: Attempt, text: str) -> str:
        for hook in hooks:
            changed = await attempt.call(hook.function, self._describe(attempt, sent), text)
            if not isinstance(changed, str | None):
                message = f"an after_model hook must return text or None, not {type(changed).__name__}"
                raise ModelError(message, code="bad_hook")
            text = text if changed is None else changed
        return text

    async def _before(self, scope: Scope, name: str, messages: Sequence[Message]) -> Sequence[Message]:
        """A call that was already made keeps its recorded steps, even if a deploy has since changed the hooks."""
        hooks, step = self._hooks("before_model", scope), f"{name}:before"
        if not (scope.was_reached(step) or (hooks and not scope.was_reached(name))):
            return messages

        async def run_hooks(attempt: Attempt) -> Json:
            current = list(messages)
            for hook in hooks:
                call = self._describe(attempt, current)
                try:
                    changed = await attempt.call(hook.function, call)
                except ModelError as error:
                    if not error.retryable:
                        raise
                    changed = [*current, user_message(f"[{error.message}]")]
                current = _checked(call.messages if changed is None else changed)  # It may have edited them in place.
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
