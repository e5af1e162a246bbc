"""On resume, branches replay their recorded events in journal order, so that every race has the same winner as before.

Each such event is a turn. New work starts only after the last turn. A turn that no branch claims is skipped once all
branches are resting.
"""

import math
from collections import deque
from typing import Any

from hames.journal import paths
from hames.journal.state import RunState
from hames.kernel.branches import Branch


class JournalOrder:
    def __init__(self, state: RunState) -> None:
        self._turns: dict[str, list[int]] = {}
        self._effects: set[str] = set()
        self._upcoming: deque[int] = deque()
        self._queued: dict[int, Branch[Any]] = {}
        self._after_last: dict[Branch[Any], None] = {}
        if state.requests or state.outcomes:  # A new run has nothing to replay.
            self._collect_turns(state)

    def _collect_turns(self, state: RunState) -> None:
        recorded = [
            *state.effects.items(),
            *((path, event.seq) for path, event in state.intents.items() if path not in state.effects),
            *((path, event.seq) for path, event in state.waits.items() if "type" in event.data),
            *((path, event.seq) for path, event in state.outcomes.items() if "instant" not in event.data),
        ]
        for path, seq in recorded:
            if not any(scope in state.scopes and scope in state.outcomes for scope in paths.ancestors(path)):
                self._turns.setdefault(path, []).append(seq)
        self._effects = {path for path in state.effects if path in self._turns}
        self._upcoming = deque(sorted(seq for turns in self._turns.values() for seq in turns))

    @property
    def is_caught_up(self) -> bool:
        """Whether every recorded turn has been taken, so that a step has nothing to wait for."""
        return not (self._turns or self._upcoming)

    @property
    def is_replaying(self) -> bool:
        return bool(self._upcoming)

    def has_history_in(self, scope: str) -> bool:
        """Whether an earlier execution got further in this scope than this execution has."""
        return any(paths.is_inside(path, scope) for path in self._turns)

    def has_passed(self, scope: str) -> bool:
        """Whether an earlier execution got past the current point of the code in `scope`.

        Other items of a `gather` or `map` run concurrently with that code, so their steps do not count.
        """
        items = [path for path in (*paths.ancestors(scope), scope) if path.endswith("]")]

        def is_concurrent(path: str) -> bool:
            return any(path.startswith(paths.parent(item) + "[") and not paths.is_inside(path, item) for item in items)

        next_seq = self._upcoming[0] if self._upcoming else math.inf
        return any(max(turns) >= next_seq and not is_concurrent(path) for path, turns in self._turns.items())

    def unreached(self) -> list[str]:
        return sorted(self._turns, key=self._turns.__getitem__)

    def bypassed_effects(self) -> list[str]:
        return sorted(self._effects)

    async def take_turns(self, branch: Branch[Any], path: str) -> None:
        self._effects.discard(path)
        for seq in self._turns.pop(path, ()):
            try:
                while self._upcoming and self._upcoming[0] < seq:
                    self._queued[seq] = branch
                    await branch.rest()
            finally:
                self._queued.pop(seq, None)
            if self._upcoming and self._upcoming[0] == seq:
                self._upcoming.popleft()
                self._wake_next()

    async def catch_up(self, branch: Branch[Any]) -> None:
        try:
            while self._upcoming:
                self._after_last[branch] = None
                await branch.rest()
        finally:
            self._after_last.pop(branch, None)

    def pass_over_unclaimed(self) -> bool:
        """Skip unclaimed turns, once every branch is resting. Return whether that woke a branch."""
        if not self._queued and not self._after_last:
            return False
        while self._upcoming and self._upcoming[0] not in self._queued:
            self._upcoming.popleft()
        self._wake_next()
        return True

    def _wake_next(self) -> None:
        if not self._upcoming:
            for branch in self._after_last:
                branch.wake()
        elif queued := self._queued.get(self._upcoming[0]):
            queued.wake()
