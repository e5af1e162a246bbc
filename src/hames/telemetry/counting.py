"""Which events move which metrics."""

from hames.journal.events import ENDED, Event, Kind
from hames.store.records import RunRecord
from hames.telemetry import metrics
from hames.telemetry.calls import Call, attempt_outcome
from hames.telemetry.metrics import Tally

# Prometheus sees no increase in a series' first value, so those that rules divide by begin at zero.
_WATCHED_MODEL_OUTCOMES = ("ok", "content_filter")
_OUTPUT_RESULTS = ("valid", "repaired", "invalid")


def count_event(tally: Tally, run: RunRecord, event: Event) -> None:
    match event.kind:
        case Kind.SCOPE_DONE | Kind.SCOPE_FAILED if not event.path.endswith(":try"):
            tally.count(metrics.TASKS, run.name, event.data.get("status", "failed"))
        case Kind.RUN_STARTED:
            tally.count(metrics.RUNS_STARTED, run.name, run.kind)
            for status in ENDED:
                tally.count(metrics.RUNS_ENDED, run.name, run.kind, status, by=0)
        case Kind.RUN_ENDED:
            tally.count(metrics.RUNS_ENDED, run.name, run.kind, event.data["status"])
            tally.time(metrics.RUN_DURATION, run.name, event.at - run.created_at)
            if event.data["status"] == "failed":
                tally.count(metrics.RUN_FAILURES, run.name, event.data["error"]["code"])


def count_call(tally: Tally, call: Call) -> None:
    if call.is_model:
        _count_requests(tally, call)
        _count_first_output(tally, call)
    elif (outcome := call.tool_outcome) == "refused":
        tally.count(metrics.TOOL_REFUSALS, str(call.error_code))
    else:
        tally.count(metrics.TOOL_CALLS, call.tool, outcome)
        if outcome != "skipped" and call.outcome.get("took"):
            tally.time(metrics.TOOL_DURATION, call.tool, call.outcome["took"])


def _count_requests(tally: Tally, call: Call) -> None:
    for attempt in call.model_attempts:
        model = attempt["entry"]
        for outcome in _WATCHED_MODEL_OUTCOMES:
            tally.count(metrics.MODEL_REQUESTS, model, outcome, by=0)
        tally.count(metrics.MODEL_REQUESTS, model, attempt_outcome(attempt))
        if "took" in attempt:
            tally.time(metrics.MODEL_DURATION, model, attempt["took"])
        if usage := attempt.get("usage"):
            tally.count(metrics.MODEL_TOKENS, model, "input", by=usage["input_tokens"])
            tally.count(metrics.MODEL_TOKENS, model, "output", by=usage["output_tokens"])
            if usage["usd"] is not None:
                tally.count(metrics.MODEL_COST, model, by=usage["usd"])


def _count_first_output(tally: Tally, call: Call) -> None:
    """Some providers check the JSON themselves, and answer with an error in its place."""
    judged = (each for each in call.model_attempts if "problems" in each or each.get("code") == "invalid_output")
    if first := next(judged, None):
        readable = "repaired" if call.detail.get("defence") == "lenient" else "valid"
        result = readable if first.get("problems") == [] else "invalid"
        for each in _OUTPUT_RESULTS:
            tally.count(metrics.FIRST_OUTPUTS, first["entry"], each, by=int(each == result))
