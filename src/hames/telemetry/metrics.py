"""The counters and histograms, and how events update them. The totals are stored, so every process reports the same.

Each process adds up what it sees in a `Tally`, and merges that into the totals about once a second.
"""

import asyncio
import secrets
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from hames.journal.events import ENDED, Event, Kind
from hames.journal.values import Json
from hames.store.records import RunRecord
from hames.store.tables.shared import SharedValues
from hames.telemetry.calls import RecordedCall, attempt_outcome

Labels: TypeAlias = tuple[str, ...]
Series: TypeAlias = dict[Labels, list[float]]  # Holds a counter's value, or each bucket's count and then the sum.

MAX_SERIES = 500
MAX_LABEL_CHARS = 100
OVERFLOW = "_other"
KEEP_IDLE_S = 30 * 86400
REMEMBERED_MERGES = 100

_CALL_BUCKETS_S = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
_RUN_BUCKETS_S = (0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800, 7200, 86400)
# Prometheus does not count a series' first value as an increase, so the series that alert rules divide start at zero.
_WATCHED_MODEL_OUTCOMES = ("ok", "content_filter")
_OUTPUT_RESULTS = ("valid", "repaired", "invalid")


@dataclass(frozen=True, eq=False)
class Metric:
    name: str
    help: str
    labels: Labels
    buckets: tuple[float, ...] = ()


RUNS_STARTED = Metric("hames_runs_started_total", "Runs that were started", ("name", "kind"))
RUNS_ENDED = Metric("hames_runs_ended_total", "Runs that ended; a retried one ends again", ("name", "kind", "status"))
RUN_FAILURES = Metric("hames_run_failures_total", "Failed runs, by error code", ("name", "code"))
RUN_DURATION = Metric("hames_run_duration_seconds", "From a run's start to its end", ("name",), _RUN_BUCKETS_S)
TASKS = Metric("hames_tasks_total", "Tasks that ended, by the name of their run", ("name", "status"))
MODEL_REQUESTS = Metric("hames_model_requests_total", "Requests to models, retries included", ("model", "outcome"))
MODEL_DURATION = Metric("hames_model_duration_seconds", "Time of a request to a model", ("model",), _CALL_BUCKETS_S)
MODEL_TOKENS = Metric("hames_model_tokens_total", "Input and output tokens", ("model", "type"))
MODEL_COST = Metric("hames_model_cost_usd_total", "Cost of the requests that have a price", ("model",))
FIRST_OUTPUTS = Metric("hames_model_first_outputs_total", "First replies under a JSON schema", ("model", "result"))
TOOL_CALLS = Metric("hames_tool_calls_total", "Calls of tools, after their retries", ("tool", "outcome"))
TOOL_DURATION = Metric("hames_tool_duration_seconds", "Time of a call, with its retries", ("tool",), _CALL_BUCKETS_S)
TOOL_REFUSALS = Metric("hames_tool_refusals_total", "Calls that were refused before any tool saw them", ("reason",))
DROPPED = Metric("hames_telemetry_dropped_total", "Events, traces and alerts that were given up", ("what",))

METRICS = (
    *(RUNS_STARTED, RUNS_ENDED, RUN_FAILURES, RUN_DURATION, TASKS),
    *(MODEL_REQUESTS, MODEL_DURATION, MODEL_TOKENS, MODEL_COST, FIRST_OUTPUTS),
    *(TOOL_CALLS, TOOL_DURATION, TOOL_REFUSALS, DROPPED),
)


class Tally:
    def __init__(self, shared: SharedValues) -> None:
        self._shared = shared
        self._unsaved: defaultdict[Metric, Series] = defaultdict(dict)

    def count(self, metric: Metric, *labels: str, by: float = 1) -> None:
        self._unsaved[metric].setdefault(labels, [0])[0] += by

    def time(self, metric: Metric, label: str, took_s: float) -> None:
        series = self._unsaved[metric]
        values = series.get((label,)) or series.setdefault((label,), [0] * (len(metric.buckets) + 2))
        values[bisect_left(metric.buckets, took_s)] += 1
        values[-1] += max(took_s, 0)

    async def save(self, now: float) -> None:
        unsaved, self._unsaved = self._unsaved, defaultdict(dict)
        merges = {metric: partial(_merge, series, secrets.token_hex(6), now) for metric, series in unsaved.items()}
        await asyncio.gather(*(self._shared.update(_key(each), merge, KEEP_IDLE_S) for each, merge in merges.items()))

    async def totals(self, metric: Metric) -> Series:
        stored = await self._shared.get(_key(metric))
        return {tuple(labels): values for labels, values, _ in stored["series"]} if stored else {}


def _key(metric: Metric) -> str:
    """The key includes the labels and buckets, so a release that changes them starts from zero."""
    return f"metric:{metric.name}:{metric.labels}:{metric.buckets}"


def _merge(added: Series, token: str, now: float, stored: Json) -> tuple[Json, None]:
    stored = stored or {"series": [], "merges": []}
    if token in stored["merges"]:  # This merge already committed, but the reply was lost.
        return stored, None
    rows = {tuple(labels): (values, at) for labels, values, at in stored["series"] if now - at < KEEP_IDLE_S}
    for given, values in added.items():
        labels = tuple(label[:MAX_LABEL_CHARS].encode(errors="replace").decode() for label in given)
        if labels not in rows and len(rows) >= MAX_SERIES:
            labels = (OVERFLOW,) * len(labels)
        before = rows[labels][0] if labels in rows else [0] * len(values)
        rows[labels] = [old + new for old, new in zip(before, values, strict=True)], now
    series = [[list(labels), values, at] for labels, (values, at) in rows.items()]
    return {"series": series, "merges": [*stored["merges"], token][-REMEMBERED_MERGES:]}, None


def count_event(tally: Tally, run: RunRecord, event: Event) -> None:
    match event.kind:
        case Kind.SCOPE_DONE | Kind.SCOPE_FAILED if not event.path.endswith(":try"):
            tally.count(TASKS, run.name, event.data.get("status", "failed"))
        case Kind.RUN_STARTED:
            tally.count(RUNS_STARTED, run.name, run.kind)
            for status in ENDED:
                tally.count(RUNS_ENDED, run.name, run.kind, status, by=0)
        case Kind.RUN_ENDED:
            tally.count(RUNS_ENDED, run.name, run.kind, event.data["status"])
            tally.time(RUN_DURATION, run.name, event.at - run.created_at)
            if event.data["status"] == "failed":
                tally.count(RUN_FAILURES, run.name, event.data["error"]["code"])


def count_call(tally: Tally, call: RecordedCall) -> None:
    if call.is_model:
        _count_requests(tally, call)
        _count_first_output(tally, call)
    elif (outcome := call.tool_outcome) == "refused":
        tally.count(TOOL_REFUSALS, str(call.error_code))
    else:
        tally.count(TOOL_CALLS, call.tool, outcome)
        if outcome != "skipped" and call.outcome.get("took"):
            tally.time(TOOL_DURATION, call.tool, call.outcome["took"])


def _count_requests(tally: Tally, call: RecordedCall) -> None:
    for attempt in call.model_attempts:
        model = attempt["entry"]
        for outcome in _WATCHED_MODEL_OUTCOMES:
            tally.count(MODEL_REQUESTS, model, outcome, by=0)
        tally.count(MODEL_REQUESTS, model, attempt_outcome(attempt))
        if "took" in attempt:
            tally.time(MODEL_DURATION, model, attempt["took"])
        if usage := attempt.get("usage"):
            tally.count(MODEL_TOKENS, model, "input", by=usage["input_tokens"])
            tally.count(MODEL_TOKENS, model, "output", by=usage["output_tokens"])
            if usage["usd"] is not None:
                tally.count(MODEL_COST, model, by=usage["usd"])


def _count_first_output(tally: Tally, call: RecordedCall) -> None:
    """Some providers validate the JSON themselves, and return an error instead of an invalid reply."""
    judged = (each for each in call.model_attempts if "problems" in each or each.get("code") == "invalid_output")
    if first := next(judged, None):
        readable = "repaired" if call.detail.get("defence") == "lenient" else "valid"
        result = readable if first.get("problems") == [] else "invalid"
        for each in _OUTPUT_RESULTS:
            tally.count(FIRST_OUTPUTS, first["entry"], each, by=int(each == result))
