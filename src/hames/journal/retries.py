"""Which of the failures since its cause a retry forgets.

While the cause made its way out, other branches went on. One that took further steps after a failure of its own has
handled it. Those steps rest on that failure, so it must stay.
"""

from collections.abc import Iterable

from hames.journal import paths
from hames.journal.events import Event, Kind


def unhandled(cause: Event, failures: list[Event], steps: Iterable[Event]) -> list[Event]:
    """`steps` holds an event for each step and scope of the run."""
    around_cause = {*paths.ancestors(cause.path), cause.path}
    if all(failure.path in around_cause for failure in failures):
        return failures
    went_on_at = _latest_starts(steps)
    reached_at = {paths.parent(failure.path): failure.seq for failure in failures if failure.path in around_cause}

    def was_handled(failure: Event) -> bool:
        # A task that failed before its neighbour would have been the cause, had the workflow not gone on past it.
        if failure.kind == Kind.SCOPE_FAILED and failure.seq < reached_at.get(paths.parent(failure.path), 0):
            return True
        own_scopes = (scope for scope in paths.ancestors(failure.path) if scope not in around_cause)
        return any(went_on_at.get(scope, 0) > failure.seq for scope in own_scopes)

    # Where another item failed just as the cause did, its later steps are the same clean-up on the way out.
    return [failure for failure in failures if _likeness(failure) == _likeness(cause) or not was_handled(failure)]


def _latest_starts(steps: Iterable[Event]) -> dict[str, int]:
    """For each scope, when it last began something other than one of its items, which run side by side."""
    seen, latest = set(), {}
    for event in sorted(steps, key=lambda event: event.seq):
        for path in (*paths.ancestors(event.path), event.path):
            if path not in seen and not path.endswith("]"):
                latest[paths.parent(path)] = event.seq
            seen.add(path)
    return latest


def _likeness(failure: Event) -> tuple[str, str]:
    error = failure.data["error"]
    return paths.in_any_item(error["path"]), error["code"]
