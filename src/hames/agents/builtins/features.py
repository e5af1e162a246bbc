"""Opens the built-in features that an agent's definition asks for.

Each feature is a module with `async def open_feature(turn: AgentTurn) -> Feature`, which may take steps in `turn.scope`.
A module is imported only when an agent uses it, because some need an extra.
"""

import importlib

from hames.agents.builtins.contract import AgentTurn, Feature


async def open_features(turn: AgentTurn) -> Feature:
    """All of the agent's features as one."""
    agent = turn.spec.agent
    wanted = {"knowledge": agent.knowledge, "memory": agent.memory}
    modules = [importlib.import_module(f"{__package__}.{name}") for name, is_wanted in wanted.items() if is_wanted]
    features: list[Feature] = [await module.open_feature(turn) for module in modules]
    instructions = "\n\n".join(feature.instructions for feature in features if feature.instructions)
    return Feature([tool for feature in features for tool in feature.tools], instructions)
