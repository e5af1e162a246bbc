"""What a built-in feature is given, and what it gives the agent."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn, TypeAlias

from hames.agents.context.conversation import Conversation
from hames.definitions.agents import AgentSpec
from hames.definitions.base import Effect
from hames.definitions.tools import Policy, Schemas
from hames.errors import ToolError
from hames.journal.values import Json, JsonObject
from hames.kernel.scope import Scope
from hames.kernel.steps import Attempt, Step
from hames.services import Services
from hames.tools.contract import Tool, Transport

Perform: TypeAlias = Callable[[Scope, JsonObject], Awaitable[Json]]

OPEN_STEP = ":workspace"
TEXT: JsonObject = {"type": "string"}


@dataclass(frozen=True, slots=True)
class AgentTurn:
    """An agent as it begins a turn, or takes one over. The user's message is already in `conversation.memory`."""

    services: Services
    spec: AgentSpec
    scope: Scope
    conversation: Conversation
    params: JsonObject
    first_agent: str  # The agent that the turn was started with.


@dataclass(frozen=True, slots=True)
class Feature:
    tools: Sequence[Tool] = ()
    instructions: str = ""  # Appended to the agent's own. It must be the same on resume, so a step must record it.
    direct_tools: Sequence[Tool] = ()  # These change the conversation itself, so a script cannot call them.
    reviews: Sequence[Callable[[str], str | None]] = ()  # Each reads an answer, and may object to it.


def builtin_tool(
    name: str,
    description: str,
    required: Mapping[str, JsonObject],
    optional: Mapping[str, JsonObject] | None = None,
    *,
    send: Transport | None = None,
    perform: Perform | None = None,
    effect: Effect = "read",
    timeout_s: float | None = None,
) -> Tool:
    """A tool that passes the gate like any other. `required` and `optional` map its arguments to their schemas.

    Give `send`, which runs inside the call's step, or `perform`, which takes the call's steps itself.
    """
    schema = {"type": "object", "properties": {**required, **(optional or {})}, "required": list(required)}
    schemas = Schemas.model_construct(input=schema, output=None)
    policy = Policy.model_construct(description=description, effect=effect, schemas=schemas, timeout=timeout_s)
    return Tool(name, None, "builtin", effect, policy, send or _never_sent, perform=perform)


async def record_call(scope: Scope, tool: str, args: JsonObject, work: Callable[[Attempt], Awaitable[Json]]) -> Json:
    """The step of a call that stays inside Hames. An eval always runs it, and never gives it a recorded answer."""
    return await scope.step("", Step("tool", {"tool": tool, "args": args}, work, error_class=ToolError))


async def _never_sent(attempt: Attempt, args: JsonObject) -> NoReturn:
    raise AssertionError("a built-in tool needs `send` or `perform`")
