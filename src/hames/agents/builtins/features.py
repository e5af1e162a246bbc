"""Opens the built-in features that an agent's definition asks for.

Each feature is a module with `async def open_feature(turn: AgentTurn) -> Feature`, which may take steps in the turn's
scope. A module is imported only when an agent uses it. `code` calls the other tools, so the `Toolbox` adds it.
"""

import importlib

from hames.agents.builtins.contract import OPEN_STEP, AgentTurn, Feature


async def open_features(turn: AgentTurn) -> Feature:
    """All of the agent's features as one."""
    agent = turn.spec.agent
    wanted = {
        "knowledge": agent.knowledge,
        "memory": agent.memory,
        "files": agent.has_workspace or _opens_workspace_for_others(turn),
        "questions": "ask_user" in agent.builtins,
        "todos": "todos" in agent.builtins,
        "skills": agent.skills,
        "handoffs": agent.handoffs,
    }
    modules = [importlib.import_module(f"{__package__}.{name}") for name, is_wanted in wanted.items() if is_wanted]
    features: list[Feature] = [await module.open_feature(turn) for module in modules]
    return Feature(
        [tool for feature in features for tool in feature.tools],
        "\n\n".join(feature.instructions for feature in features if feature.instructions),
        [tool for feature in features for tool in feature.direct_tools],
        [review for feature in features for review in feature.reviews],
    )


def _opens_workspace_for_others(turn: AgentTurn) -> bool:
    """An agent opens the workspace for those that it may call, so that they get its params' files, and so does a fork.

    A turn that is under way keeps its recorded steps, even if a deploy has since given them a workspace.
    """
    if turn.scope.was_reached(OPEN_STEP):
        return True
    specs, seen = [turn.spec], {turn.spec.name}
    for spec in specs:
        for ref in (*spec.agent.handoffs, *spec.agent.tools, *(ref for stage in spec.stages for ref in stage.tools)):
            if ref not in seen and (other := turn.services.agent(ref)):
                seen.add(ref)
                specs.append(other)
    return any(spec.agent.has_workspace for spec in specs) and not turn.scope.has_history()
