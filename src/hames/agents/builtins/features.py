"""Opens the built-in features that an agent's definition asks for.

Each feature is a module with `async def open_feature(turn: AgentTurn) -> Feature`, which may take steps in the turn's
scope. A module is imported only when an agent uses it. `code` calls the other tools, so the `Toolbox` adds it.
"""

import importlib

from hames.agents.builtins.contract import AgentTurn, Feature


async def open_features(turn: AgentTurn) -> Feature:
    """All of the agent's features as one."""
    agent = turn.spec.agent
    wanted = {
        "knowledge": agent.knowledge,
        "memory": agent.memory,
        "files": "files" in agent.builtins or "shell" in agent.builtins,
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
