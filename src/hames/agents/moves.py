"""What an agent does next, as a pure function of where it stands. The first rule that applies wins:

1. Calls that the model has asked for are made.
2. After anything new, a goal that holds closes the turn, and otherwise a transition that holds is taken.
3. Once the model has answered, the stage waits for its signal, or the turn is over.
4. A limit that has been reached stops the turn.
5. The model is asked.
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

# Counted in model turns in a row that brought nothing new.
WARN_AT_REPEATS = 2
STOP_AT_REPEATS = 4


@dataclass(slots=True)
class TurnState:
    """Where one turn of a conversation stands. None of this carries over to the next."""

    steps: int = 0
    rounds: int = 1  # each time that a person lets it go on, it gets its limits once more
    worked_s: float = 0.0
    calls: Sequence[RequestedCall] = ()  # asked for, and not yet made
    answer: Reply | None = None
    words: str = ""  # the last that the model said
    results: JsonObject = field(default_factory=dict)
    has_news: bool = False  # a result, a signal or an answer that the guards have not seen
    was_signalled: bool = False  # in this stage
    repeats: int = 0
    seen: set[bytes] = field(default_factory=set)

    def count_repeats(self, outcomes: Iterable[Json]) -> None:
        digests = {hashlib.sha256(json.dumps(outcome, sort_keys=True).encode()).digest() for outcome in outcomes}
        self.repeats = self.repeats + 1 if digests and digests <= self.seen else 0
        self.seen |= digests


@dataclass(frozen=True, slots=True)
class Think:
    pass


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
    then: Stage | None  # where a thread's next turn begins


@dataclass(frozen=True, slots=True)
class Conclude:
    output: Json


@dataclass(frozen=True, slots=True)
class Limit:
    reason: str
    message: str
    can_go_on: bool = True  # false if the limit is not this agent's own


Move: TypeAlias = Think | Act | Enter | WaitForSignal | Close | Conclude | Limit


def next_move(spec: AgentSpec, stage: Stage, progress: TurnState, names: JsonObject) -> Move:
    """`names` are what templates see."""
    agent = spec.agent
    if progress.calls:
        return Act(progress.calls)
    if progress.has_news:
        target = _transition(spec, stage, progress, names)
        if agent.goal is not None and _holds(agent.goal, names | {"results": progress.results}):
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
    """A guard that reads nothing says no more than "afterwards": after the stage's signal, or else its answer."""
    is_over = progress.was_signalled if stage.wait else progress.answer is not None
    due = (move for move in stage.next if is_over or references(move.when))
    return next((spec.stage(move.to) for move in due if _holds(move.when, names)), None)


def _holds(condition: Json, names: JsonObject) -> bool:
    """A guard that needs a result which has not come does not hold yet. `hames check` catches a misspelt one."""
    try:
        return guard(condition, names)
    except StepError:
        needed = {chain[1] for chain in references(condition) if chain[0] == "results" and len(chain) > 1}
        if needed <= names["results"].keys():
            raise
        return False
