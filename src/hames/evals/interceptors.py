"""Step interceptors for forks and evals. A run's start says whether it is one, so every worker treats it alike."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from hames.errors import ToolError
from hames.evals.recording import Recording, contains
from hames.journal.events import Event, Kind, error_to_json
from hames.journal.paths import REDO
from hames.journal.secrets import MARKER
from hames.journal.state import RunState
from hames.journal.values import Json, JsonObject
from hames.kernel.execution import Program
from hames.kernel.interceptor import PendingStep
from hames.kernel.view import RunView

# Recorded answers, which stand in for calls in a fork or an eval.
#
# An answer is `{type, path, request, output or error, effect}`. A run's start stores its answers under `data`.
# An outcome names the answer that it used, so none is used twice, whichever worker has the run.


def answers_of(recording: Recording) -> Iterator[tuple[int, JsonObject]]:
    """Each with the number of its outcome's event."""
    effects = {event.path for event in recording.events if event.kind == Kind.INTENT}
    if "fork" in recording.state.started.data:  # all that a fork is given stands for an effect
        effects |= {event.path for event in recording.events if "answer" in _detail(event)}
    for type, request, outcome in recording.steps():
        ending = ending_of(outcome.data)
        happened = "output" in ending or ending["error"].get("happened", False)
        answer = {
            "type": type,
            "path": outcome.path,
            "request": request,
            "effect": outcome.path in effects and happened,
        }
        asked = recording.state.requests[outcome.path].data
        masks = {field: names for field, names in outcome.data.get(MARKER, {}).items() if field in ending}
        masks |= {field: names for field, names in asked.get(MARKER, {}).items() if field == "request"}
        yield outcome.seq, answer | ending | ({MARKER: masks} if masks else {})


def used_answers(state: RunState) -> set[int]:
    """An inherited outcome names an answer of the run that it came from, and none of this one's."""
    first_seq = inherited_events(state.started.data)
    details = (_detail(outcome) for outcome in state.outcomes.values() if outcome.seq >= first_seq)
    return {detail["answer"] for detail in details if "answer" in detail}


def inherited_events(started: JsonObject) -> int:
    return int(started["fork"]["inherited"]) if "fork" in started else 0


class Answers:
    def __init__(self, run: RunView, answers: list[JsonObject]) -> None:
        self._run = run
        self._answers = answers
        self._used = used_answers(run.state)

    @classmethod
    async def of(cls, run: RunView) -> "Answers":
        stored = await run.started_with("data")
        return cls(run, [run.secrets.unmask(answer, even_changed=True) for answer in stored])

    def find(self, fits: Callable[[JsonObject], bool], *, again: bool = False) -> int | None:
        """The first that fits and is unused or, with `again`, the last that fits if all are used."""
        fitting = [number for number, answer in enumerate(self._answers) if fits(answer)]
        unused = (number for number in fitting if number not in self._used)
        return next(unused, fitting[-1] if fitting and again else None)

    def same_as(self, pending: PendingStep) -> Callable[[JsonObject], bool]:
        same = self._run.secrets.same
        return lambda answer: is_alike(answer, pending) and same(answer["request"], pending.request)

    def give(self, pending: PendingStep, number: int) -> None:
        self._used.add(number)
        ending: JsonObject = ending_of(self._answers[number]) | {"detail": {"answer": number}}
        pending.settle(**ending)


def ending_of(fields: JsonObject) -> JsonObject:
    """What an answer shares with the outcome that it came from or becomes."""
    return {name: fields[name] for name in ("output", "error", "masked") if name in fields}


def is_alike(answer: JsonObject, pending: PendingStep) -> bool:
    """Of the same tool, signal or Python step, whatever the arguments."""
    if answer["type"] != pending.type:
        return False
    if pending.type in ("function", "approval"):
        return _last_name(answer.get("path", "")) == _last_name(pending.path)
    return all(answer["request"].get(name) == pending.request.get(name) for name in ("tool", "signal"))


def _detail(event: Event) -> JsonObject:
    return event.data.get("detail", {}) if event.kind in (Kind.STEP_DONE, Kind.STEP_FAILED) else {}


def _last_name(path: str) -> str:
    return path.rpartition("/")[2].partition("#")[0]


# What holds while a fork runs.
#
# An effect that its source did after the fork's point is not done again unless the fork was told to: the same request
# gets the recorded outcome, and another request of the same tool asks a person.


def is_inherited_model_call(started: JsonObject, asked: Event) -> bool:
    """Its reply stands, so that an agent can go on under new instructions or another model."""
    return asked.seq < inherited_events(started) and asked.data["type"] == "model"


class ForkInterceptor:
    def __init__(self, started: JsonObject, done: Answers) -> None:
        self._started = started
        self._done = done

    async def consider(self, pending: PendingStep) -> None:
        if pending.step is None or pending.step.effect == "read" or pending.path in pending.run.state.intents:
            return
        if (same := self._done.find(self._done.same_as(pending))) is not None:
            self._done.give(pending, same)
        elif self._done.find(lambda answer: is_alike(answer, pending), again=True) is not None:
            await self._ask(pending)

    def excuses(self, asked: Event) -> bool:
        return is_inherited_model_call(self._started, asked)

    async def _ask(self, pending: PendingStep) -> None:
        message = f"run {self._started['fork']['run']} has done such an effect already; approve to do this one too"
        answer = await pending.ask_approval(REDO, pending.request, message=message)
        if not answer["approved"]:
            pending.settle(error=error_to_json(ToolError(f"{answer['by']} rejected it", code="rejected"), pending.path))


CALLS = ("tool", "http_get", "email_send", "function")
_UNSENT: dict[str, Json] = {"email_send": {"message_id": "<not-sent@eval.invalid>"}}


class EvalInterceptor:
    def __init__(self, answers: Answers, *, effects: bool) -> None:
        self._answers = answers
        self._effects = effects

    async def consider(self, pending: PendingStep) -> None:
        if pending.path in pending.run.state.requests:
            return  # an intent or a wait from before a restart
        if pending.step is None:
            self._wait(pending)
        elif pending.step.effect != "read":
            if not self._effects:
                self._effect(pending)
        elif pending.type in CALLS and not _is_answered_by_hames(pending):
            self._answer(pending, self._fitting(pending))

    def excuses(self, asked: Event) -> bool:
        return False

    def _effect(self, pending: PendingStep) -> None:
        """A live model words its arguments anew, so any recorded call of the same tool will do."""
        number = self._fitting(pending)
        if number is None:
            number = self._answers.find(lambda answer: "output" in answer and is_alike(answer, pending), again=True)
        if not self._answer(pending, number):
            pending.settle(output=_UNSENT.get(pending.type), detail={"simulated": True})

    def _wait(self, pending: PendingStep) -> None:
        def alike(answer: JsonObject) -> bool:
            return is_alike(answer, pending)

        if pending.type == "signal":
            self._answer(pending, self._answers.find(alike))
        elif pending.type == "timer" and ":remind" not in pending.path:  # reminders would repeat without end
            pending.settle(output=None)
        # Nobody approved what this run would do for real.
        elif pending.type == "approval" and not self._effects and not self._answer(pending, self._answers.find(alike)):
            pending.settle(output={"approved": True, "comment": None, "by": "eval"})

    def _fitting(self, pending: PendingStep) -> int | None:
        """An answer with no `path` was written and not recorded, and may leave arguments out."""
        exact = self._answers.find(self._answers.same_as(pending), again=True)
        if exact is not None:
            return exact
        redact = pending.run.secrets.redact

        def fits(answer: JsonObject) -> bool:
            is_written = "path" not in answer
            return (
                is_written
                and is_alike(answer, pending)
                and contains(redact(pending.request), redact(answer["request"]))
            )

        return self._answers.find(fits, again=True)

    def _answer(self, pending: PendingStep, number: int | None) -> bool:
        if number is not None:
            self._answers.give(pending, number)
        return number is not None


def _is_answered_by_hames(pending: PendingStep) -> bool:
    """A refusal and an agent's built-in tools have no target, and so no reply to check."""
    return pending.type == "tool" and pending.step is not None and pending.step.check is None


def with_interceptor(program: Program, started: JsonObject) -> Program:
    """The program as a fork or a case of an eval runs it. That of any other run stays as it is."""
    if fork := started.get("fork"):

        async def for_fork(run: RunView) -> ForkInterceptor:
            return ForkInterceptor(started, await Answers.of(run))

        return replace(program, grants=[*program.grants, *fork["limits"]], interceptor=for_fork)
    if case := started.get("eval"):

        async def for_case(run: RunView) -> EvalInterceptor:
            return EvalInterceptor(await Answers.of(run), effects=case["effects"])

        # The run belongs to whoever evaluates, so the case's user never finds it among their own.
        return replace(program, user=case["user"], interceptor=for_case)
    return program
