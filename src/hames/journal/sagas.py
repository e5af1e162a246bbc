"""What a run forgets when it goes on after a saga was undone.

- A step that was undone is forgotten with its undo, and both get new idempotency keys when they are taken again.
- A race after it is run again.
- A later step may have used the forgotten result. It keeps its outcome if it makes the same request, and is otherwise
  taken again. An effect that happened and was not undone is never taken again: another request for it is `diverged`.
"""

import math
from collections.abc import Collection, Iterable
from itertools import chain, dropwhile

from hames.journal import paths
from hames.journal.events import Event, Kind
from hames.journal.tables import Tables

PLAN = ":plan"  # The choice, inside a saga's own path, that lists its undos.
WINNER = ":winner"  # The choice, inside a race's path, that names its winner.


def plans_to_reset(state: Tables, retry: Event) -> list[Event]:
    """The plans of the first saga that was undone on the way to what is being retried, and of those undone since."""
    error, ended = retry.data["error"], None if retry.path else state.ended
    cause = state.outcomes.get(error["path"])
    since_seq = cause.seq if cause else ended.data.get("mail", math.inf) if ended else math.inf
    last_begun = max(event.seq for event in chain(state.requests.values(), state.scopes.values()))

    def is_unrelated(plan: Event) -> bool:
        undone_for, end = plan.data["output"]["error"] or {}, state.outcomes[plan.path.removesuffix(PLAN)]
        is_same_error = all(undone_for.get(field) == error[field] for field in ("code", "message"))
        return not (plan.seq > since_seq or is_same_error or end.seq > last_begun)

    finished = (path for path in state.sagas if path in state.outcomes and paths.is_inside(path, retry.path))
    plans = [state.outcomes[path + PLAN] for path in finished if path + PLAN in state.outcomes]
    return list(dropwhile(is_unrelated, sorted(plans, key=lambda plan: plan.seq)))


def reset(state: Tables, plan: Event) -> None:
    """Open a saga again. A step whose undo a person gave up on stays done."""
    for own in (plan.path.removesuffix(PLAN), plan.path):
        state.outcomes.pop(own, None)
        state.requests.pop(own, None)
    undos, undone = plan.data["output"]["undos"], set()
    for undo in undos:
        if (outcome := state.outcomes.pop(undo["path"], None)) and outcome.kind == Kind.SCOPE_DONE:
            undone |= {undo["path"], *undo["of"]}
    forget_undone(state, undone, plan.data["output"]["scope"])
    for effect in _at_or_inside(state.effects, {undo["path"] for undo in undos}):
        del state.effects[effect]
    for undo in undos:
        state.tasks.pop(undo["path"], None)


def forget_undone(state: Tables, undone: Collection[str], scope: str) -> None:
    """Forget all at and inside the `undone` paths, and open what followed them in `scope` to revision."""
    first_seq = math.inf
    for path in _at_or_inside(state.requests, undone):
        asked = state.requests.pop(path)
        first_seq = min(first_seq, asked.seq)
        if asked.kind == Kind.INTENT or path in state.children:
            state.redone[path] += 1
    for table in (state.outcomes, state.scopes, state.effects, state.sagas, state.children):
        for path in _at_or_inside(table, undone):
            del table[path]
    _open_to_revision(state, [each for each in state.outcomes.values() if each.seq > first_seq], scope)
    for task in state.tasks.keys() & {paths.top(path) for path in undone}:
        state.tasks[task] = "pending"


def _open_to_revision(state: Tables, outcomes: list[Event], scope: str) -> None:
    outcomes = [each for each in outcomes if paths.is_inside(each.path, scope)]
    races = {each.path.removesuffix(WINNER) for each in outcomes if each.path.endswith(WINNER)}
    for outcome in outcomes:
        path = outcome.path
        state.effects.pop(path, None)
        type = (state.scopes.get(path) or state.requests[path]).data["type"]
        if path in state.scopes:
            if type not in ("saga", "undo"):
                del state.outcomes[path]
        elif path.endswith(WINNER) or (type == "timer" and paths.is_at_or_inside_any(path, races)):
            del state.outcomes[path], state.requests[path]  # Otherwise a race that was lost to time is lost for good.
        elif not _is_final(state, outcome):
            state.revisable.add(path)


def forget_rejections(state: Tables, undo: str) -> None:
    """Trying an undo again asks for its approval again, or a mistaken rejection could never be mended."""
    for path in _at_or_inside(state.outcomes, {undo}):
        is_approval = path in state.requests and state.requests[path].data["type"] == "approval"
        if is_approval and not state.outcomes[path].data.get("output", {}).get("approved"):
            del state.outcomes[path], state.requests[path]


def _is_final(state: Tables, outcome: Event) -> bool:
    if child := state.children.get(outcome.path):
        return child["detached"] or state.status_of_child(child["id"]) == "succeeded"
    has_happened = "output" in outcome.data or outcome.data["error"].get("happened", False)
    return has_happened and state.requests.get(outcome.path, outcome).kind == Kind.INTENT


def _at_or_inside(candidates: Iterable[str], roots: Collection[str]) -> list[str]:
    return [path for path in candidates if paths.is_at_or_inside_any(path, roots)]
