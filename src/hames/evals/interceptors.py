"""Step interceptors for forks and evals, which replace real calls with recorded answers.

- A run's start event says whether the run is a fork or an eval case, so every worker treats it the same way.
- An answer is `{type, path, request, output or error, effect}`. The start event stores the answers under `data`.
- An outcome names the answer that it used, so any worker that takes over the run knows which answers are used.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from hames.errors import ToolError
from hames.evals.recording import Recording, contains
from hames.journal.events import CHILD_STEPS, Event, Kind, error_to_json
from hames.journal.paths import REDO
from hames.journal.secrets import MARKER
from hames.journal.state import RunState
from hames.journal.values import Json, JsonObject
from hames.kernel.execution import Program
from hames.kernel.interceptor import PendingStep
from hames.kernel.view import RunView

CALLS = ("tool", "http_get", "email_send", "function")
_UNSENT: dict[str, Json] = {"email_send": {"message_id": "<not-sent@eval.invalid>"}}


def answers_of(recording: Recording) -> Iterator[tuple[int, JsonObject]]:
    """Yield each step of the recording as an answer, with the sequence number of its outcome event."""
    effects = {event.path for event in recording.events if event.kind == Kind.INTENT}
    if "fork" in recording.state.started.data:  # Every answer that a fork used stands for an effect.
        effects |= {event.path for event in recording.events if "answer" in _detail(event)}
    for type, request, outcome in recording.steps():
        if type in CHILD_STEPS and _outlasts(recording.state, outcome):
            effects.add(outcome.path)
        ending = ending_of(outcome.data)
        happened = "output" in ending or ending["error"].get("happened", False)
        is_effect = outcome.path in effects and happened
        answer = {"type": type, "path": outcome.path, "request": request, "effect": is_effect}
        asked = recording.state.requests[outcome.path].data
        masks = {field: names for field, names in outcome.data.get(MARKER, {}).items() if field in ending}
        masks |= {field: names for field, names in asked.get(MARKER, {}).items() if field == "request"}
        yield outcome.seq, answer | ending | ({MARKER: masks} if masks else {})


def _outlasts(state: RunState, step: Event) -> bool:
    """Whether a step's child is still of use. A fork starts a new one in place of one that failed or was cancelled."""
    child = state.children.get(step.path)
    if child is None:
        return True
    status = state.status_of_child(child["id"])
    return status == "succeeded" or (status is None and (child["detached"] or state.ended is None))


def used_answers(state: RunState) -> set[int]:
    """The indexes of the answers that the run has used. Inherited outcomes refer to the source run's answers."""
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
        self.follow_an_undo = "undone" in run.state.notes

    @classmethod
    async def of(cls, run: RunView) -> "Answers":
        stored = await run.started_with("data")
        return cls(run, [run.secrets.unmask(answer, even_changed=True) for answer in stored])

    def find(self, fits: Callable[[JsonObject], bool], *, again: bool = False) -> int | None:
        """The index of the first unused answer that fits. With `again`, the last that fits if all of them are used."""
        fitting = [number for number, answer in enumerate(self._answers) if fits(answer)]
        unused = (number for number in fitting if number not in self._used)
        return next(unused, fitting[-1] if fitting and again else None)

    def same_as(self, pending: PendingStep) -> Callable[[JsonObject], bool]:
        same = self._run.secrets.same
        return lambda answer: is_alike(answer, pending) and same(answer["request"], pending.request)

    def give(self, pending: PendingStep, number: int | None) -> bool:
        """Settle the step with this answer. Return False if `number` is None."""
        if number is None:
            return False
        self._used.add(number)
        ending: JsonObject = ending_of(self._answers[number]) | {"detail": {"answer": number}}
        pending.settle(**ending)
        return True


def ending_of(fields: JsonObject) -> JsonObject:
    """The fields that an answer and a step's outcome have in common."""
    return {name: fields[name] for name in ("output", "error", "masked") if name in fields}


def is_alike(answer: JsonObject, pending: PendingStep) -> bool:
    """Whether the answer is for the same tool, signal or Python step, whatever its arguments."""
    if answer["type"] != pending.type:
        return False
    if pending.type in ("function", "approval"):
        return _last_name(answer.get("path", "")) == _last_name(pending.path)
    return all(answer["request"].get(name) == pending.request.get(name) for name in ("tool", "signal", "name", "child"))


def _detail(event: Event) -> JsonObject:
    return event.data.get("detail", {}) if event.kind in (Kind.STEP_DONE, Kind.STEP_FAILED) else {}


def _last_name(path: str) -> str:
    return path.rpartition("/")[2].partition("#")[0]


def is_inherited_model_call(started: JsonObject, asked: Event) -> bool:
    """An inherited model reply is kept, so that an agent can continue with new instructions or another model."""
    return asked.seq < inherited_events(started) and asked.data["type"] == "model"


class ForkInterceptor:
    """Keeps a fork from repeating the effects that its source did after the fork point, unless told to redo them.

    The same request gets the recorded outcome. A different request to the same tool waits for a person's approval.
    """

    def __init__(self, started: JsonObject, done: Answers) -> None:
        self._started = started
        self._done = done

    async def consider(self, pending: PendingStep) -> None:
        is_effect = pending.step is not None and (pending.step.effect != "read" or pending.type in CHILD_STEPS)
        if not is_effect or pending.path in pending.run.state.intents:
            return
        if (same := self._done.find(self._done.same_as(pending))) is not None:
            self._done.give(pending, same)
        elif self._done.find(lambda answer: is_alike(answer, pending), again=True) is not None:
            await self._ask(pending)

    def excuses(self, asked: Event) -> bool:
        is_edited = "edited" in _detail(asked)  # What a person gave stands, though a step before it was taken again.
        return (is_edited and self._done.follow_an_undo) or is_inherited_model_call(self._started, asked)

    async def _ask(self, pending: PendingStep) -> None:
        message = f"run {self._started['fork']['run']} has done such an effect already; approve to do this one too"
        answer = await pending.ask_approval(REDO, pending.request, message=message)
        if not answer["approved"]:
            pending.settle(error=error_to_json(ToolError(f"{answer['by']} rejected it", code="rejected"), pending.path))


class EvalInterceptor:
    def __init__(self, answers: Answers, *, effects: bool) -> None:
        self._answers = answers
        self._effects = effects

    async def consider(self, pending: PendingStep) -> None:
        if pending.path in pending.run.state.requests:
            return  # The step recorded an intent or a wait before a restart.
        if pending.step is None:
            self._settle_wait(pending)
        elif pending.step.effect != "read":
            if not self._effects:
                self._simulate_effect(pending)
        elif pending.type in CALLS and not _is_answered_by_hames(pending):
            self._answers.give(pending, self._matching_answer(pending))

    def excuses(self, asked: Event) -> bool:
        return False

    def _simulate_effect(self, pending: PendingStep) -> None:
        """A live model words its arguments differently each time, so any recorded call of the same tool is accepted."""
        number = self._matching_answer(pending)
        if number is None:
            number = self._answers.find(lambda answer: "output" in answer and is_alike(answer, pending), again=True)
        if not self._answers.give(pending, number):
            pending.settle(output=_UNSENT.get(pending.type), detail={"simulated": True})

    def _settle_wait(self, pending: PendingStep) -> None:
        def give_recorded() -> bool:
            return self._answers.give(pending, self._answers.find(lambda answer: is_alike(answer, pending)))

        if pending.type in ("signal", "question"):
            give_recorded()
        elif pending.type == "timer" and ":remind" not in pending.path:  # Reminders would repeat without end.
            pending.settle(output=None)
        # When effects are real, an approval must come from a person.
        elif pending.type == "approval" and not self._effects and not give_recorded():
            pending.settle(output={"approved": True, "comment": None, "by": "eval"})

    def _matching_answer(self, pending: PendingStep) -> int | None:
        """Prefer an exact match. An answer with no `path` was written, not recorded, and may leave out arguments."""
        exact = self._answers.find(self._answers.same_as(pending), again=True)
        if exact is not None:
            return exact
        redact = pending.run.secrets.redact

        def fits(answer: JsonObject) -> bool:
            is_candidate = "path" not in answer and is_alike(answer, pending)
            return is_candidate and contains(redact(pending.request), redact(answer["request"]))

        return self._answers.find(fits, again=True)


def _is_answered_by_hames(pending: PendingStep) -> bool:
    """Refusals and an agent's built-in tools call nothing outside Hames, so their steps have no `check`."""
    return pending.type == "tool" and pending.step is not None and pending.step.check is None


def with_interceptor(program: Program, started: JsonObject) -> Program:
    """Add the interceptor that a fork or an eval case needs. The program of any other run is returned unchanged."""
    if fork := started.get("fork"):

        async def for_fork(run: RunView) -> ForkInterceptor:
            return ForkInterceptor(started, await Answers.of(run))

        return replace(program, grants=[*program.grants, *fork["limits"]], interceptor=for_fork)
    if case := started.get("eval"):

        async def for_case(run: RunView) -> EvalInterceptor:
            return EvalInterceptor(await Answers.of(run), effects=case["effects"])

        # The run belongs to the person who started the eval, so the case's user never sees it among their runs.
        return replace(program, user=case["user"], interceptor=for_case)
    return program
