"""What holds while a fork runs.

An effect that its source did after the fork's point is not done again unless the fork was told to: the same request
gets the recorded outcome, and another request of the same tool asks a person.
"""

from hames.errors import ToolError
from hames.evals.answers import Answers, inherited_events, is_alike, settle
from hames.journal.events import Event, error_to_json
from hames.journal.paths import REDO
from hames.journal.values import JsonObject
from hames.kernel.understudy import Asking


def is_inherited_model_call(started: JsonObject, asked: Event) -> bool:
    """Its reply stands, so that an agent can go on under new instructions or another model."""
    return asked.seq < inherited_events(started) and asked.data["type"] == "model"


class ForkGuard:
    def __init__(self, started: JsonObject, done: Answers) -> None:
        self._started = started
        self._done = done

    async def consider(self, asking: Asking) -> None:
        if asking.step is None or asking.step.effect == "read" or asking.path in asking.scope.run.state.intents:
            return
        if (same := self._done.find(self._done.same_as(asking))) is not None:
            self._done.give(asking, same)
        elif self._done.find(lambda answer: is_alike(answer, asking), again=True) is not None:
            await self._ask(asking)

    def excuses(self, asked: Event) -> bool:
        return is_inherited_model_call(self._started, asked)

    async def _ask(self, asking: Asking) -> None:
        scope = asking.scope
        message = f"run {self._started['fork']['run']} has done such an effect already; approve to do this one too"
        answer = await scope.at(asking.path).wait_for_approval(REDO, asking.request, message=message)
        if not answer["approved"]:
            settle(asking, error=error_to_json(ToolError(f"{answer['by']} rejected it", code="rejected"), asking.path))
