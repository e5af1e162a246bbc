"""`ask_user`: the agent asks its user a question in mid-turn, and the run parks until it is answered."""

from hames.agents.builtins.contract import AgentTurn, Feature, builtin_tool
from hames.journal.values import Json, JsonObject
from hames.kernel.scope import Scope

DESCRIPTION = "Ask the user a question, and wait for the answer. Use it only if you cannot go on without one."


async def open_feature(turn: AgentTurn) -> Feature:
    return Feature(
        [builtin_tool("ask_user", DESCRIPTION, {"question": {"type": "string", "minLength": 1}}, perform=_ask)]
    )


async def _ask(scope: Scope, args: JsonObject) -> Json:
    return (await scope.wait_for_answer("", args["question"]))["text"]
