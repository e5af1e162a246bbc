"""Recorded answers, which stand in for calls in a fork or an eval.

An answer is `{type, path, request, output or error, effect}`. A run's answers are stored with its start, under `data`,
and an outcome names the one that it used, so whichever worker has the run, none is used twice by mistake.
"""

from collections.abc import Callable, Iterator

from hames.evals.recording import Recording
from hames.journal.events import Event, Kind
from hames.journal.secrets import MARKER
from hames.journal.state import RunState
from hames.journal.values import Json, JsonObject
from hames.kernel.run import ActiveRun
from hames.kernel.understudy import Asking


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
    def __init__(self, run: ActiveRun, answers: list[JsonObject]) -> None:
        self._run = run
        self._answers = answers
        self._used = used_answers(run.state)

    @classmethod
    async def of(cls, run: ActiveRun) -> "Answers":
        stored = (await run.recorder.load(run.state.started, "data"))["data"]
        return cls(run, [run.recorder.secrets.unmask(answer, even_changed=True) for answer in stored])

    def find(self, fits: Callable[[JsonObject], bool], *, again: bool = False) -> int | None:
        """The first that fits and is unused or, with `again`, the last that fits if all are used."""
        fitting = [number for number, answer in enumerate(self._answers) if fits(answer)]
        unused = (number for number in fitting if number not in self._used)
        return next(unused, fitting[-1] if fitting and again else None)

    def same_as(self, asking: Asking) -> Callable[[JsonObject], bool]:
        same = self._run.recorder.secrets.same
        return lambda answer: is_alike(answer, asking) and same(answer["request"], asking.request)

    def give(self, asking: Asking, number: int) -> None:
        self._used.add(number)
        settle(asking, **ending_of(self._answers[number]), detail={"answer": number})


def ending_of(fields: JsonObject) -> JsonObject:
    """What an answer shares with the outcome that it came from or becomes."""
    return {name: fields[name] for name in ("output", "error", "masked") if name in fields}


def is_alike(answer: JsonObject, asking: Asking) -> bool:
    """Of the same tool, signal or Python step, whatever the arguments."""
    if answer["type"] != asking.type:
        return False
    if asking.type in ("function", "approval"):
        return _last_name(answer.get("path", "")) == _last_name(asking.path)
    return all(answer["request"].get(name) == asking.request.get(name) for name in ("tool", "signal"))


def settle(asking: Asking, **fields: Json) -> None:
    """Record an outcome, given its `output` or `error`, for a step that nothing executed."""
    if "error" in fields:
        fields["error"] = fields["error"] | {"path": asking.path}
    kind = Kind.STEP_FAILED if "error" in fields else Kind.STEP_DONE
    asking.scope.run.recorder.record(kind, asking.path, {"type": asking.type, "request": asking.request, **fields})


def _detail(event: Event) -> JsonObject:
    return event.data.get("detail", {}) if event.kind in (Kind.STEP_DONE, Kind.STEP_FAILED) else {}


def _last_name(path: str) -> str:
    return path.rpartition("/")[2].partition("#")[0]
