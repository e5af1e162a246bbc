"""A race runs several bodies side by side, and gives the first that ends.

- The winner is recorded. On resume the losers only replay what they did.
- If several waits ended while no worker had the run, the one that ended first wins, and not the one that is read first.
- Losers are stopped gently, and the race lasts until none of their effects is in doubt.
- A signal that a loser got, and took no step after, is queued again.
"""

import math
from collections.abc import Mapping
from functools import partial
from itertools import takewhile
from typing import Generic, NamedTuple, TypeVar

from hames.journal import paths
from hames.journal.events import Event, Kind, error_to_json
from hames.journal.payloads import StepEnded
from hames.journal.sagas import WINNER
from hames.kernel.scope import Body, Branches, Scope

T = TypeVar("T")


class _Ended(NamedTuple, Generic[T]):
    name: str
    result: tuple[T] | Exception


async def race(scope: Scope, bodies: Mapping[str, Body[T]]) -> tuple[str, T]:
    """Each body gets the scope `[name]`. If the winner failed, its error is raised."""
    name, result = await _Race(scope, bodies).run()
    if isinstance(result, Exception):
        raise result
    return name, result[0]


class _Race(Generic[T]):
    def __init__(self, scope: Scope, bodies: Mapping[str, Body[T]]) -> None:
        self._scope = scope
        self._bodies = bodies
        self._run = run = scope._active
        self._state = run.state
        self._path = scope._take(WINNER)
        self._since_seq = 0 if run.order.is_replaying else run.recorder.next_seq
        self._names = {f"{scope.path}[{paths.escape(name)}]": name for name in bodies}
        self._taken: dict[str, list[str]] = {name: [] for name in bodies}

    async def run(self) -> _Ended[T]:
        scope, recorded = self._scope, self._state.outcomes.get(self._path)
        if recorded and recorded.data["output"] not in self._bodies:
            scope.diverge(f"{recorded.data['output']!r} won {scope.path}, and is no longer in it")
        async with scope.branches() as losers, scope.branches() as entrants:
            for name in self._bodies:
                has_lost = recorded is not None and name != recorded.data["output"]
                (losers if has_lost else entrants).start(partial(self._enter, name), replays_only=has_lost)
            winner: _Ended[T] = await entrants.next()
            if recorded is None:
                winner = await self._earliest(winner, entrants)
                self._record(winner)
        await self._run.load_large_mail()
        await scope.wait_for_resolutions()
        return winner

    async def _enter(self, name: str, scope: Scope) -> _Ended[T]:
        scope = scope.within(f"[{paths.escape(name)}]")
        scope._taken, scope._branch.is_racing = self._taken[name], True
        try:
            return _Ended(name, (await self._bodies[name](scope),))
        except Exception as error:
            return _Ended(name, error)

    async def _earliest(self, first: _Ended[T], entrants: Branches[_Ended[T] | None]) -> _Ended[T]:
        times = {name: self._ended_at(taken[-1]) for name, taken in self._taken.items() if taken}
        rival = min(times, key=times.__getitem__, default=first.name)
        if times.get(rival, math.inf) < min(times.get(first.name, math.inf), self._run.clock.now()):
            # The rival may have more to do after its wait, and then it does not win.
            entrants.start(lambda scope: self._run.until_quiet(scope._branch))
            steps = len(self._taken[rival])
            while other := await entrants.next():
                if other.name == rival and len(self._taken[rival]) == steps:
                    return other
        return first

    def _last_requests(self) -> dict[str, Event]:
        """The last recorded request of each entrant, at any depth."""
        last: dict[str, Event] = {}
        for asked in takewhile(lambda each: each.seq >= self._since_seq, reversed(self._state.requests.values())):
            if name := self._names.get(asked.path[: asked.path.find("]", len(self._scope.path)) + 1]):
                last.setdefault(name, asked)
        return last

    def _ended_at(self, path: str) -> float:
        """When the cause of a wait's end came about."""
        state, cause = self._state, None
        if (asked := state.requests.get(path)) is None or asked.kind != Kind.WAIT_OPENED:
            return math.inf
        if asked.data["kind"] == "child":
            cause = state.child_ends.get(asked.data["shown"]["child"])
        elif outcome := state.outcomes.get(asked.path):
            cause = state.signals.get(outcome.data.get("mail", -1))
        return float(cause.data["sent_at"] if cause else asked.data["until"] or math.inf)

    def _record(self, winner: _Ended[T]) -> None:
        """A failed winner is recorded as a failure, so that a retry forgets it and runs the race again."""
        won = StepEnded(type="choice", instant=True, output=winner.name)
        if isinstance(winner.result, Exception):
            won["error"] = error_to_json(winner.result, self._path)
        self._run.recorder.record(Kind.STEP_FAILED if "error" in won else Kind.STEP_DONE, self._path, won, inline=True)
        for name, asked in self._last_requests().items():
            if name != winner.name and asked.data["type"] == "signal":
                self._run.waits.give_back(asked)
