"""Decides which failures a retry forgets, among those recorded since the failure that caused it.

While the cause propagated outwards, other branches kept running. A branch that took more steps after its own failure
has handled that failure. Those steps depend on the failure, so it must stay recorded.
"""

from collections.abc import Iterable

from hames.journal import paths
from hames.journal.events import Event, Kind


def unhandled(cause: Event, failures: list[Event], steps: Iterable[Event]) -> list[Event]:
    """Return the `failures` that no branch handled. `steps` holds an event for each step and scope of the run."""
    around_cause = {*paths.ancestors(cause.path), cause.path}
    if all(failure.path in around_cause for failure in failures):
        return failures
    continued_at = _latest_starts(steps)
    reached_at = {paths.parent(failure.path): failure.seq for failure in failures if failure.path in around_cause}

    def was_handled(failure: Event) -> bool:
        # A task that failed before its sibling did was handled, or else it would have been the cause itself.
        if failure.kind == Kind.SCOPE_FAILED and failure.seq < reached_at.get(paths.parent(failure.path), 0):
            return True
        own_scopes = [scope for scope in paths.ancestors(failure.path) if scope not in around_cause]
        own_scopes += [paths.parent(failure.path)] if failure.data.get("tolerated") else []
        return any(continued_at.get(scope, 0) > failure.seq for scope in own_scopes)

    # If another item failed the same way as the cause, its later steps are only the same clean-up, so forget it too.
    return [failure for failure in failures if _signature(failure) == _signature(cause) or not was_handled(failure)]


def _latest_starts(steps: Iterable[Event]) -> dict[str, int]:
    """For each scope, the `seq` at which it last started a child. Items do not count, since they run concurrently."""
    seen, latest = set(), {}
    for event in sorted(steps, key=lambda event: event.seq):
        for path in (*paths.ancestors(event.path), event.path):
            if path not in seen and not path.endswith("]"):
                latest[paths.parent(path)] = event.seq
            seen.add(path)
    return latest


def _signature(failure: Event) -> tuple[str, str]:
    error = failure.data["error"]
    return paths.in_any_item(error["path"]), error["code"]
