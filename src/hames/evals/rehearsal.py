"""What answers for the outside world while a case of an eval runs. Models are live."""

from hames.evals.answers import Answers, is_alike, settle
from hames.evals.matching import contains
from hames.journal.events import Event
from hames.journal.values import Json, JsonObject
from hames.kernel.understudy import Asking

CALLS = ("tool", "http_get", "email_send", "function")
_UNSENT: dict[str, Json] = {"email_send": {"message_id": "<not-sent@eval.invalid>"}}


class Rehearsal:
    def __init__(self, answers: Answers, *, effects: bool) -> None:
        self._answers = answers
        self._effects = effects

    async def consider(self, asking: Asking) -> None:
        if asking.path in asking.scope.run.state.requests:
            return  # an intent or a wait from before a restart
        if asking.step is None:
            self._wait(asking)
        elif asking.step.effect != "read":
            if not self._effects:
                self._effect(asking)
        elif asking.type in CALLS and not _is_answered_by_hames(asking):
            self._answer(asking, self._fitting(asking))

    def excuses(self, asked: Event) -> bool:
        return False

    def _effect(self, asking: Asking) -> None:
        """A live model words its arguments anew, so any recorded call of the same tool will do."""
        number = self._fitting(asking)
        if number is None:
            number = self._answers.find(lambda answer: "output" in answer and is_alike(answer, asking), again=True)
        if not self._answer(asking, number):
            settle(asking, output=_UNSENT.get(asking.type), detail={"simulated": True})

    def _wait(self, asking: Asking) -> None:
        def alike(answer: JsonObject) -> bool:
            return is_alike(answer, asking)

        if asking.type == "signal":
            self._answer(asking, self._answers.find(alike))
        elif asking.type == "timer" and ":remind" not in asking.path:  # reminders would repeat without end
            settle(asking, output=None)
        # Nobody approved what this run would do for real.
        elif asking.type == "approval" and not self._effects and not self._answer(asking, self._answers.find(alike)):
            settle(asking, output={"approved": True, "comment": None, "by": "eval"})

    def _fitting(self, asking: Asking) -> int | None:
        """An answer with no `path` was written and not recorded, and may leave arguments out."""
        exact = self._answers.find(self._answers.same_as(asking), again=True)
        if exact is not None:
            return exact
        redact = asking.scope.run.recorder.secrets.redact

        def fits(answer: JsonObject) -> bool:
            is_written = "path" not in answer
            return (
                is_written and is_alike(answer, asking) and contains(redact(asking.request), redact(answer["request"]))
            )

        return self._answers.find(fits, again=True)

    def _answer(self, asking: Asking, number: int | None) -> bool:
        if number is not None:
            self._answers.give(asking, number)
        return number is not None


def _is_answered_by_hames(asking: Asking) -> bool:
    """A refusal and an agent's built-in tools have no target, and so no reply to check."""
    return asking.type == "tool" and asking.step is not None and asking.step.check is None
