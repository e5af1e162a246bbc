"""What an agent does next, as a pure function of its state. The first rule that applies wins:

1. If the model has requested tool calls, make them.
2. After a new result, signal or answer: close the turn if the goal holds, or else take a transition that holds.
3. If the model has answered, wait for the stage's signal, or else end the turn.
4. If a limit has been reached, stop the turn.
5. Ask the model.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from hames.definitions.agents import AgentSpec, Stage, StageWait
from hames.definitions.templates.render import guard, references
from hames.errors import StepError
from hames.journal.values import Json, JsonObject
from hames.models.messages import Reply, RequestedCall

# These count consecutive model replies whose tool calls and results had all been seen before.
WARN_AT_REPEATS = 2
STOP_AT_REPEATS = 4


@dataclass(slots=True)
class TurnState:
    """The state of one turn of a conversation. None of it carries over to the next turn."""

    steps: int = 0
    rounds: int = 1  # Each time a person lets the agent continue, it gets its limits once more.
    worked_s: float = 0.0
    calls: Sequence[RequestedCall] = ()  # Requested by the model and not yet made.
    answer: Reply | None = None
    words: str = ""  # The latest text from the model.
    results: JsonObject = field(default_factory=dict)
    has_news: bool = False  # There is a result, signal or answer that the guards have not seen.
    was_signalled: bool = False  # The current stage's signal has arrived.
    repeats: int = 0
    seen: set[bytes] = field(default_factory=set)

    def count_repeats(self, outcomes: Iterable[Json]) -> None:
        digests = {hashlib.sha256(json.dumps(outcome, sort_keys=True).encode()).digest() for outcome in outcomes}
        self.repeats = self.repeats + 1 if digests and digests <= self.seen else 0
        self.seen |= digests


@dataclass(frozen=True, slots=True)
class Think:
    """Ask the model."""


@dataclass(frozen=True, slots=True)
class Act:
    calls: Sequence[RequestedCall]


@dataclass(frozen=True, slots=True)
class Enter:
    stage: Stage


@dataclass(frozen=True, slots=True)
class WaitForSignal:
    wait: StageWait


@dataclass(frozen=True, slots=True)
class Close:
    then: Stage | None  # The stage in which the thread's next turn begins.


@dataclass(frozen=True, slots=True)
class Conclude:
    output: Json


@dataclass(frozen=True, slots=True)
class Limit:
    reason: str
    message: str
    can_go_on: bool = True  # False if the limit belongs to an enclosing scope.


Move: TypeAlias = Think | Act | Enter | WaitForSignal | Close | Conclude | Limit


def next_move(
    spec: AgentSpec, stage: Stage, progress: TurnState, names: JsonObject, first: AgentSpec | None = None
) -> Move:
    """`names` are the variables that templates can read. After a handoff, the `first` agent's limits apply."""
    agent, goal = (first or spec).agent, spec.agent.goal
    if progress.calls:
        return Act(progress.calls)
    if progress.has_news:
        target = _transition(spec, stage, progress, names)
        if goal is not None and _holds(goal, names | {"results": progress.results}):
            return Close(target)
        if target:
            return Enter(target)
    if progress.answer:
        waits = stage.wait and (stage.next or not progress.was_signalled)
        return WaitForSignal(stage.wait) if stage.wait and waits else Conclude(progress.answer.output)
    if progress.steps >= agent.max_steps * progress.rounds:
        return Limit("max_steps", f"it has used up its max_steps of {agent.max_steps}")
    if agent.timeout and progress.worked_s >= agent.timeout * progress.rounds:
        return Limit("budget", f"it has worked for {progress.worked_s:.4g} s, and its timeout is {agent.timeout:g} s")
    if progress.repeats >= STOP_AT_REPEATS:
        return Limit("loop", "it keeps making the same calls and getting the same results")
    return Think()


def _transition(spec: AgentSpec, stage: Stage, progress: TurnState, names: JsonObject) -> Stage | None:
    """A guard that reads no variable applies only after the stage's signal or, without one, the model's answer."""
    is_over = progress.was_signalled if stage.wait else progress.answer is not None
    due = (move for move in stage.next if is_over or references(move.when))
    return next((spec.stage(move.to) for move in due if _holds(move.when, names)), None)


def _holds(condition: Json, names: JsonObject) -> bool:
    """A guard is false while a result that it needs is missing. `hames check` catches misspelled result names."""
    try:
        return guard(condition, names)
    except StepError:
        needed = {chain[1] for chain in references(condition) if chain[0] == "results" and len(chain) > 1}
        if needed <= names["results"].keys():
            raise
        return False
