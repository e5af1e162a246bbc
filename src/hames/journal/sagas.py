"""What a run forgets when it goes on after a saga was undone.

- A step that was undone is forgotten with its undo, and both get new idempotency keys when they are taken again.
- A later step may have used the forgotten result. It keeps its outcome if it makes the same request, and is otherwise
  taken again. An effect that happened and was not undone is never taken again: another request for it is `diverged`.
"""

import math
from collections.abc import Collection, Iterable
from itertools import chain

from hames.journal import paths
from hames.journal.events import Event, Kind
from hames.journal.tables import Tables

PLAN = ":plan"  # The choice, inside a saga's own path, that lists its undos.


def plans_to_reset(state: Tables, retry: Event) -> dict[str, Event]:
    """The plan of each saga that was undone on the way to the failure or the cancel which is being retried."""
    error, ended = retry.data["error"], None if retry.path else state.ended
    cause = state.outcomes.get(error["path"])
    since_seq = cause.seq if cause else ended.data.get("mail", math.inf) if ended else math.inf
    last_begun = max(event.seq for event in chain(state.requests.values(), state.scopes.values()))
    plans = {}
    for path in state.sagas:
        plan, end = state.outcomes.get(path + PLAN), state.outcomes.get(path)
        if plan and end and paths.is_inside(path, retry.path):
            undone_for = plan.data["output"]["error"] or {}
            is_same_error = all(undone_for.get(field) == error[field] for field in ("code", "message"))
            if plan.seq > since_seq or is_same_error or end.seq > last_begun:
                plans[path] = plan
    return plans


def reset(state: Tables, path: str, plan: Event) -> None:
    """Open a saga again. A step whose undo a person gave up on stays done."""
    for own in (path, plan.path):
        state.outcomes.pop(own, None)
        state.requests.pop(own, None)
    undone = []
    for undo in plan.data["output"]["undos"]:
        outcome = state.outcomes.pop(undo["path"], None)
        state.tasks.pop(paths.top(undo["path"]) if paths.top(undo["path"]).startswith(paths.UNDO) else "", None)
        if outcome and outcome.kind == Kind.SCOPE_DONE:
            undone += [undo["path"], *undo["of"]]
    forget_undone(state, set(undone), plan.data["output"]["scope"])
    for effect in _at_or_inside(state.effects, {undo["path"] for undo in plan.data["output"]["undos"]}):
        del state.effects[effect]


def forget_undone(state: Tables, undone: Collection[str], scope: str) -> None:
    """Forget all at and inside the `undone` paths, and open what followed them in `scope` to revision."""
    first_seq = math.inf
    for path in _at_or_inside(state.requests, undone):
        asked = state.requests.pop(path)
        first_seq = min(first_seq, asked.seq)
        if asked.kind == Kind.INTENT:
            state.redone[path] += 1
    for table in (state.outcomes, state.scopes, state.effects, state.sagas, state.children):
        for path in _at_or_inside(table, undone):
            del table[path]
    for path, outcome in list(state.outcomes.items()):
        if outcome.seq > first_seq and paths.is_inside(path, scope):
            state.effects.pop(path, None)
            if path in state.scopes and path not in state.sagas:
                del state.outcomes[path]
            elif not _is_final(state, outcome):
                state.revisable.add(path)
    for task in state.tasks.keys() & {paths.top(path) for path in undone}:
        state.tasks[task] = "pending"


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
