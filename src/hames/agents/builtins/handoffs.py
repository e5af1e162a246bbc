"""`transfer_to_NAME`: another agent takes over the conversation, for the rest of the turn and the thread's next turns.

A transfer only changes `Memory.handoff`. The loop acts on that once the reply's other calls have ended.
"""

from hames.agents.builtins.contract import AgentTurn, Feature, builtin_tool, record_call
from hames.definitions.agents import AgentSpec
from hames.definitions.wording import unknown
from hames.errors import StepError, ToolError
from hames.journal.values import Json, JsonObject
from hames.kernel.scope import Scope
from hames.kernel.steps import Attempt
from hames.services import Services
from hames.tools.contract import Tool

PREFIX = "transfer_to_"


async def open_feature(turn: AgentTurn) -> Feature:
    return Feature(direct_tools=[_transfer_tool(turn, ref) for ref in turn.spec.agent.handoffs])


def reachable_agent(services: Services, first: AgentSpec, wanted: str) -> AgentSpec | None:
    """The agent `wanted`, if handoffs still lead to it from `first`. A deploy may have cut the way."""
    specs, seen = [first], {first.name}
    for spec in specs:
        for ref in spec.agent.handoffs:
            if ref not in seen and (target := services.agent(ref)):
                if ref == wanted:
                    return target
                seen.add(ref)
                specs.append(target)
    return None


def _transfer_tool(turn: AgentTurn, ref: str) -> Tool:
    target, memory = turn.services.agent(ref), turn.conversation.memory
    if target is None:
        raise StepError(
            f"{turn.spec.name} hands off to an {unknown('agent', ref, turn.services.agents)}", code="not_found"
        )
    name = PREFIX + target.name

    async def confirm(attempt: Attempt) -> str:
        return f"The agent {target.name} has taken over the conversation."

    async def refuse(_: Attempt) -> str:
        raise ToolError("only the first transfer of a reply is made", code="not_made")

    async def transfer(scope: Scope, args: JsonObject) -> Json:
        first = next(call.name for call in memory.blocks[-1].calls.values() if call.name in offered and not call.error)
        if first != name:
            return await record_call(scope, name, args, refuse)
        # The change comes first, so that a turn that is stopped here never tells of a handoff that did not happen.
        await turn.conversation.change(scope, ":handoff", handoff={"first": turn.first_agent, "to": ref}, stage=None)
        return await record_call(scope, name, args, confirm)

    offered = {PREFIX + each.partition("@")[0] for each in turn.spec.agent.handoffs}
    return builtin_tool(
        name,
        f"Hand the conversation over to the agent {target.name}. {target.description}".strip(),
        {},
        perform=transfer,
    )
