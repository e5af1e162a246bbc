"""`ask_user`: the agent asks its user a question in mid-turn, and the run parks until it is answered."""

from hames.agents.builtins.contract import AgentTurn, Feature, builtin_tool
from hames.agents.hooks import HookedModel
from hames.journal import paths
from hames.journal.values import Json, JsonObject
from hames.kernel.scope import Scope

DESCRIPTION = "Ask the user a question, and wait for the answer. Use it only if you cannot go on without one."


async def open_feature(turn: AgentTurn) -> Feature:
    async def ask(scope: Scope, args: JsonObject) -> Json:
        question = args["question"]
        # The model's own question was reviewed with its reply. Only a script's call lies directly in a recorded scope.
        if paths.parent(scope.path) in scope.run.state.scopes:
            question = await HookedModel(turn.services, turn.spec.name, turn.spec.model).review(scope, question)
        return (await scope.wait_for_answer("", question))["text"]

    return Feature(
        [builtin_tool("ask_user", DESCRIPTION, {"question": {"type": "string", "minLength": 1}}, perform=ask)]
    )
